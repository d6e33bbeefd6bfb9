"""Starts the user's command, follows it, and ends it with all its children."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

from mlflow_doctor.check.workspace import VARIABLE, Workspace
from mlflow_doctor.core.errors import InputError
from mlflow_doctor.core.text import duration, printable

_POLL_SECONDS = 0.05
_FORK_SECONDS = 0.2
"""For a moment, a new child has its parent's libraries and has not yet announced itself."""
_LAST_LINES, _LAST_BYTES = 20, 8192
_OF_THE_USERS_STORE = ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID", "MLFLOW_REGISTRY_URI", "MLFLOW_WORKSPACE")


def run_command(
    command: Sequence[str], workspace: Workspace, timeout: float, show: Callable[[str], None]
) -> str | None:
    """Returns what went wrong, with the end of the command's output, or None."""
    output = workspace.folder / "output.txt"
    try:
        with output.open("wb") as file:
            process = psutil.Popen(
                command, env=_environment(workspace), stdin=subprocess.DEVNULL, stdout=file, stderr=file,
                start_new_session=True,
            )  # fmt: skip
    except OSError as error:
        raise InputError(f"Cannot start {command[0]}: {error.strerror}.") from error
    family: set[psutil.Process] = {process}
    try:
        trouble = _follow(process, family, workspace, timeout, show)
    finally:
        _end(process, family)
    return trouble and "\n".join([trouble, *_last_lines(output)])


def _environment(workspace: Workspace) -> dict[str, str]:
    paths = [str(Path(__file__).with_name("startup")), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {**os.environ, VARIABLE: str(workspace.folder), "PYTHONPATH": os.pathsep.join(paths)}
    # The check has a probe of its own, and must be neither stopped by a setting nor announced by a notifier.
    environment |= {"PYTHONUNBUFFERED": "1", "MLFLOW_DOCTOR": "off", "MLFLOW_DOCTOR_PROBE": "off"}
    if workspace.read("plan")["log"]:
        return environment
    environment |= {"MLFLOW_TRACKING_URI": (workspace.folder / "mlruns").as_uri(), "WANDB_MODE": "disabled"}
    return {name: value for name, value in environment.items() if name not in _OF_THE_USERS_STORE}


def _follow(
    process: psutil.Popen,
    family: set[psutil.Process],
    workspace: Workspace,
    timeout: float,
    show: Callable[[str], None],
) -> str | None:
    deadline, budget, is_experimenting = time.monotonic() + timeout, workspace.read("plan")["budget"], False
    while True:
        status, progress = process.poll(), workspace.read("progress")
        with contextlib.suppress(psutil.Error):
            family.update(process.children(recursive=True))
        activity = progress.get("activity", "starting")
        if failure := workspace.read("failure"):
            return f"The check failed inside {failure['python']} ({failure['error']})."
        if activity == "done":
            has_crashed = workspace.read("result")["evidence"]["ending"]["kind"] == "crash"
            return "The script crashed during its first steps." if has_crashed else None
        if "alone" in progress and not is_experimenting:
            # A pass that began within the budget may finish after it.
            is_experimenting, deadline = True, min(deadline, time.monotonic() + 2 * budget + 30)
            _signal([each for each in family if each.pid != progress["alone"]], signal.SIGSTOP)
        if is_experimenting and not any(each.pid == progress["alone"] and _is_alive(each) for each in family):
            return f"The script's process died during {activity}, perhaps for lack of memory."
        if status is not None:
            how = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
            when = f"at {activity}" if progress else "before any training"
            return f"The script {how} {when}." + " No backward pass of torch was seen." * (not progress and not status)
        if time.monotonic() > deadline:
            when = f"at {activity}" if progress else "before any training"
            return f"The time ran out {when}. --timeout is {duration(timeout)}, and --budget {duration(budget)}."
        if not progress and _has_unprepared_torch(family, workspace):
            return "The command started Python without this check's PYTHONPATH, as -I and -E do, so it was ended."
        show(activity)
        time.sleep(_POLL_SECONDS)


def _has_unprepared_torch(family: set[psutil.Process], workspace: Workspace) -> bool:
    """Such a process would train and save for real. Only Linux tells which libraries are loaded."""
    for each in family if psutil.LINUX else ():
        with contextlib.suppress(psutil.Error):
            prepared = workspace.lines("processes")
            if each.pid not in prepared and _has_torch(each):
                time.sleep(_FORK_SECONDS)
                return each.pid not in workspace.lines("processes") and _is_alive(each) and _has_torch(each)
    return False


def _has_torch(process: psutil.Process) -> bool:
    return any("libtorch" in region.path for region in process.memory_maps())


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _end(process: psutil.Popen, family: set[psutil.Process]) -> None:
    """All are stopped before any is killed, so that none can react to the death of another."""
    _signal(list(family), signal.SIGSTOP)
    for each in list(family):
        with contextlib.suppress(psutil.Error):
            family.update(each.children(recursive=True))
    _signal(list(family), signal.SIGSTOP)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    _signal(list(family), signal.SIGKILL)
    process.wait()


def _signal(processes: Sequence[psutil.Process], number: int) -> None:
    for each in processes:
        with contextlib.suppress(psutil.Error):
            each.send_signal(number)


def _last_lines(output: Path) -> list[str]:
    with output.open("rb") as file:
        file.seek(max(0, output.stat().st_size - _LAST_BYTES))
        lines = [line for line in file.read().decode(errors="replace").splitlines() if line.strip()]
    return ["Its output ends:", *(f"  {printable(line)}" for line in lines[-_LAST_LINES:])] if lines else []
