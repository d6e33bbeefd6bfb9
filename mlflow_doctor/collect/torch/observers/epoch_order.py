"""Observes whether a sampler that shuffles gives another order in each epoch."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from mlflow_doctor.collect.loop.observer import listen
from mlflow_doctor.collect.loop.values import attributes, has_base
from mlflow_doctor.collect.torch import compat
from mlflow_doctor.collect.torch.loaders import FIRST_ROWS
from mlflow_doctor.collect.torch.loop import LightCheck, TorchObserver
from mlflow_doctor.core.evidence.batches import EpochOrder
from mlflow_doctor.core.evidence.measurement import Measurement


class EpochOrders(TorchObserver):
    measures = (EpochOrder,)

    def __init__(self) -> None:
        super().__init__()
        self._found: EpochOrder | None = None
        self._earlier: tuple[Any, int, list[Any]] | None = None
        """What was being trained, the count of epochs, and the first rows, for the latest pass that was seen."""

    @listen(LightCheck, every=1)
    def compare(self, event: LightCheck) -> None:
        loop, source = self.loop, self.loop.loaders.feeding
        if source is None or len(source.first_rows) < FIRST_ROWS or (iterator := source.iterator()) is None:
            return
        if source.is_counted or (self._earlier is not None and self._earlier[1] == loop.epochs):
            return
        sampler, rows = compat.sampler_of(iterator), source.first_rows[:FIRST_ROWS]
        shuffles = has_base(sampler, "RandomSampler", "SubsetRandomSampler", "WeightedRandomSampler")
        has_set_epoch = any("set_epoch" in vars(each) for each in type(sampler).__mro__)
        if not (shuffles or (has_set_epoch and attributes(sampler).get("shuffle") is True)) or (source.length or 2) < 2:
            return
        training = source.length, *loop.registry.living()
        earlier, self._earlier = self._earlier, (training, loop.epochs or 0, rows)
        if earlier is not None and earlier[0] == training:
            found = self._found = self._found or EpochOrder(
                type(sampler).__name__, has_set_epoch, loop.step, loop.user_line()
            )
            if earlier[2] == rows:
                found.same += 1
                if found.same == 1:
                    loop.request_check()
            else:
                found.different += 1

    def measurements(self) -> Iterable[Measurement]:
        return [self._found] if self._found else []
