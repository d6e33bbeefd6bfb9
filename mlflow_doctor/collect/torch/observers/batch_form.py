"""Observes the form of the training loader's batches, which only invariants ask about."""

from __future__ import annotations

import numpy as np

from mlflow_doctor.collect.loop import events
from mlflow_doctor.collect.loop.call_summaries import summarise
from mlflow_doctor.collect.loop.observer import listen
from mlflow_doctor.collect.torch.batch_data import ELEMENTS, readable_fields
from mlflow_doctor.collect.torch.loaders import LoaderPass
from mlflow_doctor.collect.torch.loop import TorchObserver
from mlflow_doctor.collect.torch.tensors import sample
from mlflow_doctor.core.evidence.questions import BATCH_FORM, BATCH_LENGTHS, WORKERS, Match

_VARIED = 16
"""A field with fewer distinct values, such as a mask, may be the same in two batches by chance."""


class BatchForm(TorchObserver):
    measures = (BATCH_FORM, BATCH_LENGTHS, WORKERS)
    _earlier: tuple[LoaderPass | None, int, dict[str, int]] = None, 0, {}

    @listen(events.BatchFetched)
    def examine(self, event: events.BatchFetched) -> None:
        loaders, source = self.loop.loaders, self.loop.loaders.fetching
        if source is None or source.latest is None or (checksums := source.latest.checksums) is None:
            return
        earlier, self._earlier = self._earlier, (source, source.taken, checksums)
        if loaders.feeding is None or loaders.is_held_out(source):
            return
        fields = readable_fields(source.latest)
        # Workers take turns, so with a shared seed each one's first batch is the same as the one before it.
        is_next_worker = (
            source.workers > 1 and (source.taken - 1) % source.workers and earlier[:2] == (source, source.taken - 1)
        )
        for path, tensor in fields.items():
            self.count(BATCH_FORM, summarise(tensor).form, path)
            if is_next_worker and len(np.unique(sample([tensor], ELEMENTS))) > _VARIED:
                self.count(WORKERS, Match.of(earlier[2].get(path), checksums.get(path)), path)
        if len(lengths := [len(each) for each in fields.values() if each.dim()]) > 1:
            self.count(BATCH_LENGTHS, "equal" if len(set(lengths)) == 1 else "different", lengths=lengths)
