"""Follows stretches of steps that train on the same batch, and notes the signs that there is more data."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Literal

import torch

from mlflow_doctor.collect.loop import events
from mlflow_doctor.collect.loop.observer import listen
from mlflow_doctor.collect.torch.batch_data import GraphBatch, bytes_spanned
from mlflow_doctor.collect.torch.compat import base_of, storage_id
from mlflow_doctor.collect.torch.loaders import LoaderPass
from mlflow_doctor.collect.torch.loop import TorchObserver
from mlflow_doctor.collect.torch.tensors import checksum
from mlflow_doctor.core.evidence.forward import SameBatch
from mlflow_doctor.core.evidence.measurement import Measurement

_LONGEST_REUSE = 18
"""For how many steps a repeated batch is followed, in case it is only being reused a number of times."""


class BatchRepeats(TorchObserver):
    measures = (SameBatch,)

    def __init__(self) -> None:
        super().__init__()
        self._stretch: SameBatch | None = None
        self._checksum: int | None = None
        self._earlier_fields: dict[str, int] | None = None
        self._earlier_source: LoaderPass | None = None

    @listen(events.GraphWalked)
    def examine(self, event: events.GraphWalked) -> None:
        loop, stretch, fields = self.loop, self._stretch, self.loop.loaders.latest_checksums()
        batch = GraphBatch(event.graph, fields)
        if loop.batch_size is None and (sized := [each for each in (*batch.targets, *batch.inputs) if each.dim()]):
            loop.batch_size = len(sized[0])
        if loop.backwards_in_step > 1 or batch.checksum is None:
            return
        if stretch is None or not (batch.checksum == self._checksum or self._is_fetched_again(fields, batch)):
            longest = max(stretch.longest_before, stretch.last - stretch.first + 1) if stretch else 0
            self._stretch, self._checksum = (
                SameBatch(loop.step, loop.step, 1, longest, loop.user_line()),
                batch.checksum,
            )
        else:
            stretch.last, stretch.samples = loop.step, stretch.samples + 1
            if not stretch.loader and (source := loop.loaders.feeding) is not None:
                stretch.loader, stretch.loader_length = self._loader_state(source, fields, batch), source.length or 0
            if batch.is_telling:
                self._note_storage(stretch, batch.inputs)
            if (
                (stretch.loader or stretch.storage_ratio > 1) and stretch.last - stretch.first < _LONGEST_REUSE - 1
            ) or stretch.samples == 2:
                loop.keep_sampling()
        self._earlier_fields, self._earlier_source = fields, loop.loaders.feeding

    def _is_fetched_again(self, fields: dict[str, int] | None, batch: GraphBatch) -> bool:
        """A new iterator gave the same batch, and the loss has its labels, so only augmentation makes it differ."""
        if self.loop.loaders.feeding is self._earlier_source or not fields or fields != self._earlier_fields:
            return False
        return bool(batch.targets) and all(
            row.min() < row.max() and checksum(row) in fields.values() for row in batch.target_rows
        )

    def _loader_state(
        self, source: LoaderPass, fields: dict[str, int] | None, batch: GraphBatch
    ) -> Literal["", "used-up", "moved-on", "not-advanced"]:
        loop, batches_a_step = self.loop, self.loop.step_lengths[-1]
        if source.length is None or source.length < 2 * batches_a_step:
            return ""
        if source.refusals > 2:
            return "used-up"
        if loop.epochs and (loop.epochs >= loop.step or fields == self._earlier_fields):
            return ""  # Each step goes through the whole loader, or its batches really are alike.
        if fields is not None and self._earlier_fields not in (None, fields):
            return "moved-on" if source.fed > 2 else ""
        came_from_it = not batch.is_telling or any(checksum(row) in (fields or {}).values() for row in batch.rows)
        return "not-advanced" if came_from_it and source.taken <= batches_a_step else ""

    def _note_storage(self, stretch: SameBatch, inputs: list[Any]) -> None:
        largest = max(inputs, key=torch.numel)
        if largest.dim() and not largest.requires_grad:
            slices = {each.storage_offset(): each for each in inputs if storage_id(each) == storage_id(largest)}
            used = sum(map(bytes_spanned, slices.values())) * self.loop.step_lengths[-1]
            stretch.storage_ratio, base = largest.untyped_storage().nbytes() // used, base_of(largest)
            is_rows = base is not None and base.shape[1:] == largest.shape[1:]
            stretch.is_first_slice = is_rows and not largest.storage_offset()

    def measurements(self) -> Iterable[Measurement]:
        return [self._stretch] if self._stretch else []
