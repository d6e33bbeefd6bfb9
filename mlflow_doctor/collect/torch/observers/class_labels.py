"""Counts a classifier's labels in training and in evaluation, and follows the order in which they come."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from itertools import groupby
from typing import Any

from mlflow_doctor.collect.loop import events
from mlflow_doctor.collect.loop.observer import listen
from mlflow_doctor.collect.torch.graph import RECURRENT, RESHAPES, Graph
from mlflow_doctor.collect.torch.loaders import Batch
from mlflow_doctor.collect.torch.loop import TorchObserver
from mlflow_doctor.collect.torch.tensors import readable
from mlflow_doctor.core.evidence.batches import ClassLabels
from mlflow_doctor.core.evidence.measurement import Measurement

_BINARY = ("BinaryCrossEntropy", "BinaryCrossEntropyWithLogits")
_MOST_ROWS, _MOST_BATCHES, _MOST_HELD_OUT = 2048, 20_000, 50_000
_FEWEST_BATCHES = 32
"""After that many, the count ends as soon as every class has been seen in shuffled batches."""
_MOST_STRETCHES, _MOST_COUNTS = 64, 1000


class Labels(TorchObserver):
    measures = (ClassLabels,)

    def __init__(self) -> None:
        super().__init__()
        self._found: ClassLabels | None = None
        self._field: str | None = None
        """The path of the labels in the loader's batches. Then every batch is read, and otherwise only samples."""
        self._training: Counter[int] = Counter()
        self._held_out: Counter[int] = Counter()
        self._order: list[int] = []
        self._batches = 0
        self._is_over = False
        """An epoch has been counted, or the loop has shown that it is no plain classifier."""
        self._held_out_has_loader = False

    @listen(events.GraphWalked)
    def read_loss(self, event: events.GraphWalked) -> None:
        if self._field is not None or self._is_over:
            return
        if (found := _labels_of(event.graph) or self._labels_of_keras(event.graph)) is None:
            return
        classes, labels = found
        if self._found is None:
            self._found = ClassLabels(self.loop.step, self.loop.user_line(), classes, len(labels))
            self._found.takes_series = _takes_series(event.graph)
            self._found.loader_length = getattr(self.loop.loaders.feeding, "length", None)
        elif classes != self._found.classes:
            self._found, self._is_over = None, True
            return
        fields = (pair for batch in self.loop.loaders.in_use[-1:] for pair in batch.tensors().items())
        self._field = next((path for path, each in fields if _as_labels(each) == labels and each.is_cpu), None)
        self._count(self._found, labels)

    def _labels_of_keras(self, graph: Graph) -> tuple[int, list[int]] | None:
        """Keras writes its cross-entropy out by hand, but its batches are always the inputs and then the labels."""
        outputs, batches = graph.of("Softmax", "LogSoftmax"), self.loop.loaders.in_use
        if self.loop.framework != "keras" or not outputs or not batches or not outputs[0].feeds_the_loss():
            return None
        labels = _as_labels(batches[-1].tensors().get("batch[1]"))
        return (outputs[0].shape[-1], labels) if labels and outputs[0].shape[:-1] == (len(labels),) else None

    @listen(events.BatchFetched)
    def read_training_batch(self, event: events.BatchFetched) -> None:
        source = self.loop.loaders.fetching
        if self._field is None or self._found is None or source is None or not event.for_training:
            return
        if self._is_over:  # Training may go on to other data.
            self._training.update(self._labels_in(source.latest))
        elif labels := self._labels_in(source.latest):
            self._count(self._found, labels)

    @listen(events.EvaluationStarted)
    def read_held_out_batch(self, event: events.EvaluationStarted) -> None:
        source, found = self.loop.loaders.fetching, self._found
        if event.held_out and self._field is not None and found and source and found.held_out < _MOST_HELD_OUT:
            self._held_out_has_loader = True
            self._count_held_out(found, self._labels_in(source.latest))

    @listen(events.LossComputed)
    def read_evaluation_loss(self, event: events.LossComputed) -> None:
        is_wanted = event.function in ("cross_entropy", "nll_loss") and not (
            event.for_training or self._held_out_has_loader
        )
        if is_wanted and self._found is not None:
            self._count_held_out(self._found, _as_labels(event.arguments["target"]))

    def _labels_in(self, batch: Batch | None) -> list[int]:
        reference = batch and batch.fields.get(self._field or "")
        return _as_labels(reference()) if reference and getattr(reference(), "is_cpu", False) else []

    def _count_held_out(self, found: ClassLabels, labels: list[int]) -> None:
        found.held_out += len(labels)
        self._held_out.update(labels)

    def _count(self, found: ClassLabels, labels: list[int]) -> None:
        self._training.update(labels)
        self._batches += 1
        source = self.loop.loaders.fetching
        is_next_epoch = bool(self.loop.epochs) and (self._field is None or (source and source.taken != source.length))
        if not (found.came_back or is_next_epoch or len(self._order) >= _MOST_STRETCHES):
            self._follow_order(found, labels)
        found.is_whole_epoch = self._field is not None and bool(self.loop.epochs)
        has_all = found.came_back and len(self._training) >= found.classes and self._batches >= _FEWEST_BATCHES
        self._is_over = found.is_whole_epoch or has_all or self._batches >= _MOST_BATCHES
        self.loop.dispatcher.hear_every_step(self.read_training_batch, self._field is not None and not self._is_over)

    def _follow_order(self, found: ClassLabels, labels: list[int]) -> None:
        order = self._order
        for label, stretch in groupby(labels):
            if not order or label != order[-1]:
                if label in order:
                    found.came_back = True
                    return
                if len(order) == 1:
                    found.first_stretch_batches = self.loop.backwards
                found.is_sorted &= not order or label > order[-1]
                order.append(label)
                found.stretches.append(0)
            found.stretches[-1] += len(list(stretch))
        if len(order) == 2 and found.stretches[-1] <= 3 * found.batch_size:  # A second class has only just begun.
            self.loop.keep_sampling()
            self.loop.request_check()

    def measurements(self) -> Iterable[Measurement]:
        if found := self._found:
            found.counts = [count for label, count in self._training.most_common(_MOST_COUNTS) if label >= 0]
            # Labels that the model has no output for belong to a split for retrieval.
            is_same_task = max(self._held_out, default=0) < found.classes
            unseen = (count for label, count in self._held_out.items() if label >= 0 and label not in self._training)
            found.held_out_unseen = sum(unseen) if is_same_task else 0
            yield found


def _labels_of(graph: Graph) -> tuple[int, list[int]] | None:
    """The number of classes and the labels, if the graph has one loss with a label for each row of the batch."""
    losses = graph.of("NllLoss", *_BINARY)
    if len(losses) != 1 or not (labels := _as_labels(losses[0].saved("target"))):
        return None
    if losses[0].operation in _BINARY:
        return 2, labels
    scores = losses[0].first.shape
    has_positions = len(losses[0].source.first.first.shape) > 2 and losses[0].source.first.operation in RESHAPES
    return None if has_positions or len(scores) != 2 else (scores[1], labels)


def _as_labels(tensor: Any) -> list[int]:
    if readable(tensor) is None or not 1 < (rows := tensor.numel()) <= _MOST_ROWS or rows not in tensor.shape:
        return []
    values: list[Any] = (tensor if tensor.ndim == 1 else tensor.reshape(-1)).tolist()
    if type(values[0]) is int:
        return values
    return list(map(int, values)) if set(values) <= {0, 1} else []


def _takes_series(graph: Graph) -> bool:
    entry = next(graph.entries(), None)
    return entry is not None and (entry.node.operation in RECURRENT or getattr(entry.data, "ndim", 0) == 3)
