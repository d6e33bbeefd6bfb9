"""Follows a running command until its watcher is done, or something has gone wrong."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from typing import Any

import psutil

from mlflow_doctor.core.text import duration
from mlflow_doctor.dry_run.isolation.runner import is_alive
from mlflow_doctor.dry_run.isolation.session import IsolatedProcess
from mlflow_doctor.dry_run.trouble import Trouble
from mlflow_doctor.dry_run.workspace import Workspace

_POLL_SECONDS = 0.05
_SECONDS_BETWEEN_SEARCHES = 1.0
_FORK_SECONDS = 0.2
"""For a moment, a new child has its parent's libraries and has not yet announced itself."""


class Follower:
    """Reads the `progress` that the watcher writes.

    It holds the `activity`, which ends as "done". When the watcher takes a process over, it also holds that process's
    id as `alone`, and the `seconds` that it may take. With `may_end`, the command may also just end. After the message
    `enough`, it may even crash, as one can whose epochs are cut short.
    """

    def __init__(self, process: IsolatedProcess, workspace: Workspace, timeout: float) -> None:
        self._process = process
        self._workspace = workspace
        self._timeout = timeout
        self._deadline = time.monotonic() + timeout
        self._next_search = 0.0
        self._taken_over: psutil.Process | None = None

    def follow(self, show: Callable[[str], None]) -> Trouble | None:
        """Return what went wrong, or None once the watcher is done. `show` is told what the command is doing."""
        while True:
            status = self._process.poll()
            progress = self._workspace.read("progress")
            if progress.get("activity") == "done":
                if progress.get("has_crashed"):
                    return Trouble("The script crashed during its first steps.", has_crashed=True)
                return None
            if status is not None and self._may_end(status, progress):
                return None
            trouble = self._find_trouble(status, progress)
            if trouble is not None:
                return trouble
            show(progress.get("activity", "starting"))
            time.sleep(_POLL_SECONDS)

    def _may_end(self, status: int, progress: dict[str, Any]) -> bool:
        """Whether the command has ended as it may: by itself, or in any way once the watcher had seen enough."""
        return bool((status == 0 and progress.get("may_end")) or self._workspace.read("enough"))

    def _find_trouble(self, status: int | None, progress: dict[str, Any]) -> Trouble | None:
        when = "before any training"
        if progress:
            when = f"at {progress['activity']}"

        failure = self._workspace.read("failure")
        if failure:
            return Trouble(_our_failure(failure))
        if "alone" in progress and not self._keep_alone(progress):
            return Trouble(f"The script's process died {when}, in our part of the work, perhaps for lack of memory.")
        if status is not None:
            return self._ended(status, when, has_trained=bool(progress))
        if time.monotonic() > self._deadline:
            return Trouble(f"The time ran out {when}. --timeout is {duration(self._timeout)}.")
        if not progress and time.monotonic() > self._next_search:
            self._next_search = time.monotonic() + _SECONDS_BETWEEN_SEARCHES
            return self._find_unwatched_training()
        return None

    def _keep_alone(self, progress: dict[str, Any]) -> bool:
        """Pause the command's other processes, so that no launcher reacts. Return whether that one still lives."""
        if self._taken_over is None:
            self._deadline = min(self._deadline, time.monotonic() + progress["seconds"])
            for process in self._process.family():
                if process.pid == progress["alone"]:
                    self._taken_over = process
                else:
                    with contextlib.suppress(psutil.Error):
                        process.suspend()
        return self._taken_over is not None and is_alive(self._taken_over)

    def _ended(self, status: int, when: str, has_trained: bool) -> Trouble:
        if status < 0:
            return Trouble(f"The script was ended by signal {-status} {when}.", has_crashed=True, was_killed=True)
        summary = f"The script exited with status {status} {when}."
        if status or has_trained:
            return Trouble(summary, has_crashed=status > 0)
        unwatched = self._workspace.lines("unwatched")
        if unwatched:
            return Trouble(_our_failure(unwatched[0]))
        return Trouble(f"{summary} No backward pass of torch was seen.")

    def _find_unwatched_training(self) -> Trouble | None:
        """Look for a process with torch that we cannot watch, as it would train until the time runs out.

        One that a watched process started may be only a helper, and is left to run.
        """
        if not psutil.LINUX:  # No other system tells which libraries are loaded.
            return None
        for process in self._process.family():
            with contextlib.suppress(psutil.Error):
                if self._is_unwatched_torch(process):
                    time.sleep(_FORK_SECONDS)
                    if self._is_unwatched_torch(process):
                        return Trouble(self._why_unwatched(process))
        return None

    def _is_unwatched_torch(self, process: psutil.Process) -> bool:
        watched = set(self._workspace.lines("processes"))
        watched -= {failure["pid"] for failure in self._workspace.lines("unwatched")}
        if any(each.pid in watched for each in [process, *process.parents()]):
            return False
        return any("libtorch" in region.path for region in process.memory_maps())

    def _why_unwatched(self, process: psutil.Process) -> str:
        for failure in self._workspace.lines("unwatched"):
            if failure["pid"] == process.pid:
                return _our_failure(failure)
        return (
            f"{process.exe()} cannot be watched, so it was ended. It must be Python 3.10 or later, and start with our "
            "PYTHONPATH, which -I, -E and `PYTHONPATH=. python` take away."
        )


def _our_failure(failure: dict[str, str]) -> str:
    return f"mlflow-doctor failed inside {failure['python']} ({failure['error']}). That is no fault of the script."
