"""Finds where NaN or infinite values began, and which rows of the data were in that step."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from mlflow_doctor import events
from mlflow_doctor.core.evidence.batches import BadRow
from mlflow_doctor.core.evidence.measurement import Measurement
from mlflow_doctor.core.evidence.updates import NonFiniteOrigin
from mlflow_doctor.observing import (
    Batch,
    Graph,
    LoopObserver,
    Node,
    dtype_name,
    listen,
    norms,
    operations,
    readable,
    rounded,
)

_MOST_SEARCHES = 16
_MOST_ROWS = 8
_SMALL_FIELD = 100_000
"""A field of at most this many elements takes only microseconds to check."""
_MOST_COPIED = 2**22
_SAVED = ("input", "mat1", "self", "query", "key", "value", "mat2", "target", "result", "output")
"""The names under which operations save tensors, with inputs before results."""
_RESULTS = ("result", "output")
_OPERAND_OF = {"mat2": -1, "key": 1, "value": 2}


class _Row(NamedTuple):
    """A row that is not finite."""

    field: str
    position: int
    batch_size: int


class _Saved(NamedTuple):
    """A tensor that an operation saved."""

    node: Node
    name: str
    tensor: Tensor


class NonFinite(LoopObserver):
    """Searches the batch and the graph of the first loss that is not finite."""

    measures = (NonFiniteOrigin, BadRow)

    def __init__(self) -> None:
        self._origin: NonFiniteOrigin | None = None
        self._rows: list[BadRow] = []
        self._bad_batches: weakref.WeakKeyDictionary[Batch, _Row] = weakref.WeakKeyDictionary()
        """Those that were searched when they were fetched."""
        self._is_finite = True
        self._is_loss_finite = True
        self._expects_bad_rows = False
        """Whether the loss has been finite for a batch that was not."""
        self._is_search_due = False
        self._searches = 0

    # A loss that is read late finds its batch gone, so then small batches are checked as they come.
    @listen(events.BatchFetched, when=lambda self: self.loop.reads_loss_late)
    def check_batch(self, event: events.BatchFetched) -> None:
        row = _first_bad(event.record, only_small=not self.loop.is_sampled)
        if row is not None:
            self._bad_batches[event.record] = row

    @listen(events.LossRead)
    def check_loss(self, event: events.LossRead) -> None:
        self._is_loss_finite = math.isfinite(event.value)
        if self._is_loss_finite:
            if self._bad_batches and any(batch in self._bad_batches for batch in event.batches):
                self._expects_bad_rows = True
            if self._origin is not None and event.step > self._origin.step:
                self._is_finite = True
        elif self._is_finite:
            self._begin(NonFiniteOrigin(event.step, "unknown"))
            if self._searches < _MOST_SEARCHES:
                self._begin_search(event)

    @listen(events.BackwardStarted, when=lambda self: self._is_search_due)
    def search(self, event: events.BackwardStarted) -> None:
        loop = self.loop
        if self._is_search_due and self._origin is not None:
            self._is_search_due = False
            self._origin.location = loop.model_line()
            self._search(event.graph(), self._origin)
            loop.request_check()

    @listen(events.GradientsReady)
    def check_gradients(self, event: events.GradientsReady) -> None:
        loop = self.loop
        sizes = loop.gradients.norms(loop.optimizer(event.optimizer).parameters)
        bad = [parameter for parameter, norm in sizes.items() if norm is not None and not math.isfinite(norm)]
        if bad and self._is_finite:
            nearest_the_loss = max(bad, key=lambda parameter: (parameter.used_at, parameter.position))
            self._begin(NonFiniteOrigin(loop.step, "gradient", nearest_the_loss.name, loop.user_line()))
        elif not bad and self._is_loss_finite:
            self._is_finite = True

    def measurements(self) -> Iterator[Measurement]:
        if self._origin is not None:
            yield self._origin
        yield from self._rows

    def _begin(self, origin: NonFiniteOrigin) -> None:
        self._origin = origin
        self._is_finite = False

    def _begin_search(self, event: events.LossRead) -> None:
        """Search the loss's batches now, and the graph at the next backward."""
        self._searches += 1
        self._is_search_due = True
        for batch in event.batches:
            row = self._bad_batches.get(batch) or _first_bad(batch)
            if row is not None:
                self._note_row(event.step, batch, row)

    def _note_row(self, step: int, batch: Batch | None, row: _Row) -> None:
        index = None
        rows = batch and batch.dataset_rows()
        if rows and len(rows) == row.batch_size:
            index = rows[row.position]
        is_known = any(known.step == step or (index is not None and known.index == index) for known in self._rows)
        if not is_known and not self._expects_bad_rows and len(self._rows) < _MOST_ROWS:
            self._rows.append(BadRow(step, row.field, row.position, index, self.loop.loader_line()))
            self.loop.request_check()

    def _search(self, graph: Graph, origin: NonFiniteOrigin) -> None:
        """Fill in the place. A later step's graph still shows it, if a GradScaler has kept the weights finite."""
        weights = [
            tensor for tensor, _ in sorted(graph.parameters(), key=lambda pair: pair[1]) if readable(tensor) is tensor
        ]
        broken = [tensor for tensor, norm in zip(weights, norms(weights), strict=True) if not math.isfinite(norm)]
        if len(broken) > len(weights) / 2:  # Once a step has spread NaN, where it began can no longer be told.
            return
        if broken:
            origin.place = "weight"
            origin.name = self.loop.name_of(broken[0])
            return

        float16_peak = 0.0
        for saved in _saved_floats(graph):
            largest = float(saved.tensor.max())  # Attention masks and log-probabilities use -inf on purpose.
            if math.isnan(largest) or largest == math.inf:
                self._name_place(origin, saved, float16_peak)
                return
            if saved.tensor.dtype is torch.float16:
                float16_peak = max(float16_peak, largest)
        if not self.loop.reads_loss_late and not graph.is_partial:
            origin.place = "loss"

    def _name_place(self, origin: NonFiniteOrigin, saved: _Saved, float16_peak: float) -> None:
        layer = self.loop.name_of(saved.node.weight())
        if saved.name == "target":
            origin.place = "target"
            self._explain_data(origin, saved.tensor, "the targets")
        elif layer and not saved.tensor.requires_grad:
            origin.place = "input"
            origin.name = layer
            self._explain_data(origin, saved.tensor, f"the input of {layer.removesuffix('.weight')}")
        else:
            self._explain_activation(origin, saved, float16_peak)

    def _explain_data(self, origin: NonFiniteOrigin, data: Tensor, field_name: str) -> None:
        if self.loop.reads_loss_late:  # This is a later step's data.
            return
        batch = next(iter(self.loop.batches), None)
        is_batch_finite = batch is not None and bool(batch.tensors()) and _first_bad(batch) is None
        if is_batch_finite and data.dtype is torch.float16 and not data.isnan().any():
            origin.operation = "ToCopy"  # The values were finite until they were cast.
            origin.dtype = "float16"
        elif data.dim():
            row = _first_bad_row(field_name, data)
            if row is not None:
                self._note_row(origin.step, batch, row)

    def _explain_activation(self, origin: NonFiniteOrigin, saved: _Saved, float16_peak: float) -> None:
        producer = _producer_of(saved)
        computed_by = producer.unreshaped()
        origin.place = "activation"
        origin.name = self.loop.name_of(producer.weight_before(most_hops=12))
        origin.operation = computed_by.operation
        origin.dtype = dtype_name(saved.tensor.dtype)
        # Under autocast a softmax or a norm runs in float32, on an input that has already overflowed.
        if any(node.has_dtype(torch.float16) for node in (producer, computed_by, computed_by.source)):
            origin.dtype = "float16"
        if saved.tensor.numel() <= _MOST_COPIED:
            origin.peak = rounded(max(float16_peak, float(saved.tensor.nan_to_num(0, 0, 0).abs().max())))
        if origin.operation == "Softmax":
            mask = computed_by.source.saved("mask")
            if mask is not None and bool(mask.all(-1).any()):
                origin.operation = "MaskedFill"  # A row with every score masked has no softmax, in any precision.


