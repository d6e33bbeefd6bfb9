"""Observes whether optimizers step when they have gradients, and whether they have gradients when they step."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor import events
from mlflow_doctor.core.evidence.measurement import Measurement
from mlflow_doctor.core.evidence.questions import EMPTY_STEP, OPTIMIZER_HOLDS
from mlflow_doctor.core.evidence.updates import OptimizerSteps, PendingGradients, SchedulerSteps
from mlflow_doctor.observing import (
    MOST_NAMES,
    LoopObserver,
    OptimizerRecord,
    ParameterRecord,
    listen,
    rounded,
    spread,
    weights_checksum,
)

_MOST_FOLLOWED = 16
_MANY_SKIPS = 16


@dataclass
class _Wait:
    """It lasts from the second backward after a step, for as long as the next step does not come."""

    found: PendingGradients
    parameters: list[ParameterRecord]
    weights: int
    backwards_then: int
    discarded_then: int
    epochs_then: int


class OptimizerCalls(LoopObserver):
    """Records each optimizer's steps, and the gradients that wait for one."""

    measures = (OptimizerSteps, PendingGradients, EMPTY_STEP, OPTIMIZER_HOLDS)

    def __init__(self) -> None:
        self._waits: dict[OptimizerRecord, _Wait] = {}
        self._weights: dict[OptimizerRecord, int] = {}
        """A checksum of each optimizer's weights at its latest step with no gradient."""
        self._was_zeroed = False
        """Whether `zero_grad` has been called since the latest such step."""
        self._backward_line = ""
        self._stepped_after: dict[OptimizerRecord, set[str]] = {}
        """The lines of the backward passes that each optimizer's steps have followed."""

    @listen(events.GraphWalked)
    def note_pending(self, event: events.GraphWalked) -> None:
        loop = self.loop
        self._backward_line = loop.user_line()
        self._waits = {optimizer: wait for optimizer, wait in self._waits.items() if self._wait_of(optimizer)}
        for optimizer in loop.optimizers():
            if loop.backwards - optimizer.backwards_then <= 1:
                continue
            reached = [loop.parameter(tensor) for tensor, _ in event.graph.parameters()]
            fed = [parameter for parameter in reached if parameter is not None and parameter.optimizer is optimizer]
            if fed and optimizer in self._waits:
                self._go_on_waiting(self._waits[optimizer], fed)
            elif fed:
                self._waits[optimizer] = self._new_wait(optimizer, fed)

    @listen(events.GradientsZeroed)
    def note_zeroing(self, event: events.GradientsZeroed) -> None:
        self._was_zeroed = True
        for wait in self._waits.values():
            wait.found.optimizer_zeroes |= event.on_optimizer

    @listen(events.StepFinished)
    def note_line(self, event: events.StepFinished) -> None:
        self._stepped_after.setdefault(self.loop.optimizer(event.optimizer), set()).add(self._backward_line)

    @listen(events.StepFinished)
    def note_empty_step(self, event: events.StepFinished) -> None:
        optimizer = self.loop.optimizer(event.optimizer)
        if self.loop.backwards or not optimizer.is_standard:
            return
        if any(parameter.gradient() is not None for parameter in optimizer.parameters):
            return
        weights = weights_checksum(optimizer.few_parameters)
        # A loop that only winds a schedule forward has no `zero_grad`, and MeZO moves the weights by hand.
        if self._was_zeroed and self._weights.get(optimizer, weights) == weights:
            self.loop.count_as_training()
            self.count(EMPTY_STEP, "never called", optimizer.subject, location=optimizer.location)
        self._weights[optimizer] = weights
        self._was_zeroed = False

    @listen(events.StepFinished)
    def note_what_it_holds(self, event: events.StepFinished) -> None:
        optimizer = self.loop.optimizer(event.optimizer)
        # Master weights are given their gradients by hand, and need not require them.
        if any(parameter.is_trainable() or parameter.gradient() is not None for parameter in optimizer.parameters):
            self.count(OPTIMIZER_HOLDS, "trainable", optimizer.subject)
            return
        tensors = sum(len(group["params"]) for group in optimizer.groups())
        self.count(
            OPTIMIZER_HOLDS, "nothing trainable", optimizer.subject, location=optimizer.location, tensors=tensors
        )

    @listen(events.StepSkipped)
    def note_skip(self, event: events.StepSkipped) -> None:
        skipped = self.loop.optimizer(event.optimizer).skipped
        if skipped >= _MANY_SKIPS and skipped.bit_count() <= 2:  # That is ever more rarely.
            self.loop.request_check()

    def measurements(self) -> Iterator[Measurement]:
        for optimizer in self.loop.optimizers():
            wait = self._wait_of(optimizer)
            if optimizer.steps or optimizer.skipped or wait:
                yield _steps_of(optimizer)
            if wait is None or not wait.found.backwards:
                continue
            # Another optimizer may since have stepped the same parameters.
            if all(parameter.optimizer is optimizer for parameter in wait.parameters):
                yield wait.found

    def _wait_of(self, optimizer: OptimizerRecord) -> _Wait | None:
        """Return the optimizer's wait, unless it has stepped since that began."""
        wait = self._waits.get(optimizer)
        if wait is None or wait.backwards_then != optimizer.backwards_then:
            return None
        return wait

    def _new_wait(self, optimizer: OptimizerRecord, fed: list[ParameterRecord]) -> _Wait:
        usual_lines = self._stepped_after.get(optimizer, set())
        found = PendingGradients(
            optimizer=optimizer.number,
            backwards=0,
            discarded=0,
            epochs=0,
            since=time.time(),
            weights_moved=False,
            training=False,
            names=[parameter.name for parameter in fed[:MOST_NAMES]],
            location=self._backward_line,
            is_another_loop=bool(usual_lines) and self._backward_line not in usual_lines,
        )
        followed = spread(fed, _MOST_FOLLOWED)
        return _Wait(
            found,
            followed,
            weights=weights_checksum(followed),
            backwards_then=optimizer.backwards_then,
            discarded_then=self.loop.discarded,
            epochs_then=self.loop.epochs or 0,
        )

    def _go_on_waiting(self, wait: _Wait, fed: list[ParameterRecord]) -> None:
        found = wait.found
        if weights_checksum(wait.parameters) != wait.weights:
            found.weights_moved = True
        found.training = any(parameter.is_training() for parameter in fed)
        found.backwards = self.loop.backwards - wait.backwards_then
        found.discarded = self.loop.discarded - wait.discarded_then
        found.epochs = (self.loop.epochs or 0) - wait.epochs_then
        source = self.loop.feeding
        is_inside_an_epoch = source is not None and not source.is_counted
        if found.epochs > 1 or (found.epochs and is_inside_an_epoch):
            found.began_another_epoch = True


def _steps_of(optimizer: OptimizerRecord) -> OptimizerSteps:
    rates = optimizer.rates
    schedulers = [
        SchedulerSteps(
            name=scheduler.name,
            steps=scheduler.steps,
            horizon=scheduler.horizon,
            first_after=scheduler.first_after,
            pace=scheduler.pace,
            warm_up=scheduler.warm_up,
            first_change=scheduler.first_change,
            location=scheduler.location,
        )
        for scheduler in optimizer.schedulers
    ]
    return OptimizerSteps(
        number=optimizer.number,
        name=optimizer.name,
        standard=optimizer.is_standard,
        steps=optimizer.steps,
        last_step=optimizer.last_step,
        skipped=optimizer.skipped,
        location=optimizer.location,
        rate=rounded(rates.latest),
        base_rate=rounded(rates.base),
        peak_rate=rounded(rates.peak),
        rate_changed=rates.has_changed,
        rate_rising=rates.is_rising,
        schedulers=schedulers,
        subject=optimizer.subject,
        epochs_before=optimizer.epochs_before,
        final_rate=rates.final and rounded(rates.final),
        creation_line=optimizer.creation_line,
    )
