"""Asks Linux whether a thread sleeps or reads its standard input. Neither call has a Python frame."""

from __future__ import annotations

import platform
import threading
from pathlib import Path

from mlflow_doctor.core.evidence.time import INPUT, SLEEP, Frame
from mlflow_doctor.core.signals import ignoring

_READ_OF_STANDARD_INPUT = {"x86_64": "0 0x0 ", "aarch64": "63 0x0 "}
"""The number of the system call, and its first argument."""


def pause_of(thread: int) -> list[Frame]:
    """Return a frame for the pause that a thread is in, or nothing if it is in none or the system does not tell."""
    native_id = next((each.native_id for each in threading.enumerate() if each.ident == thread), None)
    task = Path(f"/proc/self/task/{native_id}")
    with ignoring(OSError):
        if "nanosleep" in (task / "wchan").read_text():
            return [SLEEP]
        reading = _READ_OF_STANDARD_INPUT.get(platform.machine())
        if reading and (task / "syscall").read_text().startswith(reading):
            return [INPUT]
    return []
