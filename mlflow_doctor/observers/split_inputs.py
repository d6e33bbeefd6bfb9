"""Measures the floating-point inputs of a model in training and in evaluation."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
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
_MOST_DATASETS = 6
_TRACED_A_DATASET = 3
_FEWEST_ROWS = 16
"""The rows that an evaluation with no loader must have. A policy acts on one observation, which says little."""


class _ModelCall(NamedTuple):
    has_gradients: bool
    is_in_training_mode: bool


class InputsBySplit(LoopObserver):
    """Reads what a model's first layer with weights is given, since a model may scale its own input."""

    measures = (SplitInputs,)

    def __init__(self) -> None:
        self._training: dict[str, SplitInputs] = {}
        self._evaluation: dict[tuple[str, int | None], SplitInputs] = {}
        """By the input's name and the dataset, since a test set may be prepared unlike the validation set."""
        self._batches: Counter[int] = Counter()
        """The batches that each held-out dataset has given."""
        self._call: _ModelCall | None = None
        """The outermost call of a module, until its first layer has been reached."""
        self._call_line = ""
        """The user's line that made the latest such call outside training."""

    @listen(events.ModuleCalled)
    def read_first_layer(self, event: events.ModuleCalled) -> None:
        if not event.depth:  # A frozen backbone may run in eval mode and without gradients, inside a model that trains.
            self._call = _ModelCall(event.for_training, is_in_training(event.module))
            if not self._call.has_gradients or not self._call.is_in_training_mode:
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
        name = f"the input of {layer}"
        if call.has_gradients and call.is_in_training_mode:
            self._measure(name, data, is_training=True)
        elif self._held_out_dataset() is not None or (not call.has_gradients and len(data) >= _FEWEST_ROWS):
            self._measure(name, data, is_training=False)

    @listen(events.BatchFetched)
    def read_training_batch(self, event: events.BatchFetched) -> None:
        if event.for_training:
            self._read_batch(is_training=True)

    @listen(events.EvaluationStarted)
    def read_held_out_batch(self, event: events.EvaluationStarted) -> None:
        dataset = self._held_out_dataset()
        if not event.held_out or dataset is None:
            return
        if dataset not in self._batches and len(self._batches) >= _MOST_DATASETS:
            return
        self._batches[dataset] += 1
        if self._batches[dataset] <= _TRACED_A_DATASET:
            self.loop.trace_forward()
        if self._batches[dataset] <= _MOST_BATCHES:
            self._read_batch(is_training=False)

    def measurements(self) -> Iterator[Measurement]:
        for (name, _), evaluated in self._evaluation.items():
            trained = self._training.get(name)
            if trained is not None:
                yield replace(evaluated, training=trained.training, training_range=trained.training_range)

    def _held_out_dataset(self) -> int | None:
        source = self.loop.fetching
        if source is None or not self.loop.is_held_out(source):
            return None
        return source.dataset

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
        if not data.is_floating_point():
            return
        (values,) = sample([data], _ELEMENTS)
        if not math.isfinite(values.std()):
            return
        if is_training:
            self._note_training(SplitInputs(name, data.dim()), values)
        else:
            self._note_evaluation(SplitInputs(name, data.dim()), values)

    def _note_training(self, new: SplitInputs, values: Floats) -> None:
        if new.name not in self._training and len(self._training) >= _MOST_INPUTS:
            return
        found = self._training.setdefault(new.name, new)
        if len(found.training) < _MOST_BATCHES:
            found.training.append(_moments(values))
            found.training_range = _widened(found.training_range, values)

    def _note_evaluation(self, new: SplitInputs, values: Floats) -> None:
        key = (new.name, self._held_out_dataset())
        if key not in self._evaluation:
            if len(self._evaluation) >= _MOST_INPUTS * _MOST_DATASETS:
                return
            self._evaluation[key] = replace(new, step=self.loop.step, location=self._call_line or self.loop.user_line())
            self.loop.request_check()
        found = self._evaluation[key]
        if len(found.evaluation) < _MOST_BATCHES:
            found.evaluation.append(_moments(values))
            found.evaluation_range = _widened(found.evaluation_range, values)


def _moments(values: Floats) -> tuple[float, float]:
    return rounded(values.mean()), rounded(values.std())


def _widened(known: tuple[float, float] | None, values: Floats) -> tuple[float, float]:
    ends = [*(known or ()), rounded(values.min()), rounded(values.max())]
    return min(ends), max(ends)
