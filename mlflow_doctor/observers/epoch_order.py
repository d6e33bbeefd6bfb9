"""Observes whether a sampler that shuffles gives another order in each epoch."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from mlflow_doctor import events
from mlflow_doctor.core.evidence.batches import EpochOrder
from mlflow_doctor.core.evidence.measurement import Measurement
from mlflow_doctor.observing import FIRST_ROWS, LoopObserver, ModelRecord, attributes, has_base, listen


class _Epoch(NamedTuple):
    number: int
    length: int | None
    models: list[ModelRecord]
    first_rows: list[int]


class EpochOrders(LoopObserver):
    """Compares the first rows of each epoch with those of the one before."""

    measures = (EpochOrder,)

    def __init__(self) -> None:
        self._found: EpochOrder | None = None
        self._latest: _Epoch | None = None

    @listen(events.LightCheck)
    def compare(self, event: events.LightCheck) -> None:
        loop = self.loop
        source = loop.feeding
        if source is None or len(source.first_rows) < FIRST_ROWS or source.is_counted or source.length == 1:
            return
        earlier = self._latest
        sampler = source.sampler()
        if (earlier is not None and earlier.number == loop.epochs) or not _shuffles(sampler):
            return
        self._latest = _Epoch(loop.epochs or 0, source.length, loop.models(), source.first_rows)
        if earlier is None or earlier.length != source.length or earlier.models != self._latest.models:
            return

        if self._found is None:
            self._found = EpochOrder(type(sampler).__name__, _has_set_epoch(sampler), loop.step, loop.loader_line())
        if earlier.first_rows != source.first_rows:
            self._found.different += 1
            return
        self._found.same += 1
        if self._found.same == 1:
            loop.request_check()

    def measurements(self) -> Iterator[Measurement]:
        if self._found is not None:
            yield self._found


def _shuffles(sampler: object) -> bool:
    if has_base(sampler, "RandomSampler", "SubsetRandomSampler", "WeightedRandomSampler"):
        return True
    return _has_set_epoch(sampler) and attributes(sampler).get("shuffle") is True


def _has_set_epoch(sampler: object) -> bool:
    return any("set_epoch" in vars(base) for base in type(sampler).__mro__)
