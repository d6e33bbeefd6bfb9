"""The calls of Linux that Python's `os` lacks."""

from __future__ import annotations

import ctypes
import functools
import os

_PR_SET_CHILD_SUBREAPER = 36


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def call(function: str, *arguments: int | bytes | ctypes.Array[ctypes.c_uint64] | None) -> int:
    """Call a function of the C library, and raise OSError if it fails. Integers are passed at full width."""
    widened = []
    for argument in arguments:
        if isinstance(argument, int):
            widened.append(ctypes.c_long(argument))
        else:
            widened.append(argument)  # type: ignore[arg-type]
    result = int(getattr(_libc(), function)(*widened))
    if result == -1:
        number = ctypes.get_errno()
        raise OSError(number, f"{function}: {os.strerror(number)}")
    return result


def adopt_orphans() -> None:
    """Make this process the parent of any descendant whose own parent ends, so that no daemon slips away."""
    call("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
