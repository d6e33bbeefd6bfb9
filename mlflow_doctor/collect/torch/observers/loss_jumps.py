"""Keeps the dataset indices of the steps at which the loss jumped highest."""

from __future__ import annotations

import math
from collections.abc import Iterable

from mlflow_doctor.collect.loop import events
from mlflow_doctor.collect.loop.observer import LoopObserver, listen
from mlflow_doctor.collect.loop.values import rounded
from mlflow_doctor.core.evidence.batches import LossJump
from mlflow_doctor.core.evidence.measurement import Measurement

_MOST_JUMPS, _MOST_ROWS = 8, 128
_LEAST_RATIO = 1.5


class LossJumps(LoopObserver):
    measures = (LossJump,)

    def __init__(self) -> None:
        self._jumps: list[LossJump] = []
        self._usual = 0.0
        self._was_finite = True

    @listen(events.LossRead)
    def note(self, event: events.LossRead) -> None:
        size, was_finite, self._was_finite = abs(event.value), self._was_finite, math.isfinite(event.value)
        ratio = size / (self._usual or size or 1) if self._was_finite else math.inf
        if self._was_finite:
            self._usual = 0.9 * self._usual + 0.1 * size if self._usual else size
        least = self._jumps[-1].ratio if len(self._jumps) == _MOST_JUMPS else _LEAST_RATIO
        if ratio > least and was_finite and (rows := [row for batch in event.batches for row in batch.indices or ()]):
            jump = LossJump(event.step, rounded(event.value), rounded(ratio), rows[:_MOST_ROWS], len(rows[_MOST_ROWS:]))
            self._jumps = sorted([*self._jumps, jump], key=lambda each: -each.ratio)[:_MOST_JUMPS]

    def measurements(self) -> Iterable[Measurement]:
        return self._jumps
