"""Samples the rows of the first epoch and of the held-out loaders, and counts those that both have.

It also counts how many of its rows each evaluation reads.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from mlflow_doctor import events
from mlflow_doctor.core.evidence.measurement import Measurement
from mlflow_doctor.core.evidence.rows import EvaluationPass, HeldOutLoader
from mlflow_doctor.observers.evaluation_passes import LoaderPasses, SlicedPasses
from mlflow_doctor.observing import Batch, LoaderPass, LoopObserver, RowSample, as_array, count_copies, listen

_ELEMENTS = 48
_MOST_TRAINING_ROWS = 8192
_MOST_HELD_OUT_ROWS = 4096
_MOST_BATCHES = 512
_MOST_LOADERS = 4


class _Rows:
    """A few elements of each row of one pass's largest field, with the first of its next field as the label."""

    def __init__(self, source: LoaderPass, most: int) -> None:
        self.dataset = source.dataset
        self.is_whole = False
        self.shape: tuple[int, ...] = ()
        self._length = source.length
        self._most = most
        self._cells: list[np.ndarray] = []
        self._labels: list[np.ndarray] = []
        self._count = 0
        self._taken = 0

    def __len__(self) -> int:
        return self._count

    def add(self, source: LoaderPass, batch: Batch) -> None:
        fields = [field for field in batch.readable_fields().values() if _has_row_for_each_index(field, batch)]
        has_begun_again = source.taken <= self._taken
        if has_begun_again or not fields or self._count >= self._most or len(self._cells) >= _MOST_BATCHES:
            self.is_whole = True
            return
        self._taken = source.taken
        inputs = max(fields, key=torch.numel)
        self.shape = self.shape or tuple(inputs.shape[1:])
        if tuple(inputs.shape[1:]) != self.shape:
            return
        rows = min(len(inputs), self._most)
        self._cells.append(_elements(inputs[:rows], _ELEMENTS))
        labels = next((field for field in fields if field is not inputs and len(field) == len(inputs)), None)
        if labels is not None:
            self._labels.append(_elements(labels[:rows], 1))
        self._count += rows

    def sample(self) -> RowSample:
        cells = np.concatenate(self._cells).astype(np.float64)
        labels = None
        if len(self._labels) == len(self._cells):
            labels = np.concatenate(self._labels)[:, 0].astype(np.float64)
        rows = max(len(cells), len(cells) * (self._length or 0) // len(self._cells))
        return RowSample(rows, cells.shape[1], np.arange(len(cells)), cells, names=[], labels=labels)


def _has_row_for_each_index(field: Tensor, batch: Batch) -> bool:
    """Return whether it can be read with no wait, and holds just the batch's rows. A graph's holds their neighbours."""
    return field.is_cpu and field.dim() > 0 and (batch.indices is None or len(batch.indices) == len(field))


def _elements(field: Tensor, count: int) -> np.ndarray:
    """Return a copy of the same few elements of each row."""
    if field.dim() == 1:
        return as_array(field.clone())[:, None]
    return as_array(field[(slice(None), *_places(tuple(field.shape[1:]), count))])


@lru_cache(maxsize=32)
def _places(shape: tuple[int, ...], count: int) -> tuple[Tensor, ...]:
    size = math.prod(shape)
    chosen = np.random.default_rng(0).choice(size, min(size, count), replace=False)
    return tuple(torch.from_numpy(axis.copy()) for axis in np.unravel_index(chosen, shape))


class LoaderRows(LoopObserver):
    """Follows the first dataset that is trained on. After another has taken over, as in k-fold, nothing is added."""

    measures = (HeldOutLoader, EvaluationPass)

    def __init__(self) -> None:
        self._training: _Rows | None = None
        self._held_out: dict[int, tuple[_Rows, HeldOutLoader]] = {}
        self._compared: dict[int, tuple[int, int]] = {}
        """For each held-out dataset, how many rows there were on each side when they were last compared."""
        self._passes: dict[int, LoaderPasses] = {}
        self._sliced = SlicedPasses()

    def _wants_more(self) -> bool:
        return self._training is None or not self._training.is_whole

    @listen(events.BatchFetched, when=_wants_more)
    def read_training_batch(self, event: events.BatchFetched) -> None:
        if not event.for_training:
            return
        # A pass that no backward has followed was only a look at the data.
        if self._training is None or (self.loop.feeding is None and event.source.taken == 1):
            self._training = _Rows(event.source, _MOST_TRAINING_ROWS)
        feeding = self.loop.feeding
        if feeding is not None and feeding.dataset != self._training.dataset:
            self._training.is_whole = True
        if not self._training.is_whole and self._training.dataset == event.source.dataset:
            self._training.add(event.source, event.record)

    @listen(events.EvaluationStarted)
    def read_held_out_batch(self, event: events.EvaluationStarted) -> None:
        source = self.loop.fetching
        feeding = self.loop.feeding
        if not event.held_out or source is None or source.latest is None or feeding is None:
            return
        self._forget_what_is_trained_on()
        if self._training is None or feeding.dataset != self._training.dataset:
            return
        if source.dataset not in self._held_out:
            if len(self._held_out) >= _MOST_LOADERS or self._is_training():
                return
            found = HeldOutLoader(self.loop.step, self.loop.user_line())
            self._held_out[source.dataset] = _Rows(source, _MOST_HELD_OUT_ROWS), found
        rows, found = self._held_out[source.dataset]
        if not rows.is_whole:
            rows.add(source, source.latest)
        self._count_batch(source)

    def _count_batch(self, source: LoaderPass) -> None:
        if source.dataset not in self._passes:
            self._passes[source.dataset] = LoaderPasses()
        passes = self._passes[source.dataset]
        if passes.is_new(source):
            passes.begin(source, self.loop.user_line(), self.loop.step)
        passes.add(source, self.loop.step)

    @listen(events.ModuleCalled)
    def count_slice(self, event: events.ModuleCalled) -> None:
        if event.depth or event.for_training or not self.loop.backwards:
            return
        inputs = next((each for each in (*event.args, *event.kwargs.values()) if type(each) is Tensor), None)
        if inputs is None or inputs.layout != torch.strided or inputs.is_nested or self._is_training():
            return
        model = id(event.module)
        step = self.loop.step
        if self._sliced.add(model, inputs, step) or self._sliced.begin(model, inputs, self.loop.user_line(), step):
            self.loop.trace_forward()  # A trace that ran out would hide the last slice.

    def _is_training(self) -> bool:
        """Return whether the models are in train mode, as when a second loader feeds them or a teacher."""
        return all(model.is_training() for model in self.loop.trained_models())

    def _forget_what_is_trained_on(self) -> None:
        """A second stage shows that an earlier pass over its data was no validation. It may have made pseudo-labels."""
        feeding = self.loop.feeding
        if feeding is not None and self._training is not None and feeding.dataset != self._training.dataset:
            self._held_out.pop(feeding.dataset, None)
            self._passes.pop(feeding.dataset, None)

    def measurements(self) -> Iterator[Measurement]:
        self._forget_what_is_trained_on()
        training = self._training
        for dataset, (rows, found) in self._held_out.items():
            is_comparable = training is not None and len(training) and len(rows) and rows.shape == training.shape
            if training is not None and is_comparable and self._compared.get(dataset) != (len(training), len(rows)):
                self._compared[dataset] = len(training), len(rows)
                with np.errstate(all="ignore"):
                    found.copies = count_copies(training.sample(), rows.sample())
            yield found
        for passes in self._passes.values():
            passes.end_before(self.loop.step)
            yield from filter(None, [passes.longest()])
        yield from self._sliced.records(self.loop.step)
