"""Chooses a way to isolate, and runs commands under it."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

import psutil

from mlflow_doctor.core.errors import DoctorError, InputError
from mlflow_doctor.dry_run.isolation.caches import download_caches
from mlflow_doctor.dry_run.isolation.layout import SHARED_MEMORY, Layout, is_within
from mlflow_doctor.dry_run.isolation.runner import WAYS, remove_scratch
from mlflow_doctor.dry_run.isolation.shared_folders import claim
from mlflow_doctor.dry_run.isolation.way import Way

IN_PLACE = Way.name
_PREFIX = "mlflow-doctor-"
_START_RUNNER = (
    "import sys; sys.path[:0] = sys.argv[1:]; from mlflow_doctor.dry_run.isolation.runner import main; main()"
)
_TRIAL = """
import os, sys
os.chdir(sys.argv[1])
os.remove("old/file")
os.rmdir("old")
os.mkdir("old")
open("new", "w").close()
assert sorted(os.listdir()) == ["new", "old"] and not os.listdir("old")
"""
"""A program that needs all that a way must do. On macOS it runs in the clone of its folder."""
_TRIAL_SECONDS = 30


class CannotIsolate(DoctorError):
    """No way to isolate works on this machine."""


def ways_of_this_system() -> list[str]:
    """Return the ways that may work here, the best first."""
    if psutil.LINUX:
        return ["overlay", "ptrace"]
    if psutil.MACOS:
        return ["sandbox"]
    return []


class IsolatedProcess:
    """A command that is running, or has ended."""

    def __init__(self, runner: subprocess.Popen[str], status: Path, program: str) -> None:
        self._runner = runner
        self._status = status
        self._program = program

    def poll(self) -> int | None:
        """Return the exit status, or None while the command runs."""
        has_runner = self._runner.poll() is None
        if not self._status.exists():
            if has_runner:
                return None
            raise DoctorError("The process that isolates the command has died. That is no fault of the script.")
        status = json.loads(self._status.read_text(encoding="utf-8"))
        if "error" in status:
            raise InputError(f"Cannot start {self._program}: {status['error']}.")
        return int(status["exit"])

    def family(self) -> list[psutil.Process]:
        """Return the command's process and all that it has started."""
        try:
            return psutil.Process(self._runner.pid).children(recursive=True)
        except psutil.Error:
            return []


class Isolation:
    """A private view of the machine's files. Each command that is run in it sees what the earlier ones wrote."""

    def __init__(self, way: str, layout: Layout) -> None:
        self.way = WAYS[way]
        self._layout = layout
        self.mailbox = Path(layout.scratch, "mailbox")
        """A folder that we and the commands both see as it is."""
        self.working_folder = self.way.working_folder(layout)

    @contextlib.contextmanager
    def run(
        self, command: Sequence[str], environment: Mapping[str, str], output: Path, folder: Path | None = None
    ) -> Iterator[IsolatedProcess]:
        """Start a command, with what it prints going to `output`. Leaving the block kills all its processes."""
        status = Path(self._layout.scratch, "status.json")
        status.unlink(missing_ok=True)
        job = {"way": self.way.name, "layout": asdict(self._layout), "command": list(command), "status": str(status)}
        imports = [str(Path(__file__).parents[3]), str(Path(psutil.__file__).parents[1])]
        output.unlink(missing_ok=True)
        with output.open("ab") as file:
            # In a session of its own, the runner is not reached by what kills our process group.
            runner = subprocess.Popen(
                [sys.executable, "-I", "-S", "-B", "-c", _START_RUNNER, *imports],
                stdin=subprocess.PIPE,
                stdout=file,
                stderr=file,
                env=environment,
                cwd=folder,
                text=True,
                start_new_session=True,
            )
        try:
            print(json.dumps(job), file=runner.stdin, flush=True)
            yield IsolatedProcess(runner, status, command[0])
        finally:
            runner.communicate("end\n")


@contextlib.contextmanager
def isolate(way: str, writable: Sequence[Path] = (), has_real_root: bool = False) -> Iterator[Isolation]:
    """Make an isolation, and remove all that was written in it afterwards.

    Writes to `writable` and to the download caches are real.
    """
    claims = contextlib.ExitStack()
    layout = _new_layout(way, writable, has_real_root, claims)
    try:
        yield Isolation(way, layout)
    finally:
        claims.close()
        remove_scratch(layout)


def working_ways(wanted: str | None = None) -> Iterator[str]:
    """Yield each way that passes a trial on this machine, the best first. Raise if there is none."""
    if wanted == IN_PLACE:
        yield wanted
        return
    candidates = [way for way in ways_of_this_system() if wanted in (None, way)]
    has_found = False
    for way in filter(_passes_trial, candidates):
        has_found = True
        yield way
    if not has_found:
        tried = " or ".join(candidates) or "this system"
        raise CannotIsolate(
            f"The script cannot be isolated here by {tried}, so it was not started; "
            "--in-place runs it for real, with all that it writes."
        )


def _passes_trial(way: str) -> bool:
    """Whether a command under this way reads back its changes, and leaves the real files alone."""
    with tempfile.TemporaryDirectory(prefix=_PREFIX) as name, isolate(way) as isolation:
        folder = Path(name)
        (folder / "old").mkdir()
        (folder / "old" / "file").touch()
        command = [sys.executable, "-I", "-S", "-c", _TRIAL, "."]
        deadline = time.monotonic() + _TRIAL_SECONDS
        with isolation.run(command, os.environ, isolation.mailbox / "trial.txt", folder) as process:
            try:
                while process.poll() is None and time.monotonic() < deadline:
                    time.sleep(0.005)
                has_worked = process.poll() == 0
            except DoctorError:
                return False
        return has_worked and (folder / "old" / "file").exists() and not (folder / "new").exists()


def _new_layout(way: str, writable: Sequence[Path], has_real_root: bool, claims: contextlib.ExitStack) -> Layout:
    scratch = os.path.realpath(tempfile.mkdtemp(prefix=_PREFIX))
    mailbox = os.path.join(scratch, "mailbox")
    os.mkdir(mailbox)
    if way == IN_PLACE:
        return Layout(scratch, None, shared=[], made=[], has_real_root=False)

    memory_scratch = None
    if os.access(SHARED_MEMORY, os.W_OK):
        memory_scratch = os.path.realpath(tempfile.mkdtemp(prefix=_PREFIX, dir=SHARED_MEMORY))

    caches = [os.path.realpath(path) for path in download_caches()]
    # A cache that is set to the project's folder, or to one above it, would leave nothing isolated.
    caches = [path for path in caches if not is_within(os.getcwd(), path)]
    shared = [mailbox]
    made: list[str] = []
    for path in [*caches, *map(os.path.realpath, writable)]:
        with contextlib.suppress(OSError):  # Where we cannot make the folder, the script could not either.
            made += claim(Path(path), claims)
            shared.append(path)
    return Layout(scratch, memory_scratch, shared, made, has_real_root)
