"""Compares the targets of a loss with the model's input, and with what its output can be."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

import numpy as np
from torch import Tensor

from mlflow_doctor import events
from mlflow_doctor.core.evidence.measurement import Measurement
from mlflow_doctor.core.evidence.rows import LabelInInput, LossTargets
from mlflow_doctor.observing import (
    LOSSES,
    LoopObserver,
    RowSample,
    WeakTensor,
    as_array,
    find_predictors,
    listen,
    readable,
    sample,
)

_ELEMENTS = 256
_MOST_CHANNELS = 32
_MOST_BATCHES = 9
_MOST_CLASSES = 32
_MANY_VALUES = 20
_MOST_ROWS = 64
_WIDEST_ROW = 4096
_MARGIN = 0.05
_RANGES: dict[Literal["Sigmoid", "Tanh"], tuple[float, float]] = {"Sigmoid": (0, 1), "Tanh": (-1, 1)}


class LabelsInInput(LoopObserver):
    """Reads each channel of the input at the places of some labels, in the first steps."""

    measures = (LabelInInput,)

    def __init__(self) -> None:
        self._input: WeakTensor | None = None
        self._batches: list[np.ndarray] = []
        """The labels in the first row, and a channel in each of the others."""
        self._found: LabelInInput | None = None
        self._measured = 0

    @listen(events.ModuleCalled)
    def note_input(self, event: events.ModuleCalled) -> None:
        if not event.depth and event.for_training and self._input is None and event.args:
            data = event.args[0]
            if readable(data) is data and data is not None and data.is_floating_point() and not data.requires_grad:
                self._input = WeakTensor(data)

    @listen(events.BackwardStarted)
    def forget_input(self, event: events.BackwardStarted) -> None:
        self._input = None

    @listen(events.LossComputed)
    def read_labels(self, event: events.LossComputed) -> None:
        data = self._input and self._input()
        target = readable(event.arguments.get("target"))
        is_of_classes = event.for_training and event.function in LOSSES and LOSSES[event.function].kind == "classes"
        if data is None or target is None or not is_of_classes or len(self._batches) >= _MOST_BATCHES:
            return
        if target.is_floating_point() or data.dim() < 2 or (data.shape[0], *data.shape[2:]) != tuple(target.shape):
            return
        channels = [data.select(1, channel) for channel in range(min(data.shape[1], _MOST_CHANNELS))]
        if self._batches and len(self._batches[0]) != len(channels) + 1:
            return
        self._batches.append(sample([target, *channels], min(_ELEMENTS, target.numel())))
        if self._found is None:
            self._found = LabelInInput(self.loop.step, self.loop.user_line(), None, data.dim() > 2, False)

    def measurements(self) -> Iterator[Measurement]:
        if self._found is None:
            return
        if self._measured != len(self._batches):
            self._measured = len(self._batches)
            with np.errstate(all="ignore"):
                _measure(self._found, np.concatenate(self._batches, axis=1))
        yield self._found


def _measure(found: LabelInInput, table: np.ndarray) -> None:
    labels = table[0]
    if len(np.unique(labels)) > _MOST_CLASSES:  # The input's own levels, as a model of pixels or of sound predicts.
        return
    noun = "channel" if found.is_spatial else "column"
    names = [f"{noun} {channel}" for channel in range(len(table) - 1)]
    rows = RowSample(len(labels), len(names), np.arange(len(labels)), table[1:].T, names, labels=labels)
    found.has_measurements = bool((rows.distinct >= _MANY_VALUES).any())
    found.best = next(iter(find_predictors(rows, are_classes=True)), None)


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
            rows = as_array(field[:_MOST_ROWS].clone()).astype(np.float64)
            sums = rows.sum(axis=1)
            is_empty = sums == 0
            is_distribution = np.abs(sums - 1) < _MARGIN
            if tuple(field.shape) in shapes and rows.min() >= 0 and (is_empty | is_distribution).all():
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
