"""The CPU, memory and shared memory that the job may use. In a container, `psutil` tells those of the host."""

import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import psutil

from mlflow_doctor.collect.machine.disks import free_space
from mlflow_doctor.core.evidence.machine import Limits
from mlflow_doctor.core.signals import reraise_if_from_signal

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


def read_limits() -> Limits:
    total, limit, left = read_memory()
    shared = free_space(Path("/dev/shm")) if os.path.isdir("/dev/shm") else None
    return Limits(
        cores=_cores(),
        cpu_limit=min(_cpu_quotas(), default=None),
        memory=total,
        memory_limit=limit,
        memory_left=left,
        shared_memory=shared[1] if shared else None,
    )


def usable_cores() -> float | None:
    return min(filter(None, (_cores(), *_cpu_quotas())), default=None)


@cache
def _cores() -> int | None:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    return min(filter(None, (psutil.cpu_count(logical=False), allowed)), default=None)


def read_memory() -> tuple[int, int | None, int]:
    """The machine's memory, the container's limit if it is lower, and what is left under both."""
    machine = psutil.virtual_memory()
    limit, left = None, machine.available
    for folder in _groups("memory"):
        most = _numbers(folder / "memory.max") or _numbers(folder / "memory.limit_in_bytes")
        if most and most[0] < machine.total:
            limit = min(limit or most[0], most[0])
            # Cached files count as used, but are given back on demand.
            words = _words(folder / "memory.stat")
            held = dict(zip(words[::2], words[1::2], strict=False))
            used = sum(int(held.get(name, 0)) for name in ("anon", "shmem") if "anon" in held)
            used += sum(int(held.get(name, 0)) for name in ("total_rss", "total_shmem"))
            left = min(left, max(0, most[0] - used))
    return machine.total, limit, left


def _cpu_quotas() -> Iterator[float]:
    for folder in _groups("cpu"):
        quota = _numbers(folder / "cpu.max") or [
            *_numbers(folder / "cpu.cfs_quota_us"),
            *_numbers(folder / "cpu.cfs_period_us"),
        ]
        if len(quota) == 2:  # "max" and -1 mean no limit
            yield quota[0] / quota[1]


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's control group and of those above it, in version 1 or 2."""
    for line in _words(OWN_CGROUPS):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (CGROUP_ROOT / (controllers and controller) / folder for folder in (own, *own.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text("utf-8", "replace").split()
    except OSError:
        reraise_if_from_signal()
        return []


def _numbers(path: Path) -> list[int]:
    return [int(word) for word in _words(path) if word.isdecimal()]
