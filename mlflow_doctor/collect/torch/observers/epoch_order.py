"""Observes whether a sampler that shuffles gives another order in each epoch."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from mlflow_doctor.collect.loop import events
from mlflow_doctor.collect.loop.observer import listen
from mlflow_doctor.collect.loop.values import attributes, has_base
from mlflow_doctor.collect.torch import compat
from mlflow_doctor.collect.torch.loop import TorchObserver
from mlflow_doctor.core.evidence.batches import EpochOrder
from mlflow_doctor.core.evidence.measurement import Measurement

_ROWS = 12


class EpochOrders(TorchObserver):
    measures = (EpochOrder,)

    def __init__(self) -> None:
        super().__init__()
        self._found: EpochOrder | None = None
        self._rows: list[Any] | None = None
        """The first rows of the current pass, while they are being gathered."""
        self._earlier: tuple[Any, int, list[Any]] | None = None
        """What was trained on what, the count of epochs, and the first rows, for the pass before."""

    @listen(events.BatchFetched, every=1)
    def note_rows(self, event: events.BatchFetched) -> None:
        source = self.loop.loaders.fetching
        if source is None or not event.for_training or not event.indices:
            return
        if source.taken == 1:
            self._rows = []
        if self._rows is not None:
            self._rows += event.indices[:_ROWS]

    @listen(events.BackwardStarted, every=1)
    def compare(self, event: events.BackwardStarted) -> None:
        loop, rows, source = self.loop, self._rows, self.loop.loaders.feeding
        if rows is None or len(rows) < _ROWS or source is None or (iterator := source.iterator()) is None:
            return
        self._rows, sampler = None, compat.sampler_of(iterator)
        shuffles = has_base(sampler, "RandomSampler", "SubsetRandomSampler", "WeightedRandomSampler")
        has_set_epoch = any("set_epoch" in vars(each) for each in type(sampler).__mro__)
        if not (shuffles or (has_set_epoch and attributes(sampler).get("shuffle") is True)) or (source.length or 2) < 2:
            return
        if not loop.registry.models:
            event.graph()  # That finds them.
        training = source.length, *loop.registry.living()
        earlier, self._earlier = self._earlier, (training, loop.epochs or 0, rows[:_ROWS])
        if earlier is not None and earlier[:2] == (training, (loop.epochs or 0) - 1):
            found = self._found = self._found or EpochOrder(
                type(sampler).__name__, has_set_epoch, loop.step, loop.user_line()
            )
            if earlier[2] == rows[:_ROWS]:
                found.same += 1
                if found.same == 1:
                    loop.request_check()
            else:
                found.different += 1

    def measurements(self) -> Iterable[Measurement]:
        return [self._found] if self._found else []
