"""Observes what each sampled step does to each parameter."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from mlflow_doctor import events
from mlflow_doctor.core.evidence.measurement import Measurement
from mlflow_doctor.core.evidence.questions import FROZEN_COUNT, TRAINABLE, UPDATES
from mlflow_doctor.core.evidence.updates import ParameterGroup, Update
from mlflow_doctor.core.series import Floats
from mlflow_doctor.observers.parameter_groups import NOT_REACHED, History, grouped
from mlflow_doctor.observing import (
    LoopObserver,
    OptimizerRecord,
    ParameterRecord,
    checksum,
    is_in_function_forward,
    is_in_training,
    listen,
    readable,
    sample,
)

_STEPS_BEFORE_TRACING = 3
"""After that many sampled steps with no gradient, a forward pass is traced to see whether the module runs."""
_MOST_TRACES = 8
_MOVED = (Update.UPDATED, Update.MOVED_ELSEWHERE)


@dataclass(slots=True)
class _Reading:
    """One trainable parameter during one step."""

    rate: float
    before: Floats
    norm: float | None = None
    """That of its gradient, or None without one."""
    pushed: int = 0
    """A bit for each sampled element that has a gradient."""
    is_erased: bool = False


@dataclass
class _Call:
    step: int
    is_under_no_grad: bool


class ParameterUpdates(LoopObserver):
    """Compares a few elements of each parameter before and after the step, and explains those that stayed."""

    measures = (ParameterGroup, UPDATES, TRAINABLE, FROZEN_COUNT)

    def __init__(self) -> None:
        self._histories: defaultdict[ParameterRecord, History] = defaultdict(History)
        self._readings: dict[OptimizerRecord, dict[ParameterRecord, _Reading]] = {}
        self._calls: dict[int, _Call] = {}
        """The latest traced call in training mode, by the id of each module."""
        self._traces = 0

    @listen(events.ModuleCalled)
    def note_module(self, event: events.ModuleCalled) -> None:
        if is_in_training(event.module):
            is_under_no_grad = not event.for_training and not is_in_function_forward()
            self._calls[id(event.module)] = _Call(self.loop.step, is_under_no_grad)

    @listen(events.StepStarted)
    def read_weights(self, event: events.StepStarted) -> None:
        optimizer = self.loop.optimizer(event.optimizer)
        groups = dict(zip(optimizer.parameters, optimizer.group_positions, strict=True))
        rows = _weights(parameter for parameter in optimizer.parameters if parameter.is_trainable())
        self._readings[optimizer] = {
            parameter: _Reading(optimizer.rates.by_group[groups[parameter]], row) for parameter, row in rows.items()
        }

    @listen(events.GradientsReady)
    def read_gradients(self, event: events.GradientsReady) -> None:
        readings = self._readings.get(self.loop.optimizer(event.optimizer), {})
        doubtful = {}
        for parameter, norm in self.loop.gradients.norms(list(readings)).items():
            readings[parameter].norm = norm
            # Which elements have a gradient matters only while there is doubt that they move.
            is_moving = self._histories[parameter].state is Update.UPDATED and _is_precise(parameter)
            if not norm:
                readings[parameter].is_erased = self._is_erased(parameter)
            elif not is_moving:
                doubtful[parameter] = parameter.gradient()
        rows = _samples(doubtful)
        for parameter, mask in zip(rows, _bits([row != 0 for row in rows.values()]), strict=True):
            readings[parameter].pushed = mask

    @listen(events.StepFinished)
    def settle(self, event: events.StepFinished) -> None:
        loop = self.loop
        optimizer = loop.optimizer(event.optimizer)
        readings = self._readings.pop(optimizer, None)
        if readings is None or not loop.gradients.saw_backward:
            return
        self._compare(readings)
        for parameter in optimizer.parameters:
            if not parameter.is_trainable():
                self._enter(parameter, Update.FROZEN)
            elif parameter not in readings:
                self._enter(parameter, Update.UNKNOWN)
        self._note_modules_that_ran(optimizer)
        settled = set(optimizer.parameters)
        if event.leads:
            settled.update(self._settle_outsiders())
            for forgotten in self._histories.keys() - set(loop.parameters()):
                del self._histories[forgotten]

        rates = optimizer.rates
        is_full_rate = not rates.is_rising and rates.latest >= rates.peak / 2
        for model in loop.models():
            for pattern, parameters in model.by_pattern().items():
                if not settled.isdisjoint(parameters):
                    self._count_frozen(pattern, parameters)
                    self._count_updates(pattern, parameters, is_full_rate)

    @listen(events.SamplingInterrupted)
    def drop(self, event: events.SamplingInterrupted) -> None:
        self._readings.clear()

    @listen(events.RunEnded)
    def check_again(self, event: events.RunEnded) -> None:
        """Read the weights that seemed stuck. An optimizer that updates only now and then may have done so since."""
        stuck = [
            parameter
            for parameter, history in self._histories.items()
            if history.state is Update.UNMOVED and not history.ever_updated
        ]
        for parameter, row in _weights(stuck).items():
            history = self._histories[parameter]
            history.ever_updated = history.differs_from(row)
            history.was_read_at_end = True

    def measurements(self) -> Iterable[Measurement]:
        known = [parameter for parameter in self.loop.parameters() if parameter in self._histories]
        return grouped(
            {parameter: self._histories[parameter] for parameter in known if self._histories[parameter].streak}
        )

    def _is_erased(self, parameter: ParameterRecord) -> bool:
        """Return whether a gradient that is now missing or 0 was otherwise when backward left it."""
        received = self.loop.gradients.received.get(parameter)
        if received is None:
            return False
        gradient = parameter.gradient()
        was_only_rescaled = self.loop.gradients.is_rescaled and not self.loop.was_zeroed
        return gradient is None or not (received.is_untouched(gradient) or was_only_rescaled)

    def _compare(self, readings: dict[ParameterRecord, _Reading]) -> None:
        rows = _weights(readings)
        if not rows:
            return
        before = np.array([readings[parameter].before for parameter in rows])
        after = np.array(list(rows.values()))
        mean_sizes = (np.abs(before).sum(1) + np.abs(after).sum(1) + 1e-300) / 2
        update_sizes = np.abs(after - before).sum(1) / mean_sizes
        for parameter, changed, size in zip(rows, _bits(after != before), update_sizes.tolist(), strict=True):
            self._note_outcome(parameter, readings[parameter], changed)
            self._histories[parameter].update_size = size
            self._histories[parameter].checksum = checksum(rows[parameter])

    def _note_outcome(self, parameter: ParameterRecord, reading: _Reading, changed: int) -> None:
        history = self._histories[parameter]
        has_moved_between = history.differs_from(reading.before)
        state = _outcome(
            reading,
            was_reached=parameter in self.loop.gradients.received,
            has_changed=bool(changed),
            has_moved_between=has_moved_between,
        )
        if state in (Update.UPDATED, Update.UNMOVED):
            history.pushed |= reading.pushed | changed
            history.moved |= changed
        if state in _MOVED or (has_moved_between and reading.norm):
            history.ever_updated = True
        history.gradient_norm = reading.norm or 0.0
        self._enter(parameter, state)

    def _settle_outsiders(self) -> list[ParameterRecord]:
        """Enter the states of the parameters that no optimizer has stepped, and return them."""
        received = self.loop.gradients.received
        unstepped = [parameter for parameter in self.loop.parameters() if not parameter.is_stepped()]
        outsiders = [parameter for parameter in unstepped if parameter.tensor() is not None]
        rows = _weights(parameter for parameter in outsiders if parameter in received)
        for parameter in outsiders:
            if parameter in rows:
                self._enter(parameter, self._follow_outsider(parameter, rows[parameter]))
            elif not parameter.is_trainable():
                self._enter(parameter, Update.FROZEN)
            elif parameter in received:
                self._enter(parameter, Update.UNKNOWN)
            else:
                self._enter(parameter, Update.UNUSED)
        return outsiders

    def _follow_outsider(self, parameter: ParameterRecord, row: Floats) -> Update:
        """Return the state of one that has a gradient."""
        history = self._histories[parameter]
        if history.differs_from(row):
            history.ever_updated = True
        history.checksum = checksum(row)
        if history.ever_updated:
            return Update.MOVED_ELSEWHERE
        if parameter.optimizer is None:
            return Update.NO_OPTIMIZER
        return Update.NOT_STEPPED

    def _enter(self, parameter: ParameterRecord, state: Update) -> None:
        history = self._histories[parameter]
        if state is not history.state:
            if history.state is Update.FROZEN:
                history.was_frozen = True
            history.state = state
            history.streak = 0
            history.since = self.loop.step
            history.ran = False
            history.ran_without_gradients = False
        history.streak += 1
        history.training = parameter.is_training()

    def _in_state(self, state: Update, parameters: Iterable[ParameterRecord]) -> list[ParameterRecord]:
        return [parameter for parameter in parameters if self._histories[parameter].state is state]

    def _note_modules_that_ran(self, optimizer: OptimizerRecord) -> None:
        idle = [parameter for parameter in self._in_state(Update.NO_GRADIENT, optimizer.parameters) if parameter.owner]
        if idle:
            # A container runs for the sake of its other parts, so a spare token or scale on it proves nothing.
            learners = self._in_state(Update.UPDATED, optimizer.parameters)
            busy = {container for learner in learners for container in _containers(learner)}
            for parameter in idle:
                history = self._histories[parameter]
                call = self._calls.get(id(parameter.module()))
                if call is not None and call.step >= history.since and _containers(parameter)[-1] not in busy:
                    history.ran = True
                    history.ran_without_gradients = call.is_under_no_grad
        is_trace_due = any(self._histories[parameter].streak == _STEPS_BEFORE_TRACING for parameter in idle)
        if is_trace_due and self._traces < _MOST_TRACES:
            self._traces += 1
            self.loop.trace_forward()

    def _count_frozen(self, pattern: str, parameters: list[ParameterRecord]) -> None:
        frozen = [parameter.name for parameter in self._in_state(Update.FROZEN, parameters)]
        if not frozen:
            self.count(TRAINABLE, "all", pattern)
        elif len(frozen) < len(parameters):
            self.count(TRAINABLE, "some", pattern, names=frozen)
        else:
            self.count(TRAINABLE, "none", pattern, names=frozen)
        if len(parameters) > 1:
            self.count(FROZEN_COUNT, str(len(frozen)), pattern, among=len(parameters), names=frozen)

    def _count_updates(self, pattern: str, parameters: list[ParameterRecord], is_full_rate: bool) -> None:
        states = {self._histories[parameter].state for parameter in parameters} - {Update.FROZEN}
        # Rounding depends on the rate and on the weights, which may differ from a reference's.
        is_stuck = states == {Update.UNMOVED} and is_full_rate and _is_precise(parameters[0])
        if not states.isdisjoint(_MOVED):
            self.count(UPDATES, "updated", pattern)
        elif states and (is_stuck or states <= NOT_REACHED):
            self.count(UPDATES, "not updated", pattern, names=[parameter.name for parameter in parameters])


def _is_precise(parameter: ParameterRecord) -> bool:
    return parameter.dtype in ("float32", "float64")


def _containers(parameter: ParameterRecord) -> list[Hashable]:
    """Return a key for each module that the parameter lies in, the innermost last."""
    words = parameter.name.split(".")
    return [(parameter.model, *words[:depth]) for depth in range(len(words))]


def _weights(parameters: Iterable[ParameterRecord]) -> dict[ParameterRecord, Floats]:
    return _samples({parameter: parameter.tensor() for parameter in parameters})


def _samples(tensors: dict[ParameterRecord, Tensor | None]) -> dict[ParameterRecord, Floats]:
    """Return the sampled elements of those that can be read."""
    values = {parameter: readable(tensor) for parameter, tensor in tensors.items()}
    values = {parameter: tensor for parameter, tensor in values.items() if tensor is not None}
    return dict(zip(values, sample(list(values.values())), strict=True))


def _bits(masks: ArrayLike) -> list[int]:
    """Return each row of 64 booleans as one integer."""
    return np.packbits(np.asarray(masks, bool)).view(np.uint64).tolist()


def _outcome(reading: _Reading, *, was_reached: bool, has_changed: bool, has_moved_between: bool) -> Update:
    has_changed_without_gradient = has_changed and reading.norm is None  # An optimizer may use its gradients up.
    if reading.is_erased and not has_changed_without_gradient:
        return Update.ERASED
    # A gradient that `zero_grad` keeps as zeros outlives its parameter's place in the graph.
    if reading.norm is None or (reading.norm == 0 and not was_reached):
        if has_moved_between or has_changed_without_gradient:
            return Update.MOVED_ELSEWHERE
        return Update.NO_GRADIENT
    if reading.norm == 0:
        return Update.ZERO_GRADIENT
    if has_changed:
        return Update.UPDATED
    if reading.rate == 0:
        return Update.ZERO_RATE
    if reading.pushed and math.isfinite(reading.norm):
        return Update.UNMOVED
    return Update.UNKNOWN
