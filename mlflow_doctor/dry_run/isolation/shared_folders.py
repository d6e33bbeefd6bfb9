"""Makes the folders that a command really writes to, and removes those that stay empty.

Several dry runs may share one, such as a download cache. Each holds a lock on it, so that the run which made the folder
does not remove it from under another.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

_ATTEMPTS = 5


def claim(path: Path, claims: contextlib.ExitStack) -> list[str]:
    """Make the folder unless the path exists, and hold it until `claims` closes.

    Return the folders that this made, outermost first.
    """
    if path.exists() and not path.is_dir():
        return []
    made: list[str] = []
    for _ in range(_ATTEMPTS):
        made += [str(folder) for folder in (*reversed(path.parents), path) if not folder.exists()]
        with contextlib.suppress(FileNotFoundError):  # Another run has just removed it, so it is made again.
            path.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(path, os.O_RDONLY)
            claims.callback(os.close, descriptor)
            _lock(descriptor, to_remove=False)
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                return made
    raise FileNotFoundError(f"{path} cannot be made")


def remove_unused(made: Sequence[str]) -> None:
    """Remove each folder that is empty, and that no other run has claimed."""
    for folder in reversed(made):
        with contextlib.suppress(OSError), contextlib.ExitStack() as opened:
            descriptor = os.open(folder, os.O_RDONLY)
            opened.callback(os.close, descriptor)
            _lock(descriptor, to_remove=True)
            os.rmdir(folder)


def _lock(descriptor: int, to_remove: bool) -> None:
    """Take a lock that runs share, or the only one. Raise BlockingIOError if the only one cannot be had."""
    import fcntl  # Windows lacks it, and has no way to isolate.

    try:
        if to_remove:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        else:
            fcntl.flock(descriptor, fcntl.LOCK_SH)
    except BlockingIOError:
        raise
    except OSError:
        pass  # Some network file systems cannot lock a folder.
