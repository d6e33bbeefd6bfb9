"""Counts a classifier's labels in training and in evaluation, and follows the order in which they come."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from mlflow_doctor import events
from mlflow_doctor.core.evidence.batches import ClassLabels
from mlflow_doctor.core.evidence.measurement import Measurement
from mlflow_doctor.observing import LOSSES, Batch, Graph, LoopObserver, listen, operations, readable

_MOST_ROWS = 2048
_MOST_BATCHES = 20_000
_MOST_HELD_OUT = 50_000
_FEWEST_BATCHES = 32
"""After that many, the count ends as soon as every class has been seen in shuffled batches."""
_MOST_STRETCHES = 64
_MOST_COUNTS = 1000


class _LossLabels(NamedTuple):
    classes: int
    labels: list[int]


class Labels(LoopObserver):
    """Reads the labels from the loss, and from then on from the loader's batches, if it finds them there."""

    measures = (ClassLabels,)

    def __init__(self) -> None:
        self._found: ClassLabels | None = None
        self._field: str | None = None
        """The path of the labels in the loader's batches. Then every batch is read, and otherwise only samples."""
        self._training: Counter[int] = Counter()
        self._held_out: Counter[int] = Counter()
        self._order: list[int] = []
        self._batches = 0
        self._is_over = False
        """Whether an epoch has been counted, or the loop has shown that it is no plain classifier."""
        self._held_out_has_loader = False

    @listen(events.GraphWalked)
    def read_loss(self, event: events.GraphWalked) -> None:
        if self._field is not None or self._is_over:
            return
        seen = _labels_of(event.graph) or self._labels_of_keras(event.graph)
        if seen is None:
            return
        if self._found is None:
            self._found = ClassLabels(
                step=self.loop.step,
                location=self.loop.loader_line(),
                classes=seen.classes,
                batch_size=len(seen.labels),
                takes_series=_takes_series(event.graph),
                loader_length=getattr(self.loop.feeding, "length", None),
            )
        elif seen.classes != self._found.classes:
            self._found = None
            self._is_over = True
            return
        self._field = self._field_that_holds(seen.labels)
        self._count(self._found, seen.labels)

    def _reads_every_batch(self) -> bool:
        return self._field is not None and not self._is_over

    @listen(events.BatchFetched, when=_reads_every_batch)
    def read_training_batch(self, event: events.BatchFetched) -> None:
        if self._found is None or not event.for_training:
            return
        labels = self._labels_in(event.record)
        if self._is_over:  # Training may go on to other data.
            self._training.update(labels)
        elif labels:
            self._count(self._found, labels)

    @listen(events.EvaluationStarted)
    def read_held_out_batch(self, event: events.EvaluationStarted) -> None:
        source = self.loop.fetching
        if not event.held_out or self._field is None or self._found is None or source is None:
            return
        if self._found.held_out < _MOST_HELD_OUT:
            self._held_out_has_loader = True
            self._count_held_out(self._found, self._labels_in(source.latest))

    @listen(events.LossComputed)
    def read_evaluation_loss(self, event: events.LossComputed) -> None:
        if self._found is None or event.for_training or self._held_out_has_loader:
            return
        if LOSSES[event.function].kind == "classes":
            self._count_held_out(self._found, _as_labels(event.arguments["target"]))

    def measurements(self) -> Iterator[Measurement]:
        found = self._found
        if found is None:
            return
        found.counts = [count for label, count in self._training.most_common(_MOST_COUNTS) if label >= 0]
        found.held_out_unseen = 0
        # Labels that the model has no output for belong to a split for retrieval.
        if max(self._held_out, default=0) < found.classes:
            unseen = [label for label in self._held_out if label >= 0 and label not in self._training]
            found.held_out_unseen = sum(self._held_out[label] for label in unseen)
        yield found

    def _labels_of_keras(self, graph: Graph) -> _LossLabels | None:
        """Return the second field of the batch. Keras writes its loss out by hand, but always puts the labels there."""
        outputs = graph.of("Softmax", "LogSoftmax")
        if self.loop.framework != "keras" or not outputs or not self.loop.batches or not outputs[0].feeds_the_loss():
            return None
        labels = _as_labels(self.loop.batches[-1].tensors().get("batch[1]"))
        if not labels or outputs[0].shape[:-1] != (len(labels),):
            return None
        return _LossLabels(outputs[0].shape[-1], labels)

    def _field_that_holds(self, labels: list[int]) -> str | None:
        for batch in self.loop.batches[-1:]:
            for path, tensor in batch.tensors().items():
                if tensor.is_cpu and _as_labels(tensor) == labels:
                    return path
        return None

    def _labels_in(self, batch: Batch | None) -> list[int]:
        if batch is None or self._field not in batch.fields:
            return []
        tensor = batch.fields[self._field]()
        if tensor is None or not tensor.is_cpu:
            return []
        return _as_labels(tensor)

    def _count_held_out(self, found: ClassLabels, labels: list[int]) -> None:
        found.held_out += len(labels)
        self._held_out.update(labels)

    def _count(self, found: ClassLabels, labels: list[int]) -> None:
        self._training.update(labels)
        self._batches += 1
        if not found.came_back and len(self._order) < _MOST_STRETCHES and self._is_in_first_epoch():
            self._follow_order(found, labels)
        found.is_whole_epoch = self._field is not None and bool(self.loop.epochs)
        has_all = found.came_back and len(self._training) >= found.classes and self._batches >= _FEWEST_BATCHES
        self._is_over = found.is_whole_epoch or has_all or self._batches >= _MOST_BATCHES

    def _is_in_first_epoch(self) -> bool:
        source = self.loop.fetching
        # An epoch is counted as soon as its last batch has been fetched.
        is_last_batch = self._field is not None and (source is None or source.taken == source.length)
        return not self.loop.epochs or is_last_batch

    def _follow_order(self, found: ClassLabels, labels: list[int]) -> None:
        order = self._order
        for label, stretch in itertools.groupby(labels):
            if label in order[:-1]:
                found.came_back = True
                return
            if label not in order:
                if len(order) == 1:
                    found.first_stretch_batches = self.loop.backwards
                if order and label < order[-1]:
                    found.is_sorted = False
                order.append(label)
                found.stretches.append(0)
            found.stretches[-1] += len(list(stretch))
        if len(order) == 2 and found.stretches[-1] <= 3 * found.batch_size:  # A second class has only just begun.
            self.loop.keep_sampling()
            self.loop.request_check()


