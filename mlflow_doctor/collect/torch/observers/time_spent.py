"""Reports what the loop's timer and its watchdog have measured."""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import psutil
import torch

from mlflow_doctor.collect.loop import events
from mlflow_doctor.collect.loop.location import shown_path
from mlflow_doctor.collect.loop.observer import listen
from mlflow_doctor.collect.machine.limits import usable_cores
from mlflow_doctor.collect.torch import compat
from mlflow_doctor.collect.torch.loop import TorchObserver
from mlflow_doctor.core.evidence.measurement import Measurement
from mlflow_doctor.core.evidence.time import RankPaces, Recompilations, Stall, TimeBudget, TrainingLoader

_MOST_PLACES = 8


class TimeSpent(TorchObserver):
    measures = (TimeBudget, TrainingLoader, Recompilations, RankPaces, Stall)

    def __init__(self) -> None:
        super().__init__()
        self._loader: TrainingLoader | None = None
        self._dataset: int | None = None

    @listen(events.BackwardStarted)
    def note_loader(self, event: events.BackwardStarted) -> None:
        feeding = self.loop.loaders.feeding
        if feeding is not None and feeding.dataset != self._dataset and (iterator := feeding.iterator()) is not None:
            cores, ranks = usable_cores(), os.environ.get("LOCAL_WORLD_SIZE", "")
            if cores and self.loop.world_size > 1:
                cores /= int(ranks) if ranks.isdecimal() and int(ranks) else self.loop.world_size
            reader = _reader(compat.dataset_of(iterator))
            self._loader = TrainingLoader(feeding.workers, *compat.persists_and_pins(iterator), cores, reader)
            self._dataset = feeding.dataset

    def measurements(self) -> Iterator[Measurement]:
        loop, timer, timing = self.loop, self.loop.timer, self.loop.timing
        watchdog, cuda = timing.watchdog, timing.cuda
        if stretches := timer.stretches():
            is_on_cpu = all(each.device == "cpu" for each in loop.registry.parameters())
            clock = "cuda" if cuda and cuda.timed_steps and not cuda.failure else "cpu" if is_on_cpu else "host"
            on_device = torch.cuda.max_memory_allocated(cuda.device) if cuda else None
            yield TimeBudget(stretches, clock, timer.logging_calls, timer.synchronous_calls, _peak_memory(), on_device)
        if self._loader:
            places = dict(watchdog.data_places.most_common(_MOST_PLACES)) if watchdog else {}
            starting = round(timing.starting_seconds, 3)
            yield replace(self._loader, passes=timing.passes, starting_seconds=starting, places=places)
        timing.compilations.update()
        yield from timing.compilations.by_function.values()
        if watchdog and watchdog.failure:
            loop.unobserved[Stall.kind] = f"the watchdog failed: {watchdog.failure}"
        elif watchdog:
            yield from filter(None, (watchdog.paces, watchdog.stall))


def _reader(dataset: Any) -> str:
    while type(dataset) is torch.utils.data.Subset:
        dataset = dataset.dataset
    is_stream = torch.utils.data.IterableDataset in type(dataset).__mro__
    names = ("__iter__",) if is_stream else ("__getitems__", "__getitem__")
    for name in names:
        if inspect.isfunction(method := inspect.getattr_static(type(dataset), name, None)):
            path = shown_path(method.__code__.co_filename)
            return f"{type(dataset).__name__}.{name}" + f" ({path}:{method.__code__.co_firstlineno})" * bool(path)
    return type(dataset).__name__


def _peak_memory() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
