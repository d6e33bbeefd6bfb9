"""Tells whether a process whose loop has stopped is still doing something."""

from __future__ import annotations

import contextlib

import psutil

_BUSY_SHARE = 0.15
"""Of one core. Threads that log system metrics, and our own checks, take less."""
_BUSY_BYTES = 200_000
"""A second. Those threads read and write less."""


class Activity:
    def __init__(self) -> None:
        self.is_computing = self.is_transferring = False
        self._before = _counters()

    def update(self, seconds: float) -> None:
        """`seconds` have passed since the last call."""
        before, self._before = self._before, _counters()
        used = [
            (cpu - before.get(pid, (0, 0))[0], moved - before.get(pid, (0, 0))[1])
            for pid, (cpu, moved) in self._before.items()
        ]
        self.is_computing = sum(cpu for cpu, _ in used) > _BUSY_SHARE * seconds
        self.is_transferring = sum(moved for _, moved in used) > _BUSY_BYTES * seconds


def _counters() -> dict[int, tuple[float, int]]:
    """The seconds of processor time, and the bytes read and written, of this process and each of its descendants."""
    found, me = {}, psutil.Process()
    for process in (me, *me.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            times, moved = process.cpu_times(), 0
            with contextlib.suppress(AttributeError, ValueError, psutil.Error):  # Only Linux counts these.
                counts = process.io_counters()
                moved = counts.read_chars + counts.write_chars
            found[process.pid] = times.user + times.system + times.children_user + times.children_system, moved
    return found