def _labels_of(graph: Graph) -> _LossLabels | None:
    """Return the labels, if the graph has one loss with a label for each row of the batch."""
    losses = graph.of("NllLoss", *operations.BINARY)
    if len(losses) != 1:
        return None
    (loss,) = losses
    labels = _as_labels(loss.saved("target"))
    if not labels:
        return None
    if loss.operation in operations.BINARY:
        return _LossLabels(2, labels)
    logits = loss.source.first
    has_positions = logits.operation in operations.RESHAPES and len(logits.first.shape) > 2
    if has_positions or len(loss.first.shape) != 2:
        return None
    return _LossLabels(loss.first.shape[1], labels)


def _as_labels(tensor: Tensor) -> list[int]:
    """Return the values of a column of integers, or of zeros and ones. Anything else gives an empty list."""
    if readable(tensor) is None:
        return []
    rows = tensor.numel()
    if not 1 < rows <= _MOST_ROWS or rows not in tensor.shape:
        return []
    if tensor.ndim > 1:
        tensor = tensor.reshape(-1)
    values = tensor.tolist()
    if type(values[0]) is int:
        return values
    if set(values) <= {0, 1}:
        return list(map(int, values))
    return []


def _takes_series(graph: Graph) -> bool:
    entry = next(graph.entries(), None)
    if entry is None:
        return False
    return entry.node.operation in operations.RECURRENT or getattr(entry.data, "ndim", 0) == 3
