"""Keeps the dataset indices of the steps at which the loss jumped highest."""

from __future__ import annotations

import math
from collections.abc import Iterable

from mlflow_doctor import events
from mlflow_doctor.core.evidence.batches import LossJump
from mlflow_doctor.core.evidence.measurement import Measurement
from mlflow_doctor.observing import LoopObserver, listen, rounded

_MOST_JUMPS = 8
_MOST_ROWS = 128
_LEAST_RATIO = 1.5


class LossJumps(LoopObserver):
    """Compares each loss with the recent level. The first that is not finite counts as an infinite jump."""

    measures = (LossJump,)

    def __init__(self) -> None:
        self._jumps: list[LossJump] = []
        self._usual = 0.0
        self._was_finite = True

    @listen(events.LossRead)
    def note(self, event: events.LossRead) -> None:
        size = abs(event.value)
        is_finite = math.isfinite(size)
        ratio = math.inf
        if is_finite:
            self._usual = self._usual or size
            ratio = size / (self._usual or 1)
            self._usual = 0.9 * self._usual + 0.1 * size
        if ratio > _LEAST_RATIO and self._was_finite:
            self._keep(event, ratio)
        self._was_finite = is_finite

    def measurements(self) -> Iterable[Measurement]:
        return self._jumps

    def _keep(self, event: events.LossRead, ratio: float) -> None:
        if len(self._jumps) == _MOST_JUMPS and ratio <= self._jumps[-1].ratio:
            return
        rows = [row for batch in event.batches for row in batch.dataset_rows() or ()]
        if not rows:
            return
        jump = LossJump(
            step=event.step,
            loss=rounded(event.value),
            ratio=rounded(ratio),
            rows=rows[:_MOST_ROWS],
            more_rows=len(rows[_MOST_ROWS:]),
        )
        self._jumps = sorted([*self._jumps, jump], key=lambda jump: -jump.ratio)[:_MOST_JUMPS]
