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
_READINGS_PER_LOOK = 8

Reading = Mapping[str, float]


class Samples:
    """When it is full, neighbours are averaged, and from then on a sample covers twice as many readings."""

    def __init__(self) -> None:
        self._samples: list[Reading] = []
        self._pending: list[Reading] = []
        self._width = 1

    def add(self, when: float, reading: Reading) -> None:
        self._pending.append({"time": when, **reading})
        if len(self._pending) >= self._width:
            samples, self._pending = [*self._samples, _mean(self._pending)], []
            if len(samples) >= MOST_SAMPLES:
                samples = [_mean(samples[index : index + 2]) for index in range(0, len(samples), 2)]
                self._width *= 2
            self._samples = samples  # replaced whole, so that a reader needs no lock

    def evidence(self) -> Usage | None:
        samples = self._samples
        if not samples:
            return None
        names = sorted({name for sample in samples for name in sample} - {"time"})
        readings = {name: [sample.get(name) for sample in samples] for name in names}
        return Usage(times=[sample["time"] for sample in samples], readings=readings)


def _mean(readings: Sequence[Reading]) -> Reading:
    names = {name for reading in readings for name in reading}
    return {name: round(fmean(each[name] for each in readings if name in each), 1) for name in names}


def take_reading(places: Iterable[DiskPlace]) -> Reading:
    reading = {"memory_used": _own_memory(), "memory_left": read_memory()[2], **gpu_readings()}
    for mount, path in {place.mount: place.path for place in places}.items():
        if space := free_space(Path(path)):
            reading[f"disk_left:{mount}"] = space[0]
    return reading


def _own_memory() -> int:
    """That of this process and its workers, without mapped files: reading through a mapped dataset is no leak."""
    total, me = 0, psutil.Process()
    for process in (me, *me.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            memory = process.memory_info()
            total += memory.rss - getattr(memory, "shared", 0)
    return total


class UsageCollector(Collector):
    name = Usage.kind

    def __init__(self, context: RunContext, places: Callable[[], Iterable[DiskPlace]]) -> None:
        self._context, self._places = context, places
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
        if self._readings % _READINGS_PER_LOOK == 0:  # a disk can fill while nothing is logged
            self._context.request_check()
