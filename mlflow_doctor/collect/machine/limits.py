"""The CPU, memory and shared memory that the job may use. In a container, `psutil` tells those of the host."""

import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import psutil

from mlflow_doctor.collect.machine.disks import free_space
from mlflow_doctor.core.evidence.machine import Limits
from mlflow_doctor.core.signals import reraise_if_from_signal

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


class Memory(NamedTuple):
    """The memory that the job may use, in bytes."""

    total: int
    """The machine's memory."""
    limit: int | None
    """The container's limit, if it is lower."""
    left: int
    """What is left under both."""


def read_limits() -> Limits:
    """Return the processors and the memory of the host, and how much of them a container allows."""
    memory = read_memory()
    return Limits(
        cores=_cores(),
        cpu_limit=min(_cpu_quotas(), default=None),
        memory=memory.total,
        memory_limit=memory.limit,
        memory_left=memory.left,
        shared_memory=_shared_memory(),
    )


def _shared_memory() -> int | None:
    if not os.path.isdir("/dev/shm"):
        return None
    space = free_space(Path("/dev/shm"))
    if space is None:
        return None
    return space.total


def usable_cores() -> float | None:
    """Return the number of cores that the job may keep busy, if it is known."""
    limits = (_cores(), *_cpu_quotas())
    return min(filter(None, limits), default=None)


@cache
def _cores() -> int | None:
    counts = [psutil.cpu_count(logical=False)]
    if hasattr(os, "sched_getaffinity"):
        counts.append(len(os.sched_getaffinity(0)))
    return min(filter(None, counts), default=None)


def read_memory() -> Memory:
    """Return the machine's memory, the container's limit if it is lower, and what is left under both."""
    machine = psutil.virtual_memory()
    limit: int | None = None
    left = machine.available
    for folder in _groups("memory"):
        numbers = _numbers(folder / "memory.max") or _numbers(folder / "memory.limit_in_bytes")
        if not numbers or numbers[0] >= machine.total:
            continue
        most = numbers[0]
        limit = min(limit or most, most)
        left = min(left, max(0, most - _memory_held(folder)))
    return Memory(total=machine.total, limit=limit, left=left)


def _memory_held(folder: Path) -> int:
    """Return the memory that a control group holds, without cached files, which are given back on demand."""
    words = _words(folder / "memory.stat")
    held = dict(zip(words[::2], words[1::2], strict=False))
    names = ["total_rss", "total_shmem"]
    is_version_2 = "anon" in held
    if is_version_2:
        names += ["anon", "shmem"]
    return sum(int(held.get(name, 0)) for name in names)


def _cpu_quotas() -> Iterator[float]:
    """Yield the number of CPUs that each control group above this process allows."""
    for folder in _groups("cpu"):
        numbers = _numbers(folder / "cpu.max")
        if not numbers:
            numbers = _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        if len(numbers) == 2:  # "max" and -1 mean no limit.
            quota, period = numbers
            yield quota / period


def _groups(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's control group and of those above it, in version 1 or 2."""
    for line in _words(OWN_CGROUPS):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers:  # Version 2 has one tree for all controllers.
            root = CGROUP_ROOT
        elif controller in controllers.split(","):
            root = CGROUP_ROOT / controller
        else:
            continue
        own = Path(path.lstrip("/"))
        for folder in (own, *own.parents):
            yield root / folder


def _words(path: Path) -> list[str]:
    try:
        return path.read_text("utf-8", "replace").split()
    except OSError:
        reraise_if_from_signal()
        return []


def _numbers(path: Path) -> list[int]:
    return [int(word) for word in _words(path) if word.isdecimal()]
