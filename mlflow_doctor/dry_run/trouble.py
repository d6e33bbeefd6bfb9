"""What went wrong with a command, and what its output says about whose fault that was."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from mlflow_doctor.core.errors import DoctorError
from mlflow_doctor.core.secrets import without_secrets
from mlflow_doctor.core.text import printable

_READ_BYTES = 64 << 10
"""A launcher prints pages of its own after the script's traceback."""
_SHOWN_LINES = 20
_LONGEST_LINE = 400
_EXCEPTION = re.compile(r"^(?:\[rank\d+\]: )?([A-Za-z_][\w.]*(?:Error|Exception): *\S.*)$", re.MULTILINE)
_QUOTED_PATH = re.compile(r"""['"]([^'"]+)['"]|(/[^\s:]+)""")
_PACKAGE_FOLDER = str(Path(__file__).parents[1])


@dataclass(frozen=True)
class Trouble:
    """Why a command did not get as far as it should have."""

    summary: str
    output: str = ""
    """The end of what the command printed. It may hold samples, so it goes to the terminal and into no file."""
    has_crashed: bool = False
    was_killed: bool = False

    @property
    def exception(self) -> str:
        """The last line of the last traceback, if the command crashed with one."""
        found = _EXCEPTION.findall(self.output)
        if not (self.has_crashed and found):
            return ""
        return _shortened(found[-1])

    @property
    def may_be_ours(self) -> bool:
        """Whether the crash passed through our code, or left no traceback to tell by."""
        return self.was_killed or (self.has_crashed and f'File "{_PACKAGE_FOLDER}{os.sep}' in self.output)

    def refused_path(self, error_numbers: Sequence[int]) -> str | None:
        """Return the path in the last of those errors that a crashed command printed. It is empty if none is named."""
        messages = [os.strerror(number) for number in error_numbers]
        for line in reversed(self.output.splitlines()):
            if self.has_crashed and any(message in line for message in messages):
                found = _QUOTED_PATH.search(line)
                return "".join(found.groups("")) if found else ""
        return None

    def after(self, sentence: str) -> Trouble:
        return replace(self, summary=f"{sentence} {self.summary}")

    def adding(self, sentence: str) -> Trouble:
        return replace(self, summary=f"{self.summary} {sentence}")

    def for_report(self) -> str:
        return " ".join(filter(None, [self.summary, self.exception]))

    def for_terminal(self) -> str:
        lines = [line for line in self.output.splitlines() if line.strip()]
        if not lines:
            return self.summary
        shown = [f"  {_shortened(line)}" for line in lines[-_SHOWN_LINES:]]
        return "\n".join([self.summary, "Its output ends:", *shown])


class ScriptFailed(DoctorError):
    """A command went wrong, and there is nothing to report but that."""

    def __init__(self, command: str, trouble: Trouble) -> None:
        super().__init__(trouble.for_report())
        self.command = command
        self.trouble = trouble


def read_output(path: Path) -> str:
    """Return the end of a command's output. Secrets are hidden before any line is cut off."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _READ_BYTES))
        return without_secrets(file.read().decode(errors="replace"))


def _shortened(line: str) -> str:
    if len(line) > _LONGEST_LINE:
        line = f"{line[:_LONGEST_LINE]}..."
    return printable(line)