def _saved_floats(graph: Graph) -> Iterator[_Saved]:
    """Yield the floating-point tensors that the graph saved, in the order of the forward pass."""
    nodes = graph.of(*(name for name in graph.nodes if name != operations.LEAF))
    for node in sorted(nodes, key=lambda node: node.order):
        for name in _SAVED:
            tensor = node.saved(name)
            if tensor is not None and tensor.is_floating_point():
                yield _Saved(node, name, tensor)


def _producer_of(saved: _Saved) -> Node:
    """Return the operation that computed the tensor."""
    node = saved.node
    if saved.name in _RESULTS or not node.operands:
        producer = node
    elif saved.name == "mat1" and node.operation == "Addmm":  # Its first operand is the bias.
        producer = node.operands[1]
    else:
        producer = node.operands[_OPERAND_OF.get(saved.name, 0)]

    total = producer.unreshaped()
    if total.operation == "Add":  # A residual sum is float32, and its branch is not.
        branch = max(total.inputs, key=lambda operand: operand.order)
        if branch.has_dtype(torch.float16) and not total.has_dtype(torch.float16):
            return branch
    return producer


def _first_bad(batch: Batch, only_small: bool = False) -> _Row | None:
    for path, tensor in batch.readable_fields().items():
        is_small = tensor.is_cpu and tensor.numel() <= _SMALL_FIELD
        if (only_small and not is_small) or not tensor.is_floating_point() or not tensor.dim():
            continue
        if not math.isfinite(tensor.sum()):
            row = _first_bad_row(path, tensor)
            if row is not None:  # Otherwise only the sum overflowed.
                return row
    return None


def _first_bad_row(field_name: str, tensor: Tensor) -> _Row | None:
    within_row = tuple(range(1, tensor.dim()))
    if within_row:
        is_finite = tensor.amin(within_row).isfinite() & tensor.amax(within_row).isfinite()
    else:
        is_finite = tensor.isfinite()
    positions = (~is_finite).nonzero()
    if not len(positions):
        return None
    return _Row(field_name, int(positions[0]), len(tensor))
