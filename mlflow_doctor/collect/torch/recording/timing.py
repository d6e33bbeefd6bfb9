"""Times one run's loop and watches it for stalls, and reports what the timer and the watchdog have measured."""

from __future__ import annotations

import inspect
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from threading import get_ident

import psutil
import torch
from torch.optim import Optimizer
from torch.utils.data import Dataset, IterableDataset, Subset

from mlflow_doctor.collect.loop.location import shown_path
from mlflow_doctor.collect.loop.statuses import RankStatuses
from mlflow_doctor.collect.loop.watchdog import Watchdog
from mlflow_doctor.collect.machine.limits import usable_cores
from mlflow_doctor.collect.torch import compat, events
from mlflow_doctor.collect.torch.observer import LoopObserver, listen
from mlflow_doctor.collect.torch.probe import Probe
from mlflow_doctor.collect.torch.recording.compilations import Compilations
from mlflow_doctor.collect.torch.recording.cuda_clock import CudaClock
from mlflow_doctor.collect.torch.recording.loop import RecordedLoop
from mlflow_doctor.core.evidence.measurement import Measurement, Missing
from mlflow_doctor.core.evidence.time import (
    DATA,
    EVALUATION,
    OTHER,
    RankPaces,
    Recompilations,
    Stall,
    Stretch,
    TimeBudget,
    TrainingLoader,
)

_MOST_PLACES = 8


class Timing(LoopObserver):
    """The loop's clocks. The handlers tell it directly of what happens on every step, which costs less than events."""

    measures = (TimeBudget, TrainingLoader, Recompilations, RankPaces, Stall)
    loop: RecordedLoop

    def __init__(self, probe: Probe) -> None:
        self.watchdog: Watchdog | None = None
        self._probe = probe
        self._cuda: CudaClock | None = None
        self._compilations = Compilations(since=time.time())
        self._loader: TrainingLoader | None = None
        self._dataset: int | None = None
        self._passes = 0
        self._starting_seconds = 0.0
        """The seconds spent on starting passes over the training loader, and on waiting for their first batches."""
        self._latest_start = 0.0
        """The seconds that the latest pass took to start."""

    def note_pass(self) -> None:
        self._latest_start = self.loop.timer.begin(OTHER)

    def end_fetch(self, for_training: bool, is_first: bool) -> None:
        timer = self.loop.timer
        if not for_training:
            timer.mark(EVALUATION, EVALUATION)
            return
        waited = timer.mark(DATA, OTHER)
        if is_first and timer.steps >= 0:
            self._passes += 1
            self._starting_seconds += self._latest_start + waited

    def end_step(self, optimizer: Optimizer) -> None:
        timer = self.loop.timer
        if timer.steps < 0:
            self._cuda = _cuda_clock(optimizer)
            timer.device = self._cuda
        timer.end_step()
        timer.thread = get_ident()
        self._probe.timer = timer
        if self.watchdog is None or (self.watchdog.stopped.is_set() and self.watchdog.failure is None):
            self.watchdog = self._new_watchdog()
            self.watchdog.start(self._compilations.update)

    def stop(self) -> None:
        """Stop until the next step. Another run may be watching the loop by now."""
        if self.watchdog is not None:
            self.watchdog.stopped.set()
        if self._probe.timer is self.loop.timer:
            self._probe.timer = None

    @listen(events.BackwardStarted)
    def note_loader(self, event: events.BackwardStarted) -> None:
        source = self.loop.feeding
        if source is None or source.dataset == self._dataset:
            return
        iterator = source.iterator()
        if iterator is None:
            return
        self._dataset = source.dataset
        self._loader = TrainingLoader(
            workers=source.workers,
            is_persistent=compat.has_persistent_workers(iterator),
            is_pinned=compat.pins_memory(iterator),
            cores=_cores_a_rank(self.loop.world_size),
            reader=_reader(compat.dataset_of(iterator)),
        )

    def measurements(self) -> Iterator[Measurement]:
        watchdog = self.watchdog
        stretches = self.loop.timer.stretches()
        if stretches:
            yield self._budget(stretches)
        if self._loader is not None:
            loader = replace(self._loader, passes=self._passes, starting_seconds=round(self._starting_seconds, 3))
            if watchdog is not None:
                loader.places = dict(watchdog.data_places.most_common(_MOST_PLACES))
            yield loader
        yield from self._compilations.measurements()
        if watchdog is None:
            return
        if watchdog.failure:
            yield Missing(Stall.kind, f"the watchdog failed: {watchdog.failure}")
        else:
            yield from filter(None, (watchdog.paces, watchdog.stall))

    def _budget(self, stretches: list[Stretch]) -> TimeBudget:
        budget = TimeBudget(
            stretches,
            clock=self._clock_name(),
            logging_calls=self.loop.timer.logging_calls,
            synchronous_calls=self.loop.timer.synchronous_calls,
            peak_memory=_peak_memory(),
            saved_at=list(self.loop.saved_at),
        )
        if self._cuda is not None:
            budget.peak_device_memory = torch.cuda.max_memory_allocated(self._cuda.device)
        return budget

    def _clock_name(self) -> str:
        if self._cuda is not None and self._cuda.timed_steps and not self._cuda.failure:
            return "cuda"
        if all(parameter.device == "cpu" for parameter in self.loop.parameters()):
            return "cpu"
        return "host"

    def _new_watchdog(self) -> Watchdog:
        group = self.loop.ranks.group()
        if group is None:
            return Watchdog(self.loop, RankStatuses())
        statuses = RankStatuses(self.loop.rank, self.loop.world_size, group.connect)
        return Watchdog(self.loop, statuses, compat.collective_timeout(), group.is_reachable)


def _cuda_clock(optimizer: Optimizer) -> CudaClock | None:
    """Return a clock for the device of the optimizer's first parameter, if that is a CUDA device."""
    groups = vars(optimizer).get("param_groups", ())
    first = next((tensor for group in groups for tensor in group["params"]), None)
    if first is None or not first.is_cuda or not torch.cuda.is_initialized():
        return None
    return CudaClock(first.device)


def _cores_a_rank(world_size: int) -> float | None:
    cores = usable_cores()
    if not cores or world_size == 1:
        return cores
    ranks_here = os.environ.get("LOCAL_WORLD_SIZE", "")
    if ranks_here.isdecimal() and int(ranks_here):
        return cores / int(ranks_here)
    return cores / world_size


def _reader(dataset: Dataset) -> str:
    """Return the name of the dataset's method that gives samples, with its file and line if it is the user's."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    kind = type(dataset)
    names = ["__getitems__", "__getitem__"]
    if IterableDataset in kind.__mro__:
        names = ["__iter__"]
    for name in names:
        method = inspect.getattr_static(kind, name, None)
        if inspect.isfunction(method):
            path = shown_path(method.__code__.co_filename)
            if not path:
                return f"{kind.__name__}.{name}"
            return f"{kind.__name__}.{name} ({path}:{method.__code__.co_firstlineno})"
    return kind.__name__


def _peak_memory() -> int:
    """Return the most bytes that this process has held."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if sys.platform == "darwin":
        return peak
    return peak * 1024
