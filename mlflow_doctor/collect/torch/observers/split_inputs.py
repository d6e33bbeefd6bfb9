"""Measures the floating-point inputs of a model in training and in evaluation."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from mlflow_doctor.collect.loop import events
from mlflow_doctor.collect.loop.observer import listen
from mlflow_doctor.collect.loop.values import rounded
from mlflow_doctor.collect.torch.batch_data import readable_fields
from mlflow_doctor.collect.torch.compat import own_parameters
from mlflow_doctor.collect.torch.loop import TorchObserver
from mlflow_doctor.collect.torch.tensors import readable, sample
from mlflow_doctor.core.evidence.batches import SplitInputs
from mlflow_doctor.core.evidence.measurement import Measurement
from mlflow_doctor.core.series import Floats

_ELEMENTS, _MOST_BATCHES, _MOST_INPUTS = 2048, 12, 4
_FEWEST_ROWS = 16
"""Of an evaluation that has no loader. A policy acts on one observation at a time, which says little of the rest."""


class InputsBySplit(TorchObserver):
    measures = (SplitInputs,)

    def __init__(self) -> None:
        super().__init__()
        self._found: dict[str, SplitInputs] = {}
        self._is_first_layer = self._is_training = self._has_gradients = False

    @listen(events.ModuleCalled)
    def read_first_layer(self, event: events.ModuleCalled) -> None:
        """A model may scale its own input, so this reads what its first layer with weights is given."""
        if not event.depth:  # A frozen backbone may run in eval mode and without gradients, inside a model that trains.
            self._is_first_layer, self._has_gradients = True, event.for_training
            self._is_training = event.for_training and event.module.training
        weights = own_parameters(event.module)
        if not (self._is_first_layer and weights and event.args):
            return
        self._is_first_layer, name = False, self.loop.name_of(weights[0][1]).rpartition(".")[0]
        if name and readable(data := event.args[0]) is not None and not data.requires_grad and data.dim():
            source = self.loop.loaders.fetching
            is_held_out = source is not None and self.loop.loaders.is_held_out(source)
            if self._is_training or (not self._has_gradients and (is_held_out or len(data) >= _FEWEST_ROWS)):
                self._measure(f"the input of {name}", data, self._is_training)

    @listen(events.BatchFetched)
    def read_training_batch(self, event: events.BatchFetched) -> None:
        if event.for_training:
            self._read_batch(is_training=True)

    @listen(events.EvaluationStarted)
    def read_held_out_batch(self, event: events.EvaluationStarted) -> None:
        if event.held_out and all(len(each.evaluation) < _MOST_BATCHES for each in self._found.values()):
            self._read_batch(is_training=False)

    def _read_batch(self, is_training: bool) -> None:
        """The layers of a compiled model are never traced."""
        source = self.loop.loaders.fetching
        if self.loop.saw_compiled and source and source.latest and (fields := readable_fields(source.latest)):
            path = max(fields, key=lambda each: fields[each].numel())
            self._measure(path, fields[path], is_training)

    def _measure(self, name: str, data: Any, is_training: bool) -> None:
        if not data.is_floating_point() or (name not in self._found and len(self._found) >= _MOST_INPUTS):
            return
        found = self._found.setdefault(name, SplitInputs(name, data.dim()))
        batches, values = found.training if is_training else found.evaluation, sample([data], _ELEMENTS)[0]
        if len(batches) < _MOST_BATCHES and math.isfinite(spread := values.std()):
            batches.append((rounded(values.mean()), rounded(spread)))
            if is_training:
                found.training_range = _widened(found.training_range, values)
            else:
                found.evaluation_range = _widened(found.evaluation_range, values)
            if not is_training and len(batches) == 1:
                found.step, found.location = self.loop.step, self.loop.user_line()
                self.loop.request_check()

    def measurements(self) -> Iterable[Measurement]:
        return [each for each in self._found.values() if each.training]


def _widened(known: tuple[float, float] | None, values: Floats) -> tuple[float, float]:
    ends = [*(known or ()), rounded(values.min()), rounded(values.max())]
    return min(ends), max(ends)
