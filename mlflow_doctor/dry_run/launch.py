"""Runs the user's command in isolation, with a watcher of ours in each of its Python processes."""

from __future__ import annotations

import contextlib
import os
import shlex
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from mlflow_doctor.core.config import DRY_RUN_VARIABLE
from mlflow_doctor.core.errors import InputError
from mlflow_doctor.dry_run.follow import Follower
from mlflow_doctor.dry_run.isolation.runner import WAYS
from mlflow_doctor.dry_run.isolation.session import IN_PLACE, Isolation, isolate, working_ways
from mlflow_doctor.dry_run.trouble import Trouble, read_output
from mlflow_doctor.dry_run.workspace import Workspace

Result = TypeVar("Result")
_STARTUP_FOLDER = Path(__file__).with_name("script") / "startup"
_SPARE_SECONDS = 5.0


@dataclass(frozen=True)
class Launch:
    """A command, and how to run it."""

    command: Sequence[str]
    timeout: float = 600.0
    log: bool = False
    """Whether the script writes to its own MLflow store and to W&B."""
    isolation: str | None = None
    """The name of a way to isolate, or None for the best that works."""
    allow_write: Sequence[Path] = ()
    first: Sequence[str] = ()
    """A command of ours that changes files before the script starts. Nothing of the project is then really written."""


class DryRun:
    """Runs commands in one isolation, so that each finds what the earlier ones wrote."""

    def __init__(self, launch: Launch, isolation: Isolation, show: Callable[[str], None]) -> None:
        self.launch = launch
        self._isolation = isolation
        self._show = show
        self._began = time.time()

    def require_isolation(self) -> None:
        if self._isolation.way.name == IN_PLACE:
            raise InputError("This needs the files to be put back between runs, so it cannot be done with --in-place.")

    def prepare(self, command: Sequence[str]) -> None:
        """Run a command of our own that changes files for the commands that follow."""
        self.require_isolation()
        output = self._isolation.mailbox / "preparing.txt"
        with self._isolation.run(command, os.environ, output) as process:
            while process.poll() is None:
                time.sleep(0.01)
            if process.poll():
                raise InputError(f"{command[0]} failed inside the isolation: {read_output(output).strip()[-300:]}")

    def watch(
        self,
        watcher: str | None,
        plan: Mapping[str, Any],
        defaults: Mapping[str, str] | None = None,
        arguments: Sequence[str] = (),
    ) -> tuple[Workspace, Trouble | None]:
        """Run the command until the watcher is done, and return what that wrote and what went wrong.

        `watcher` names a module with a function `watch`, which can read `plan` from the workspace. `defaults` are
        environment variables, and `arguments` are added to the command.
        """
        workspace = Workspace(tempfile.mkdtemp(dir=self._isolation.mailbox))
        common = {
            "watcher": watcher,
            "log": self.launch.log,
            "store": str(self._isolation.mailbox / "store"),
            "is_isolated": self._isolation.way.name != IN_PLACE,
            "began": self._began,
            "folder": self._isolation.working_folder,
        }
        workspace.write("plan", {**plan, **common})
        environment = {**(defaults or {}), **self._environment(workspace)}
        with self._isolation.run([*self.launch.command, *arguments], environment, workspace.output) as process:
            trouble = Follower(process, workspace, self.launch.timeout).follow(self._show)
        if trouble is not None:
            trouble = replace(trouble, output=read_output(workspace.output))
        return workspace, trouble

    def _environment(self, workspace: Workspace) -> dict[str, str]:
        python_path = filter(None, [str(_STARTUP_FOLDER), os.environ.get("PYTHONPATH")])
        environment = {
            **os.environ,
            DRY_RUN_VARIABLE: str(workspace.folder),
            "PYTHONPATH": os.pathsep.join(python_path),
            "PYTHONUNBUFFERED": "1",
            # A dry run has a probe of its own, and must be neither stopped by a setting nor announced by a notifier.
            "MLFLOW_DOCTOR": "off",
            "MLFLOW_DOCTOR_PROBE": "off",
        }
        if not self.launch.log:
            environment["WANDB_MODE"] = "disabled"
        return environment


def dry_run(
    launch: Launch,
    work: Callable[[DryRun], tuple[Result, Trouble | None]],
    show: Callable[[str], None] = lambda activity: None,
) -> tuple[Result, Trouble | None]:
    """Do the work in a new isolation, and return its result and what went wrong.

    A crash is not put down to the script before the isolation and our watcher have been ruled out.
    """
    for way in working_ways(launch.isolation):
        began = time.monotonic()
        with _prepared(launch, way, show) as run:
            result, trouble = work(run)
        if trouble is None:
            break

        refused = trouble.refused_path(WAYS[way].refusals)
        if refused is not None:
            trouble = trouble.adding(_advice_on_refusal(refused))
            continue  # The next way may allow it.

        patience = 1.5 * (time.monotonic() - began) + _SPARE_SECONDS
        again = replace(launch, timeout=patience, log=False)
        if trouble.may_be_ours and way != IN_PLACE and _runs_unwatched(again, way, show):
            trouble = trouble.adding("It does not fail when mlflow-doctor is not watching it, so the fault is ours.")
        break
    return result, trouble


@contextlib.contextmanager
def _prepared(launch: Launch, way: str, show: Callable[[str], None]) -> Iterator[DryRun]:
    writable = () if launch.first else launch.allow_write
    with isolate(way, writable, has_real_root=launch.log) as isolation:
        run = DryRun(launch, isolation, show)
        if launch.first:
            run.prepare(launch.first)
        yield run


def _advice_on_refusal(path: str) -> str:
    if not path:
        return "The isolation may have refused a write. --allow-write PATH lets the script write there for real."
    return f"The isolation refused a write to {path}. --allow-write {shlex.quote(path)} lets it through, for real."


def _runs_unwatched(launch: Launch, way: str, show: Callable[[str], None]) -> bool:
    with _prepared(launch, way, lambda activity: show("running it again, to see whose fault the crash is")) as again:
        _, trouble = again.watch(None, {})
    return trouble is None or not trouble.has_crashed
