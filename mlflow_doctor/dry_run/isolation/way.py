"""The base of the ways to isolate a command."""

from __future__ import annotations

import contextlib
import os
import subprocess
from collections.abc import Sequence
from typing import ClassVar

from mlflow_doctor.dry_run.isolation.layout import Layout


class Way:
    """Starts one command in the runner's process, and waits for it. By itself it isolates nothing."""

    name: ClassVar[str] = "in-place"
    refusals: ClassVar[Sequence[int]] = ()
    """The error numbers with which this way may fail a call that would otherwise have worked."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    @staticmethod
    def working_folder(layout: Layout) -> str:
        """Return where the command starts, as it sees that folder."""
        return os.getcwd()

    def start(self, command: Sequence[str]) -> int:
        """Start the command in a session of its own, and return its process id."""
        self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
        return self._process.pid

    def wait(self) -> int:
        """Return the command's exit status, or the negative number of the signal that ended it."""
        return self._process.wait()

    def finish(self) -> None:
        """Wait until the processes that the command left behind have gone too."""
        if os.name != "posix":
            return
        with contextlib.suppress(ChildProcessError):
            while True:
                os.wait()
