"""What all the processes of a script know about one scratch store."""

from __future__ import annotations

import contextlib
import hashlib
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_LONGEST_WAIT_SECONDS = 5.0
"""A dry run pauses processes, and one of them may hold the lock. The others then go on without it."""


class _Locks(threading.local):
    def __init__(self) -> None:
        self.held: set[Path] = set()


_locks = _Locks()


class Subject(NamedTuple):
    """What a call is about: a run, an experiment, a logged model, a trace, a registered model or a version."""

    kind: str
    key: str


def file_name(text: str) -> str:
    """Return a name that stands for any text, and that shows nothing of a password in it."""
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:32]


class Ledger:
    """Records which subjects the scratch store answers for. One that the script deleted stays recorded."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def holds(self, subject: Subject) -> bool:
        return self.is_new(subject) or self._mark(subject, "copied").exists()

    def is_new(self, subject: Subject) -> bool:
        """Return whether the script created the subject, so that the real store has never heard of it."""
        return self._mark(subject, "new").exists()

    def add_new(self, subject: Subject) -> None:
        self._mark(subject, "new").touch()

    def add_copy(self, subject: Subject) -> None:
        self._mark(subject, "copied").touch()

    def _mark(self, subject: Subject, origin: str) -> Path:
        return self._folder / f"{origin}-{subject.kind}-{file_name(subject.key)}"

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other threads and processes out, since a file store would show them half of a write."""
        if self._folder in _locks.held:  # The registry asks the tracking store about logged models.
            yield
            return
        with _file_lock(self._folder / "lock"):
            _locks.held.add(self._folder)
            try:
                yield
            finally:
                _locks.held.discard(self._folder)


@contextlib.contextmanager
def _file_lock(path: Path) -> Iterator[None]:
    if sys.platform == "win32":
        yield
        return
    import fcntl

    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    with path.open("ab") as file:
        while time.monotonic() < deadline:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                time.sleep(0.001)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # Closing is not enough if another thread has forked meanwhile.
