"""Observes the form of the training loader's batches, which only invariants ask about."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mlflow_doctor import events
from mlflow_doctor.core.evidence.questions import BATCH_FORM, BATCH_LENGTHS, WORKERS, Match
from mlflow_doctor.observing import BATCH_ELEMENTS, LoaderPass, LoopObserver, dtype_name, listen, sample

_VARIED = 16
"""A field with fewer distinct values, such as a mask, may be the same in two batches by chance."""


class _Fetch(NamedTuple):
    source: LoaderPass
    number: int
    checksums: dict[str, int]


class BatchForm(LoopObserver):
    """Counts each field's dtype and length, and whether two workers gave the same values."""

    measures = (BATCH_FORM, BATCH_LENGTHS, WORKERS)

    def __init__(self) -> None:
        self._latest: _Fetch | None = None

    @listen(events.BatchFetched)
    def examine(self, event: events.BatchFetched) -> None:
        if event.record.checksums is None:
            return
        earlier = self._latest
        self._latest = _Fetch(event.source, event.source.taken, event.record.checksums)
        if self.loop.feeding is None or self.loop.is_held_out(event.source):
            return
        fields = event.record.readable_fields()
        for path, tensor in fields.items():
            self.count(BATCH_FORM, f"{dtype_name(tensor.dtype)} with {tensor.dim()} dimensions", path)
        if earlier is not None and _is_from_next_worker(self._latest, earlier):
            for path, tensor in fields.items():
                if len(np.unique(sample([tensor], BATCH_ELEMENTS))) > _VARIED:
                    self.count(WORKERS, Match.of(earlier.checksums.get(path), self._latest.checksums.get(path)), path)

        lengths = [len(tensor) for tensor in fields.values() if tensor.dim()]
        if len(set(lengths)) > 1:
            self.count(BATCH_LENGTHS, "different", lengths=lengths)
        elif len(lengths) > 1:
            self.count(BATCH_LENGTHS, "equal", lengths=lengths)


def _is_from_next_worker(fetch: _Fetch, earlier: _Fetch) -> bool:
    """Return whether two workers made these in the same round. With a shared seed, such batches draw the same."""
    workers = fetch.source.workers
    is_next = earlier.source is fetch.source and earlier.number == fetch.number - 1
    return is_next and workers > 1 and earlier.number % workers != 0
