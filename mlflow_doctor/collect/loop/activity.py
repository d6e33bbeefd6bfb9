"""Tells whether a process whose loop has stopped is still doing something."""

from __future__ import annotations

import contextlib

import psutil

_BUSY_SHARE = 0.15
"""The share of one core that counts as work. Threads that log system metrics, and our own checks, take less."""
_BUSY_BYTES = 200_000
"""The bytes a second that count as work. Those threads read and write less."""


class Activity:
    """Whether this process and its descendants have been computing, or reading and writing, since the last update."""

    def __init__(self) -> None:
        self.is_computing = False
        self.is_transferring = False
        self._counters = _counters()

    def update(self, seconds: float) -> None:
        """Judge the work of the `seconds` that have passed since the last call."""
        earlier = self._counters
        self._counters = _counters()
        busy_seconds = 0.0
        moved_bytes = 0
        for pid, (processor_time, transferred) in self._counters.items():
            earlier_time, earlier_transferred = earlier.get(pid, (0.0, 0))
            busy_seconds += processor_time - earlier_time
            moved_bytes += transferred - earlier_transferred
        self.is_computing = busy_seconds > _BUSY_SHARE * seconds
        self.is_transferring = moved_bytes > _BUSY_BYTES * seconds


def _counters() -> dict[int, tuple[float, int]]:
    """Return the processor time, and the bytes read and written, of this process and of each of its descendants."""
    counters = {}
    this_process = psutil.Process()
    for process in (this_process, *this_process.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            times = process.cpu_times()
            processor_time = times.user + times.system + times.children_user + times.children_system
            counters[process.pid] = (processor_time, _bytes_transferred(process))
    return counters


def _bytes_transferred(process: psutil.Process) -> int:
    try:
        counts = process.io_counters()
        return counts.read_chars + counts.write_chars
    except (AttributeError, ValueError, psutil.Error):  # Only Linux counts these.
        return 0
