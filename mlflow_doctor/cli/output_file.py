"""The only way in which a command writes to a path that the user named.

`--html *.csv`, with the page's name forgotten, names a training log. So a file that holds something is replaced only
if it is our own earlier output of the same kind. A new kind of output needs a `Kind` that knows its first characters.
"""

from __future__ import annotations

import contextlib
import os
import re
import stat
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from mlflow_doctor.core.errors import InputError

_HEAD_BYTES = 8192
_STANDARD_STREAMS = (1, 2)


@dataclass(frozen=True)
class Kind:
    """A kind of file that we write."""

    name: str
    """As in "a page"."""
    beginning: str
    """A regular expression that the start of such a file matches, whichever release wrote it."""


_VERSIONED = r'\s*\{\s*"schema_version":\s*\d+,\s*'
PAGE = Kind(
    "a page", r"<!doctype html>\s*<html [^>]*>\s*<head>(\s*<meta [^>]*>)*\s*<title>[^<]* · mlflow-doctor</title>"
)
REPORTS = Kind("a list of reports", rf'{_VERSIONED}"runs":\s*\[({_VERSIONED}"source":|\s*\],\s*"errors":)')
LISTING = Kind("a listing", "# The code that ran, listed by mlflow-doctor")
INVARIANTS = Kind("an invariants file", rf'{_VERSIONED}"learned_from":')


class OutputFile:
    """A path to write to. Making one raises InputError if it may not be written, so do that before any long work."""

    def __init__(self, path: Path, kind: Kind) -> None:
        self._path = path
        self._kind = kind
        with self._explaining_errors():
            self._check()

    @contextlib.contextmanager
    def open(self) -> Iterator[TextIO]:
        """Open it for text. It is checked again, since a long command leaves time for a file to appear there."""
        with self._explaining_errors():
            self._check()
            target: Path | int = self._path
            descriptor = self._standard_stream()
            if descriptor is not None:
                # Opening /dev/stdout anew would empty the log that stdout is being appended to.
                sys.stdout.flush()
                target = os.dup(descriptor)
            with open(target, "w", encoding="utf-8", errors="backslashreplace") as file:
                yield file

    def _check(self) -> None:
        path = self._path
        if self._standard_stream() is not None:
            return
        exists = path.exists()
        must_be_writable = path if exists else path.parent
        if not path.parent.is_dir() or not os.access(must_be_writable, os.W_OK):
            raise InputError(f"Cannot write {path}: its folder is missing or read-only.")
        if exists and not self._may_be_replaced():
            raise InputError(
                f"{path} exists and is not {self._kind.name} of mlflow-doctor's, so it is left as it is. "
                "Name another file, or delete this one first."
            )

    def _may_be_replaced(self) -> bool:
        mode = self._path.stat().st_mode
        if stat.S_ISFIFO(mode) or stat.S_ISCHR(mode):  # A pipe, a terminal or /dev/null holds nothing to lose.
            return True
        with self._path.open("rb") as file:
            head = file.read(_HEAD_BYTES).decode("utf-8-sig", errors="replace")
        return not head or re.match(self._kind.beginning, head) is not None

    def _standard_stream(self) -> int | None:
        """Return the descriptor of stdout or stderr, if the path leads to where that goes."""
        for descriptor in _STANDARD_STREAMS:
            with contextlib.suppress(OSError):  # The file may not exist yet, and the stream may be closed.
                if os.path.samestat(self._path.stat(), os.fstat(descriptor)):
                    return descriptor
        return None

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"Cannot write {self._path}: {error.strerror}.") from error
