"""Measures the floating-point inputs of a model in training and in evaluation."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from mlflow_doctor import events
from mlflow_doctor.core.evidence.batches import SplitInputs
from mlflow_doctor.core.evidence.measurement import Measurement
from mlflow_doctor.core.series import Floats
from mlflow_doctor.observing import LoopObserver, is_in_training, listen, own_parameters, readable, rounded, sample

_ELEMENTS = 2048
_MOST_BATCHES = 12
_MOST_INPUTS = 4
_FEWEST_ROWS = 16
"""The rows that an evaluation with no loader must have. A policy acts on one observation, which says little."""


class _ModelCall(NamedTuple):
    has_gradients: bool
    is_training: bool


class InputsBySplit(LoopObserver):
    """Reads what a model's first layer with weights is given, since a model may scale its own input."""

    measures = (SplitInputs,)

    def __init__(self) -> None:
        self._found: dict[str, SplitInputs] = {}
        self._call: _ModelCall | None = None
        """The outermost call of a module, until its first layer has been reached."""
        self._call_line = ""
        """The user's line that made the latest such call without gradients."""

    @listen(events.ModuleCalled)
    def read_first_layer(self, event: events.ModuleCalled) -> None:
        if not event.depth:  # A frozen backbone may run in eval mode and without gradients, inside a model that trains.
            self._call = _ModelCall(event.for_training, is_training=event.for_training and is_in_training(event.module))
            if not event.for_training:
                self._call_line = self.loop.user_line()
        call = self._call
        if call is None or not event.args or not own_parameters(event.module):
            return
        _, weight = own_parameters(event.module)[0]
        layer = self.loop.name_of(weight).rpartition(".")[0]
        if not layer:  # The model itself may hold a weight, such as a class token.
            return
        self._call = None
        data = event.args[0]
        if readable(data) is None or data.requires_grad or not data.dim():
            return
        source = self.loop.fetching
        is_held_out = source is not None and self.loop.is_held_out(source)
        is_evaluation = not call.has_gradients and (is_held_out or len(data) >= _FEWEST_ROWS)
        if call.is_training or is_evaluation:
            self._measure(f"the input of {layer}", data, call.is_training)

    @listen(events.BatchFetched)
    def read_training_batch(self, event: events.BatchFetched) -> None:
        if event.for_training:
            self._read_batch(is_training=True)

    @listen(events.EvaluationStarted)
    def read_held_out_batch(self, event: events.EvaluationStarted) -> None:
        if event.held_out and all(len(found.evaluation) < _MOST_BATCHES for found in self._found.values()):
            self._read_batch(is_training=False)

    def measurements(self) -> Iterable[Measurement]:
        return [found for found in self._found.values() if found.training]

    def _read_batch(self, is_training: bool) -> None:
        """Measure the loader's largest field, if the model is compiled and so its layers are never traced."""
        source = self.loop.fetching
        if not self.loop.saw_compiled or source is None or source.latest is None:
            return
        fields = source.latest.readable_fields()
        if fields:
            path = max(fields, key=lambda path: fields[path].numel())
            self._measure(path, fields[path], is_training)

    def _measure(self, name: str, data: Tensor, is_training: bool) -> None:
        if not data.is_floating_point() or (name not in self._found and len(self._found) >= _MOST_INPUTS):
            return
        found = self._found.setdefault(name, SplitInputs(name, data.dim()))
        (values,) = sample([data], _ELEMENTS)
        if not math.isfinite(values.std()):
            return
        moments = (rounded(values.mean()), rounded(values.std()))
        if is_training and len(found.training) < _MOST_BATCHES:
            found.training.append(moments)
            found.training_range = _widened(found.training_range, values)
        elif not is_training and len(found.evaluation) < _MOST_BATCHES:
            found.evaluation.append(moments)
            found.evaluation_range = _widened(found.evaluation_range, values)
            if len(found.evaluation) == 1:
                found.step = self.loop.step
                found.location = self._call_line or self.loop.user_line()
                self.loop.request_check()


def _widened(known: tuple[float, float] | None, values: Floats) -> tuple[float, float]:
    ends = [*(known or ()), rounded(values.min()), rounded(values.max())]
    return min(ends), max(ends)
