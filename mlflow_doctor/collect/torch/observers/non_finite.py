"""Finds where NaN or infinite values began, and which rows of the data were in that step."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch

from mlflow_doctor.collect.loop import events
from mlflow_doctor.collect.loop.observer import listen
from mlflow_doctor.collect.loop.values import rounded
from mlflow_doctor.collect.torch import late_reads
from mlflow_doctor.collect.torch.batch_data import readable_fields
from mlflow_doctor.collect.torch.graph import LEAF, Graph, Node
from mlflow_doctor.collect.torch.loaders import Batch
from mlflow_doctor.collect.torch.loop import TorchObserver
from mlflow_doctor.collect.torch.tensors import dtype_name, norms, readable
from mlflow_doctor.core.evidence.batches import BadRow
from mlflow_doctor.core.evidence.measurement import Measurement
from mlflow_doctor.core.evidence.updates import NonFiniteOrigin

_MOST_SEARCHES, _MOST_ROWS = 16, 8
_SMALL_BATCH = 100_000
"""A field of at most this many elements takes only microseconds to check."""
_MOST_COPIED = 2**22
_SAVED = ("input", "mat1", "self", "query", "key", "value", "mat2", "target", "result", "output")
_RESULTS = ("result", "output")


class NonFinite(TorchObserver):
    measures = (NonFiniteOrigin, BadRow)

    def __init__(self) -> None:
        super().__init__()
        self._origin: NonFiniteOrigin | None = None
        self._rows: list[BadRow] = []
        self._is_finite = self._loss_is_finite = True
        self._masks_them = False
        """The loss has been finite for a batch that was not, so the model expects such values."""
        self._is_search_due = self._reads_late = False
        self._searches = 0

    @listen(events.BatchFetched)
    def check_batch(self, event: events.BatchFetched) -> None:
        """A loss that is read late finds its batch gone, so then small batches are checked as they come."""
        if (source := self.loop.loaders.fetching) and source.latest:
            source.latest.first_bad = _first_bad(source.latest, not self.loop.sampler.sampling)

    @listen(events.LossRead)
    def check_loss(self, event: events.LossRead) -> None:
        self._loss_is_finite = math.isfinite(event.value)
        if self._loss_is_finite:
            for batch in event.batches:
                self._masks_them |= batch.first_bad is not None
            self._is_finite |= self._origin is not None and event.step > self._origin.step
        elif self._begins(NonFiniteOrigin(event.step, "unknown")) and self._searches < _MOST_SEARCHES:
            self._searches, self._is_search_due = self._searches + 1, True
            self.loop.dispatcher.hear_every_step(self.search, True)
            for batch in event.batches:
                if found := batch.first_bad or _first_bad(batch, only_small=False):
                    self._note_row(event.step, batch, *found)

    @listen(events.BackwardStarted)
    def search(self, event: events.BackwardStarted) -> None:
        if self.loop.sampler.sampling:
            self._reads_late = readable(event.loss) is not None and not late_reads.is_at_hand(event.loss)
            self.loop.dispatcher.hear_every_step(self.check_batch, self._reads_late)
        if self._is_search_due and self._origin is not None:
            self._is_search_due, self._origin.location = False, self.loop.user_line()
            self._search(event.graph(), self._origin, is_same_step=not self._reads_late)
            self.loop.request_check()
            self.loop.dispatcher.hear_every_step(self.search, False)

    @listen(events.GradientsReady)
    def check_gradients(self, event: events.GradientsReady) -> None:
        found = self.loop.gradients.norms(self.loop.known(event.optimizer).records())
        if bad := [each for each, norm in found.items() if norm is not None and not math.isfinite(norm)]:
            nearest_the_loss = max(bad, key=lambda each: (each.used_at, each.position))
            self._begins(NonFiniteOrigin(self.loop.step, "gradient", nearest_the_loss.name, self.loop.user_line()))
        elif self._loss_is_finite:
            self._is_finite = True

    def _begins(self, origin: NonFiniteOrigin) -> bool:
        was_finite, self._is_finite = self._is_finite, False
        self._origin = origin if was_finite else self._origin
        return was_finite

    def _note_row(self, step: int, batch: Batch | None, field: str, position: int, rows: int) -> None:
        index = batch.indices[position] if batch and batch.indices and len(batch.indices) == rows else None
        is_known = any(each.step == step or (index is not None and each.index == index) for each in self._rows)
        if not (is_known or self._masks_them) and len(self._rows) < _MOST_ROWS:
            self._rows.append(BadRow(step, field, position, index, self.loop.user_line()))
            self.loop.request_check()

    def _search(self, graph: Graph, origin: NonFiniteOrigin, is_same_step: bool) -> None:
        """A later step's graph still shows the place, if a GradScaler has kept the weights finite."""
        weights = [(each, used) for each, used in graph.parameters() if readable(each) is each]
        sizes = norms([each for each, _ in weights])
        if broken := [pair for pair, size in zip(weights, sizes, strict=True) if not math.isfinite(size)]:
            if len(broken) <= len(weights) / 2:  # Once a step has spread NaN, where it began can no longer be told.
                origin.place, origin.name = "weight", self.loop.name_of(min(broken, key=lambda pair: pair[1])[0])
            return
        peak = 0.0
        for node in sorted(
            (each for name, nodes in graph.nodes.items() if name != LEAF for each in nodes), key=lambda each: each.order
        ):
            for field in _SAVED:
                if (tensor := node.saved(field)) is None or not tensor.is_floating_point():
                    continue
                # Attention masks and log-probabilities use -inf on purpose, so only the largest value is read.
                if not (largest := float(tensor.max())) < math.inf:
                    self._name_place(origin, node, field, tensor, peak, is_same_step)
                    return
                peak = max(peak, largest) if tensor.dtype is torch.float16 else peak
        if is_same_step and not graph.is_partial:
            origin.place = "loss"

    def _name_place(
        self, origin: NonFiniteOrigin, node: Node, field: str, tensor: Any, peak: float, is_same_step: bool
    ) -> None:
        layer = self.loop.name_of(node.weight())
        if field == "target" or (layer and not tensor.requires_grad):
            origin.place, origin.name = ("target", "") if field == "target" else ("input", layer)
            batch = next(iter(self.loop.loaders.in_use), None)
            is_batch_finite = batch is not None and batch.tensors() and not _first_bad(batch, only_small=False)
            if is_same_step and is_batch_finite and tensor.dtype is torch.float16 and not tensor.isnan().any():
                origin.operation, origin.dtype = "ToCopy", "float16"  # The values were finite until they were cast.
            elif is_same_step and tensor.dim():
                name = "the targets" if field == "target" else f"the input of {layer.removesuffix('.weight')}"
                self._note_row(origin.step, batch, name, _first_bad_row(tensor), len(tensor))
            return
        position = {"mat1": node.operation == "Addmm", "mat2": -1, "key": 1, "value": 2}.get(field, 0)
        producer = node if field in _RESULTS else node.operands[position] if node.operands else node
        if (total := producer.unreshaped()).operation == "Add":  # A residual sum is float32, and its branch is not.
            branch = max(total.inputs, key=lambda each: each.order)
            producer = branch if branch.dtype is torch.float16 and total.dtype is not torch.float16 else producer
        origin.place, origin.name = "activation", self.loop.name_of(producer.weight_before(12))
        origin.operation = producer.unreshaped().operation
        # Under autocast a softmax or a norm runs in float32, on an input that has already overflowed.
        nearby = [each for each in (producer, producer.unreshaped(), producer.unreshaped().source) if each]
        origin.dtype = dtype_name(
            torch.float16 if any(each.dtype is torch.float16 for each in nearby) else tensor.dtype
        )
        if tensor.numel() <= _MOST_COPIED:
            origin.peak = rounded(max(peak, float(tensor.nan_to_num(0, 0, 0).abs().max())))
        mask = producer.unreshaped().source.saved("mask") if origin.operation == "Softmax" else None
        if mask is not None and bool(mask.all(-1).any()):
            origin.operation = "MaskedFill"  # A row with every score masked has no softmax, in any precision.

    def measurements(self) -> Iterable[Measurement]:
        return [*([self._origin] if self._origin else []), *self._rows]


def _first_bad(batch: Batch, only_small: bool) -> tuple[str, int, int] | None:
    """The field, the position of the row in it, and its number of rows."""
    for path, tensor in readable_fields(batch).items():
        is_cheap = not only_small or (tensor.is_cpu and tensor.numel() <= _SMALL_BATCH)
        is_suspect = is_cheap and tensor.is_floating_point() and tensor.dim() and not math.isfinite(tensor.sum())
        if is_suspect and (position := _first_bad_row(tensor)) >= 0:  # Otherwise only the sum overflowed.
            return path, position, len(tensor)
    return None


def _first_bad_row(tensor: Any) -> int:
    rest = tuple(range(1, tensor.dim()))
    lows, highs = (tensor.amin(rest), tensor.amax(rest)) if rest else (tensor, tensor)
    bad = (~(lows.isfinite() & highs.isfinite())).nonzero()
    return int(bad[0]) if len(bad) else -1
