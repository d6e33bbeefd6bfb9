"""Compares the targets of a loss with what the model's output can be."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

import numpy as np
from torch import Tensor

from mlflow_doctor import events
from mlflow_doctor.core.evidence.measurement import Measurement
from mlflow_doctor.core.evidence.rows import LossTargets
from mlflow_doctor.observing import (
    LOSSES,
    LoopObserver,
    as_array,
    listen,
    readable,
    sample,
)

_ELEMENTS = 256
_MOST_BATCHES = 9
_MOST_ROWS = 64
_WIDEST_ROW = 4096
_MARGIN = 0.05
_RANGES: dict[Literal["Sigmoid", "Tanh"], tuple[float, float]] = {"Sigmoid": (0, 1), "Tanh": (-1, 1)}


class TargetRanges(LoopObserver):
    """Counts the targets that a sigmoid, a tanh or a softmax cannot give."""

    measures = (LossTargets,)

    def __init__(self) -> None:
        self._found: dict[str, LossTargets] = {}

    @listen(events.LossComputed)
    def read_target(self, event: events.LossComputed) -> None:
        target = readable(event.arguments.get("target"))
        output = event.arguments.get("input")
        if not event.for_training or target is None or not target.is_floating_point() or event.function not in LOSSES:
            return
        last = type(getattr(output, "grad_fn", None)).__name__
        if event.function == "binary_cross_entropy_with_logits":
            if event.arguments.get("reduction") == "none" or event.arguments.get("weight") is not None:
                return  # Such a loss is masked, and a target of -1 or -100 marks what it ignores.
            last = "Sigmoid"
        elif LOSSES[event.function].kind != "regression" or event.arguments.get("reduction") == "none":
            return
        for name, (low, high) in _RANGES.items():
            if last.startswith(name):
                (values,) = sample([target], min(_ELEMENTS, target.numel()))
                self._count(name, (values < low - _MARGIN) | (values > high + _MARGIN))

    @listen(events.GraphWalked)
    def read_distributions(self, event: events.GraphWalked) -> None:
        """Find the soft labels in the batch, since their loss is often written by hand."""
        if len(self.loop.batches) != 1:
            return
        fields = [each for each in self.loop.batches[0].readable_fields().values() if _may_be_distributions(each)]
        if not fields:
            return
        shapes = {node.shape for node in event.graph.of("LogSoftmax")}
        for field in fields:
            if tuple(field.shape) not in shapes:
                continue
            rows = as_array(field[:_MOST_ROWS].clone()).astype(np.float64)
            sums = rows.sum(axis=1)
            is_empty = sums == 0
            is_distribution = np.abs(sums - 1) < _MARGIN
            if rows.min() >= 0 and (is_empty | is_distribution).all():
                self._count("Softmax", is_empty)

    def _count(self, output: Literal["Sigmoid", "Tanh", "Softmax"], is_unfit: np.ndarray) -> None:
        """Add a batch. The count begins anew where the targets turn from fit to unfit or back, as a new stage does."""
        found = self._found.get(output)
        if found is None or (bool(found.unfit) != is_unfit.any() and not _is_lasting(found)):
            found = self._found[output] = LossTargets(output, self.loop.step, self.loop.user_line())
        found.batches += 1
        found.unfit += int(is_unfit.sum())
        found.read += len(is_unfit)
        if 2 * found.unfit > found.read and not _is_lasting(found):
            self.loop.keep_sampling()

    def measurements(self) -> Iterator[Measurement]:
        yield from self._found.values()


def _is_lasting(found: LossTargets) -> bool:
    return found.unfit > 0 and found.batches >= _MOST_BATCHES


def _may_be_distributions(field: Tensor) -> bool:
    return field.is_floating_point() and field.dim() == 2 and 1 < field.shape[1] <= _WIDEST_ROW
