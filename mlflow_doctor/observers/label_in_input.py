"""Compares the classes that a loss is given with each channel of the model's input."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from mlflow_doctor import events
from mlflow_doctor.core.evidence.measurement import Measurement
from mlflow_doctor.core.evidence.rows import LabelInInput
from mlflow_doctor.observing import (
    LOSSES,
    LoopObserver,
    RowSample,
    WeakTensor,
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
        if self._input is None:
            return
        data = self._input()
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
