"""Notices that the model which is evaluated after training is a copy of it from before training."""

from __future__ import annotations

import time
from collections.abc import Iterator

from torch import Tensor, nn

from mlflow_doctor import events
from mlflow_doctor.core.evidence.measurement import Measurement
from mlflow_doctor.core.evidence.state import UntrainedCopy
from mlflow_doctor.observing import (
    LoopObserver,
    checksum,
    descendants,
    listen,
    own_parameters,
    readable,
    sample,
)

_Fingerprint = tuple[tuple[int, ...], int]
"""A matrix's shape, and a checksum of a few of its elements."""

_MOST_TRACES = 32
_MOST_MATRICES = 2048
_SPARE = ".original_module."
"""PEFT keeps a frozen copy of each head that it trains. A base model that is loaded again may draw that one anew."""


class ClosingModel(LoopObserver):
    """Compares a new model that runs without gradients with the weights that training began from."""

    measures = (UntrainedCopy,)

    def __init__(self) -> None:
        self._found: UntrainedCopy | None = None
        self._frozen: set[_Fingerprint] = set()
        self._trained: set[_Fingerprint] = set()
        """The matrices as they were before the first step."""
        self._spares: set[_Fingerprint] = set()
        self._stranger_came_after: int | None = None
        """The backward passes that there had been when `eval` was last called on a model that is new to the loop."""
        self._traces = 0

    @listen(events.StepStarted)
    def remember_first_weights(self, event: events.StepStarted) -> None:
        if event.leads and not self.loop.optimizer(event.optimizer).steps:
            tensors = [parameter.tensor() for parameter in self.loop.parameters()]
            matrices: list[Tensor] = list(filter(_is_matrix, tensors))
            self._frozen = set(_fingerprints([matrix for matrix in matrices if not matrix.requires_grad]))
            self._trained = set(_fingerprints([matrix for matrix in matrices if matrix.requires_grad]))
            spares = (parameter.tensor() for parameter in self.loop.parameters() if _SPARE in parameter.name)
            self._spares = set(_fingerprints(list(filter(_is_matrix, spares))))

    @listen(events.EvalModeSet)
    def note_eval_call(self, event: events.EvalModeSet) -> None:
        if self._is_trained(event.module):
            self._found = None
        elif self._trained:
            self._stranger_came_after = self.loop.backwards
            self._trace()

    @listen(events.EvaluationStarted)
    def note_evaluation(self, event: events.EvaluationStarted) -> None:
        source = self.loop.fetching
        is_later_batch = event.held_out and source is not None and source.taken > 1
        if self._stranger_came_after == self.loop.backwards and not is_later_batch:
            self._trace()

    @listen(events.ModuleCalled)
    def examine(self, event: events.ModuleCalled) -> None:
        if event.depth or event.for_training or self._stranger_came_after != self.loop.backwards:
            return
        matrices = list(filter(_is_matrix, _parameters(event.module)))
        if not matrices:  # This may be a loss or a metric.
            return
        if self._is_trained(event.module) or not self._is_untrained_copy(matrices):
            self._found = None
            self._stranger_came_after = None
        elif self._found is None or self._found.backwards != self.loop.backwards:
            name = type(event.module).__name__
            self._found = UntrainedCopy(name, self.loop.backwards, time.time(), self.loop.user_line())

    def measurements(self) -> Iterator[Measurement]:
        if self._found is not None and self._found.backwards == self.loop.backwards:
            yield self._found

    def _trace(self) -> None:
        if self._traces < _MOST_TRACES:
            self._traces += 1
            self.loop.trace_forward()
        else:  # What runs next will not be seen, and may be the trained model.
            self._found = None
            self._stranger_came_after = None

    def _is_trained(self, module: nn.Module) -> bool:
        records = map(self.loop.parameter, _parameters(module))
        return any(record is not None and record.is_stepped() and record.is_trainable() for record in records)

    def _is_untrained_copy(self, matrices: list[Tensor]) -> bool:
        """Return whether these are the first weights, or the frozen ones among those with a new adapter."""
        if any(map(self.loop.parameter, matrices)):  # This is a frozen part of the trained model.
            return False
        found = _fingerprints(matrices[:_MOST_MATRICES])
        new = sum(fingerprint not in self._frozen and fingerprint not in self._trained for fingerprint in found)
        # A new adapter has random weights of its own, but one of each pair begins at 0, as the trained one's did.
        at_start = sum(fingerprint in self._trained for fingerprint in found)
        if self._frozen:
            drawn_anew = self._spares - set(found)
            return self._frozen - drawn_anew <= set(found) and new <= at_start + len(drawn_anew)
        return self._trained <= set(found)


def _parameters(module: nn.Module) -> Iterator[Tensor]:
    for _, part in descendants(module):
        for _, tensor in own_parameters(part):
            yield tensor


def _is_matrix(tensor: Tensor) -> bool:
    """Return whether it is a readable weight. Biases and norms begin alike in all models, and so tell nothing."""
    return readable(tensor) is tensor and tensor is not None and tensor.dim() > 1


def _fingerprints(matrices: list[Tensor]) -> list[_Fingerprint]:
    return [(tuple(matrix.shape), checksum(row)) for matrix, row in zip(matrices, sample(matrices), strict=True)]
