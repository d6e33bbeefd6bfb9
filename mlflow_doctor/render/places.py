"""Takes a place such as `train.py:12` apart, and reads its line of source."""

from __future__ import annotations

import linecache
import os
from dataclasses import dataclass

from mlflow_doctor.core.secrets.code import code_without_secrets
from mlflow_doctor.core.text import spelled_out

_LONGEST_LINE = 160


@dataclass(frozen=True)
class SourceLine:
    """A line of one of the user's files."""

    path: str
    number: int

    @classmethod
    def at(cls, location: str) -> SourceLine | None:
        """Return the line that a finding's location names, if it names one."""
        path, _, number = location.rpartition(":")
        if not path or not number.isdecimal():
            return None
        return cls(path, int(number))

    def read(self) -> str:
        """Return the line as a terminal may show it, or nothing if it is not on this machine."""
        # Given a relative path, linecache would also look for it in each folder of sys.path.
        path = os.path.abspath(self.path)
        linecache.checkcache(path)
        code = linecache.getline(path, self.number).strip()
        shown = spelled_out(code_without_secrets(code))
        if len(shown) > _LONGEST_LINE:
            return f"{shown[:_LONGEST_LINE]}..."
        return shown
