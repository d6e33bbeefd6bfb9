"""Slow sampling of memory, disks and GPUs, in constant space however long the run lasts."""

import contextlib
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean

import psutil

from mlflow_doctor.collect.machine.disks import free_space
from mlflow_doctor.collect.machine.limits import read_memory
from mlflow_doctor.collect.machine.nvml import gpu_readings
from mlflow_doctor.collect.machine.ticker import ticker
from mlflow_doctor.core.collector import Collector, RunContext
from mlflow_doctor.core.evidence.machine import DiskPlace, Usage
from mlflow_doctor.core.evidence.measurement import Measurement, Missing

MOST_SAMPLES = 240
_READINGS_PER_CHECK = 8

Reading = Mapping[str, float]


class Samples:
    """The readings of a run, averaged into at most `MOST_SAMPLES` samples.

    When it is full, neighbours are averaged, and from then on a sample covers twice as many readings.
    """

    def __init__(self) -> None:
        self._samples: list[Reading] = []
        self._pending: list[Reading] = []
        self._width = 1

    def add(self, when: float, reading: Reading) -> None:
        self._pending.append({"time": when, **reading})
        if len(self._pending) < self._width:
            return
        samples = [*self._samples, _mean(self._pending)]
        self._pending = []
        if len(samples) >= MOST_SAMPLES:
            samples = [_mean(samples[index : index + 2]) for index in range(0, len(samples), 2)]
            self._width *= 2
        self._samples = samples  # The list is replaced whole, so that a reader needs no lock.

    def evidence(self) -> Usage | None:
        """Return the samples so far, or None if there are none."""
        samples = self._samples
        if not samples:
            return None
        names = sorted({name for sample in samples for name in sample} - {"time"})
        readings = {name: [sample.get(name) for sample in samples] for name in names}
        return Usage(times=[sample["time"] for sample in samples], readings=readings)


def _mean(readings: Sequence[Reading]) -> Reading:
    means = {}
    for name in {name for reading in readings for name in reading}:
        values = [reading[name] for reading in readings if name in reading]
        means[name] = round(fmean(values), 1)
    return means


def take_reading(places: Iterable[DiskPlace]) -> Reading:
    """Return the use of memory, of the GPUs and of the disks of these places, as it is now."""
    reading = {"memory_used": _own_memory(), "memory_left": read_memory().left, **gpu_readings()}
    path_by_mount = {place.mount: place.path for place in places}
    for mount, path in path_by_mount.items():
        space = free_space(Path(path))
        if space:
            reading[f"disk_left:{mount}"] = space.free
    return reading


def _own_memory() -> int:
    """Return the memory of this process and its workers.

    Mapped files are left out, since reading through a mapped dataset is no leak.
    """
    me = psutil.Process()
    total = 0
    for process in (me, *me.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            memory = process.memory_info()
            total += memory.rss - getattr(memory, "shared", 0)
    return total


class UsageCollector(Collector):
    """Takes a reading at each tick of the slow clock, for as long as a run lasts."""

    name = Usage.kind

    def __init__(self, context: RunContext, places: Callable[[], Iterable[DiskPlace]]) -> None:
        self._context = context
        self._places = places
        self._samples = Samples()
        self._readings = 0

    def start(self) -> None:
        ticker.add(self._sample)

    def stop(self) -> None:
        ticker.remove(self._sample)

    def collect(self, wait: bool) -> list[Measurement]:
        return [self._samples.evidence() or Missing(Usage.kind, "the run was too short to sample its resource use")]

    def _sample(self) -> None:
        self._samples.add(time.time(), take_reading(self._places()))
        self._readings += 1
        if self._readings % _READINGS_PER_CHECK == 0:  # A disk can fill while nothing is logged.
            self._context.request_check()
