"""Opening a user's file, with a clear message when that cannot work."""

import contextlib
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from mlflow_doctor.core.errors import InputError
from mlflow_doctor.core.signals import reraise_if_from_signal

HEAD_CHARACTERS = 1 << 18
"""The layout of a text file is told from this much of it."""

# Text with more zero bytes than this among its first characters is UTF-16 or binary.
_MOST_ZEROS = 3
_FIRST_CHARACTERS = 200


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn the operating system's complaints into one line."""
    try:
        yield
    except FileNotFoundError as error:
        raise InputError(f"{error.filename or path} does not exist.") from error
    except OSError as error:
        reraise_if_from_signal()
        raise InputError(f"{error.filename or path} cannot be read: {error.strerror or error}.") from error


def size_of(path: Path) -> int:
    """Return the size of a regular file that is not empty. Opening a pipe or a device could block for ever."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise InputError(f"{path} is not a regular file. Save its contents to one first.")
    if not status.st_size:
        raise InputError(f"{path} is empty.")
    return status.st_size


def open_text(path: Path) -> TextIO:
    """Open a file as UTF-8, without its byte order mark and with invalid bytes shown as escapes."""
    return path.open(encoding="utf-8-sig", errors="backslashreplace")


def read_head(path: Path) -> str:
    """Return the beginning of a text file. Raises InputError, with what to do, if it is something else."""
    with open_text(path) as file:
        head = file.read(HEAD_CHARACTERS)
    if head.startswith("PK\x03\x04"):
        raise InputError(f"{path} is a workbook or a zip archive. Save the sheet as CSV UTF-8, or unpack it.")
    if head[:_FIRST_CHARACTERS].strip("\0").count("\0") > _MOST_ZEROS:
        raise InputError(f"{path} is not UTF-8 text. If it is UTF-16 or compressed, save it again as plain UTF-8.")
    if head.startswith("version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer. Fetch the file with `git lfs pull`.")
    if not head.strip():
        raise InputError(f"{path} is empty.")
    return head
