"""Follows stretches of steps that train on the same batch, and notes the signs that there is more data."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from mlflow_doctor import events
from mlflow_doctor.core.evidence.forward import LoaderState, SameBatch
from mlflow_doctor.core.evidence.measurement import Measurement
from mlflow_doctor.observers.graph_batch import GraphBatch
from mlflow_doctor.observing import LoaderPass, LoopObserver, WeakTensor, base_of, checksum, listen, times_in_storage

_LONGEST_REUSE = 18
"""For how many steps a repeated batch is followed, in case it is only being reused a number of times."""


class BatchRepeats(LoopObserver):
    """Compares each sampled step's batch with that of the sample before."""

    measures = (SameBatch,)

    def __init__(self) -> None:
        self._stretch: SameBatch | None = None
        self._checksum: int | None = None
        self._earlier_fields: dict[str, int] | None = None
        self._earlier_source: LoaderPass | None = None
        self._earlier_tensors: list[WeakTensor] = []
        self._fetch_line = ""

    @listen(events.BatchFetched)
    def note_fetch(self, event: events.BatchFetched) -> None:
        if event.for_training:
            self._fetch_line = self.loop.user_line()

    @listen(events.GraphWalked)
    def examine(self, event: events.GraphWalked) -> None:
        if self.loop.backwards_in_step > 1:
            return
        batch = GraphBatch(event.graph, self.loop.feeding)
        if batch.checksum() is None:
            return
        if self._stretch is not None and (batch.checksum() == self._checksum or self._is_fetched_again(batch)):
            self._extend(self._stretch, batch)
        else:
            self._begin_stretch(batch)
        self._earlier_fields = batch.loaded
        self._earlier_source = self.loop.feeding
        self._earlier_tensors = [WeakTensor(tensor) for tensor in _main_tensors(batch)]

    def measurements(self) -> Iterator[Measurement]:
        if self._stretch is not None:
            yield self._stretch

    def _begin_stretch(self, batch: GraphBatch) -> None:
        longest = 0
        if self._stretch is not None:
            longest = max(self._stretch.longest_before, _length(self._stretch))
        step = self.loop.step
        self._stretch = SameBatch(step, step, samples=1, longest_before=longest, location="")
        self._checksum = batch.checksum()

    def _extend(self, stretch: SameBatch, batch: GraphBatch) -> None:
        stretch.last = self.loop.step
        stretch.samples += 1
        stretch.location = self._fetch_line or self.loop.model_line()
        source = self.loop.feeding
        if source is not None and not stretch.loader:
            stretch.loader = self._loader_state(source, batch)
            stretch.loader_length = source.length or 0
            stretch.is_kept = stretch.loader == "not-advanced" and source is self._earlier_source
        if source is None:
            stretch.is_kept = self._has_an_earlier_tensor(batch)
        if batch.is_telling:
            self._note_storage(stretch, batch.inputs)
        has_more_data = bool(stretch.loader) or stretch.storage_ratio > 1
        if stretch.samples == 2 or (has_more_data and _length(stretch) < _LONGEST_REUSE):
            self.loop.keep_sampling()

    def _has_an_earlier_tensor(self, batch: GraphBatch) -> bool:
        """Return whether the batch was made before the loop. Slicing on each step makes new objects."""
        earlier = {id(reference()) for reference in self._earlier_tensors}
        return any(id(tensor) in earlier for tensor in _main_tensors(batch))

    def _is_fetched_again(self, batch: GraphBatch) -> bool:
        """Return whether a new iterator gave the same batch, which only augmentation has made to differ."""
        if self.loop.feeding is self._earlier_source or not batch.loaded or batch.loaded != self._earlier_fields:
            return False
        has_its_labels = [row.min() < row.max() and batch.was_loaded(row) for row in batch.target_rows]
        return bool(has_its_labels) and all(has_its_labels)

    def _loader_state(self, source: LoaderPass, batch: GraphBatch) -> LoaderState:
        loop = self.loop
        batches_a_step = loop.step_lengths[-1]
        # A loader that holds a batch back has been asked for one more than the model has had.
        is_at_its_start = source.taken <= batches_a_step + source.lookahead and self._came_from_loader(batch)
        if source.length is None:
            is_new_pass = source is not self._earlier_source and not source.refusals
            if is_new_pass and is_at_its_start and not loop.epochs:
                return "restarted"
            return ""
        if source.length < 2 * batches_a_step:
            return ""
        if source.refusals > 2:
            return "used-up"
        if loop.epochs and (loop.epochs >= loop.step or batch.loaded == self._earlier_fields):
            return ""  # Each step goes through the whole loader, or its batches really are alike.
        if batch.loaded is not None and self._earlier_fields not in (None, batch.loaded):
            if source.fed > 2:
                return "moved-on"
            return ""
        if is_at_its_start:
            return "not-advanced"
        return ""

    def _came_from_loader(self, batch: GraphBatch) -> bool:
        in_use = {value for used in self.loop.batches for value in (used.checksums or {}).values()}
        return not batch.is_telling or any(batch.was_loaded(row) or checksum(row) in in_use for row in batch.rows)

    def _note_storage(self, stretch: SameBatch, inputs: list[Tensor]) -> None:
        largest = max(inputs, key=torch.numel)
        if not largest.dim() or largest.requires_grad:
            return
        stretch.storage_ratio = times_in_storage([largest, *inputs]) // self.loop.step_lengths[-1]
        base = base_of(largest)
        is_rows_of_base = base is not None and base.shape[1:] == largest.shape[1:]
        stretch.is_first_slice = is_rows_of_base and largest.storage_offset() == 0


def _main_tensors(batch: GraphBatch) -> list[Tensor]:
    """Return the largest input and the targets. A smaller input may be a constant, such as the positions."""
    largest = sorted(batch.inputs, key=torch.numel)[-1:]
    return [*largest, *batch.targets]


def _length(stretch: SameBatch) -> int:
    return stretch.last - stretch.first + 1
