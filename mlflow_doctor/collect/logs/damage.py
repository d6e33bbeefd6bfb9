"""Tells a binary log that is damaged in its middle from one that was only cut off."""

from typing import BinaryIO

_CHUNK = 1 << 20


class Damaged(EOFError):
    """Raised where a file cannot be read any further, though more of the run follows."""


def has_more(file: BinaryIO) -> bool:
    """Return whether anything follows but the zeros that a crash can leave behind."""
    return any(chunk.strip(b"\0") for chunk in iter(lambda: file.read(_CHUNK), b""))
