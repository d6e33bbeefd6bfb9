"""Observes whether the trained weights hold NaN, whatever the logged metrics show."""

from __future__ import annotations

import math
from collections.abc import Iterator

from mlflow_doctor import events
from mlflow_doctor.core.evidence.measurement import Measurement
from mlflow_doctor.core.evidence.updates import NanWeights
from mlflow_doctor.observing import LoopObserver, ParameterRecord, listen, norms, readable


class BrokenWeights(LoopObserver):
    """Reads the weights after a sampled step whose gradients were not finite, and when the run ends."""

    measures = (NanWeights,)

    def __init__(self) -> None:
        self._found: NanWeights | None = None
        self._is_suspect = False

    @listen(events.GradientsReady)
    def check_gradients(self, event: events.GradientsReady) -> None:
        sizes = self.loop.gradients.norms(self.loop.optimizer(event.optimizer).parameters)
        self._is_suspect = not all(math.isfinite(norm or 0.0) for norm in sizes.values())

    @listen(events.StepFinished)
    def check_after_step(self, event: events.StepFinished) -> None:
        if self._is_suspect or self._found is not None:  # A loop may go back to a checkpoint.
            self._read()

    @listen(events.RunEnded)
    def check_at_end(self, event: events.RunEnded) -> None:
        self._read()

    def measurements(self) -> Iterator[Measurement]:
        if self._found is not None:
            yield self._found

    def _read(self) -> None:
        weights = [readable(parameter.tensor()) for parameter in self.loop.parameters() if _learns(parameter)]
        tensors = [tensor for tensor in weights if tensor is not None]
        if not tensors:  # The model is gone, so what was last seen of it stands.
            return
        sizes = norms(tensors)
        # An infinite weight may be meant, as for a transition that a CRF forbids.
        broken = sum(map(math.isnan, sizes))
        if not broken:
            self._found = None
            return
        if self._found is None:
            self._found = NanWeights(self.loop.step)
            self.loop.request_check()
        self._found.broken = broken
        self._found.tensors = len(sizes)


def _learns(parameter: ParameterRecord) -> bool:
    return parameter.is_stepped() and parameter.is_trainable()
