"""Observes whether optimizers step when they have gradients, and whether they have gradients when they step."""

from __future__ import annotations

import time
from collections.abc import Iterable
from dataclasses import dataclass

from mlflow_doctor.collect.loop import events
from mlflow_doctor.collect.loop.facts import MOST_NAMES
from mlflow_doctor.collect.loop.observer import listen
from mlflow_doctor.collect.loop.values import rounded, spread
from mlflow_doctor.collect.torch.loop import TorchObserver
from mlflow_doctor.collect.torch.models import Parameter, weights_checksum
from mlflow_doctor.collect.torch.optimizers import OptimizerRecord
from mlflow_doctor.core.evidence.measurement import Measurement
from mlflow_doctor.core.evidence.questions import EMPTY_STEP, OPTIMIZER_HOLDS
from mlflow_doctor.core.evidence.updates import OptimizerSteps, PendingGradients

_FOLLOWED = 16
_MANY_SKIPS = 16


@dataclass
class _Wait:
    """From the second backward after a step, for as long as the next step does not come."""

    found: PendingGradients
    records: list[Parameter]
    weights: int
    backwards_then: int
    discarded_then: int
    epochs_then: int


class OptimizerCalls(TorchObserver):
    measures = (OptimizerSteps, PendingGradients, EMPTY_STEP, OPTIMIZER_HOLDS)

    def __init__(self) -> None:
        super().__init__()
        self._waits: dict[OptimizerRecord, _Wait] = {}
        self._weights: dict[OptimizerRecord, int] = {}

    @listen(events.GraphWalked)
    def note_pending(self, event: events.GraphWalked) -> None:
        loop = self.loop
        self._waits = {
            known: wait for known, wait in self._waits.items() if wait.backwards_then == known.backwards_then
        }
        for known in (each for each in loop.optimizers if loop.backwards - each.backwards_then > 1):
            reached = (loop.registry.find(tensor) for tensor, _ in event.graph.parameters())
            if fed := [each for each in reached if each and each.optimizer is known]:
                self._note_wait(known, fed)

    def _note_wait(self, known: OptimizerRecord, fed: list[Parameter]) -> None:
        loop, epochs = self.loop, self.loop.epochs or 0
        if (wait := self._waits.get(known)) is None:
            names, records = [each.name for each in fed[:MOST_NAMES]], spread(fed, _FOLLOWED)
            found = PendingGradients(known.number, 0, 0, 0, time.time(), False, False, names, loop.user_line())
            weights = weights_checksum(records)
            self._waits[known] = _Wait(found, records, weights, known.backwards_then, loop.discarded, epochs)
            return
        found = wait.found
        found.weights_moved |= weights_checksum(wait.records) != wait.weights
        found.training, found.backwards = any(each.is_training() for each in fed), loop.backwards - wait.backwards_then
        found.discarded, found.epochs = loop.discarded - wait.discarded_then, epochs - wait.epochs_then

    @listen(events.StepFinished)
    def note_empty_step(self, event: events.StepFinished) -> None:
        """A loop that only winds a schedule forward has no `zero_grad`, and MeZO moves the weights by hand."""
        loop, known = self.loop, self.loop.known(event.optimizer)
        if not loop.backwards and known.is_standard and all(each.gradient() is None for each in known.records()):
            was_zeroed, loop.was_zeroed = loop.was_zeroed, False
            earlier, self._weights[known] = self._weights.get(known), weights_checksum(known.few_parameters)
            if was_zeroed and earlier in (None, self._weights[known]):
                loop.has_training = True
                self.count(EMPTY_STEP, "never called", known.subject, location=known.location)

    @listen(events.StepFinished)
    def note_what_it_holds(self, event: events.StepFinished) -> None:
        known = self.loop.known(event.optimizer)
        # Master weights are given their gradients by hand, and need not require them.
        if any(each.is_trainable() or each.gradient() is not None for each in known.records()):
            self.count(OPTIMIZER_HOLDS, "trainable", known.subject)
        else:
            tensors = sum(len(group["params"]) for group in known.groups())
            self.count(OPTIMIZER_HOLDS, "nothing trainable", known.subject, location=known.location, tensors=tensors)

    @listen(events.StepSkipped)
    def note_skip(self, event: events.StepSkipped) -> None:
        skipped = self.loop.known(event.optimizer).skipped
        if skipped >= _MANY_SKIPS and skipped.bit_count() <= 2:
            self.loop.request_check()

    def measurements(self) -> Iterable[Measurement]:
        yield from super().measurements()
        for known in self.loop.optimizers:
            wait = self._waits.get(known)
            wait = wait if wait and wait.backwards_then == known.backwards_then else None
            if known.steps or known.skipped or wait:
                yield OptimizerSteps(
                    known.number, known.name, known.is_standard, known.steps, known.last_step, known.skipped,
                    known.location, rounded(known.rate), rounded(known.base_rate), rounded(known.peak_rate),
                    known.rate_changed, known.rate_rising, known.schedulers.export(), known.subject,
                    known.epochs_before, known.final_rate and rounded(known.final_rate),
                )  # fmt: skip
            # Another optimizer may since have stepped the same parameters.
            if wait and wait.found.backwards and all(each.optimizer is known for each in wait.records):
                yield wait.found
