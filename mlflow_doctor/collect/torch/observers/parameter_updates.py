"""Observes what each sampled step does to each parameter."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from mlflow_doctor.collect.loop import events
from mlflow_doctor.collect.loop.observer import listen
from mlflow_doctor.collect.torch.loop import TorchObserver
from mlflow_doctor.collect.torch.models import Model, Parameter, by_pattern
from mlflow_doctor.collect.torch.observers.parameter_groups import NOT_REACHED, History, grouped
from mlflow_doctor.collect.torch.optimizers import OptimizerRecord
from mlflow_doctor.collect.torch.tensors import bits, checksum, readable, sample
from mlflow_doctor.core.evidence.measurement import Measurement
from mlflow_doctor.core.evidence.questions import FROZEN_COUNT, TRAINABLE, UPDATES
from mlflow_doctor.core.evidence.updates import ParameterGroup, Update
from mlflow_doctor.core.series import Floats

_STEPS_BEFORE_TRACING, _MOST_TRACES = 3, 8
"""After that many sampled steps with no gradient, a forward pass is traced to see whether the module runs."""


@dataclass(slots=True)
class _Reading:
    """One trainable parameter during one step."""

    rate: float
    before: Floats
    norm: float | None = None
    """None without a gradient."""
    pushed: int = 0
    """A bit for each sampled element that has a gradient."""
    is_erased: bool = False


class ParameterUpdates(TorchObserver):
    measures = (ParameterGroup, UPDATES, TRAINABLE, FROZEN_COUNT)

    def __init__(self) -> None:
        super().__init__()
        self._histories: dict[Parameter, History] = {}
        self._readings: dict[OptimizerRecord, dict[Parameter, _Reading]] = {}
        self._ran: set[int] = set()
        """The ids of the modules that ran in training mode in the latest traced pass."""
        self._stepped_since_trace: set[OptimizerRecord] = set()
        self._traces = 0

    def _history(self, record: Parameter) -> History:
        return self._histories.get(record) or self._histories.setdefault(record, History())

    @listen(events.ModuleCalled)
    def note_module(self, event: events.ModuleCalled) -> None:
        if self._stepped_since_trace:
            self._ran, self._stepped_since_trace = set(), set()
        if event.module.training:
            self._ran.add(id(event.module))

    @listen(events.StepStarted)
    def read_weights(self, event: events.StepStarted) -> None:
        known = self.loop.known(event.optimizer)
        rates = {record: known.rates[group] for record, group in known.parameters if record.is_trainable()}
        self._readings[known] = {record: _Reading(rates[record], row) for record, row in _weights(rates).items()}

    @listen(events.GradientsReady)
    def read_gradients(self, event: events.GradientsReady) -> None:
        readings, tracker = self._readings.get(self.loop.known(event.optimizer), {}), self.loop.gradients
        doubtful = {}
        for record, norm in tracker.norms(list(readings)).items():
            reading, gradient, received = readings[record], record.gradient(), tracker.received.get(record)
            reading.norm = norm
            if received is not None and not norm:
                was_written = not received.is_untouched(gradient) and (self.loop.was_zeroed or not tracker.is_rescaled)
                reading.is_erased = gradient is None or was_written
            # Which elements have a gradient matters only while there is doubt that they move.
            is_moving = self._history(record).state is Update.UPDATED and _is_precise(record)
            if norm and not is_moving and (values := readable(gradient)) is not None:
                doubtful[record] = values
        for record, mask in zip(doubtful, bits(sample(list(doubtful.values())) != 0), strict=True):
            readings[record].pushed = mask

    @listen(events.StepFinished)
    def settle(self, event: events.StepFinished) -> None:
        loop, known = self.loop, self.loop.known(event.optimizer)
        readings, records = self._readings.pop(known, None), known.records()
        if readings is None or not loop.gradients.saw_backward:
            return
        self._compare(readings)
        for record in records:
            if record not in readings:
                self._enter(record, Update.UNKNOWN if record.is_trainable() else Update.FROZEN)
        self._note_modules_that_ran(known, records)
        if event.leads:
            everything = loop.registry.parameters()
            outsiders = [
                each
                for each in everything
                if not (each.optimizer and each.optimizer.steps) and each.tensor() is not None
            ]
            self._settle_outsiders(outsiders)
            self._histories = {each: self._histories[each] for each in everything if each in self._histories}
            records += outsiders
        loop.gradients.forget(records)
        is_full_rate = not known.rate_rising and known.rate >= known.peak_rate / 2
        for model in loop.registry.living():
            self._count_patterns(model, set(records), is_full_rate)

    @listen(events.SamplingInterrupted)
    def drop(self, event: events.SamplingInterrupted) -> None:
        self._readings, self._ran = {}, set()

    @listen(events.RunEnded)
    def check_again(self, event: events.RunEnded) -> None:
        """An optimizer that updates only now and then may have done so since the last sample."""
        stuck = [
            each for each, past in self._histories.items() if past.state is Update.UNMOVED and not past.ever_updated
        ]
        for record, row in _weights(stuck).items():
            self._histories[record].ever_updated = self._histories[record].checksum not in (None, checksum(row))

    def _compare(self, readings: dict[Parameter, _Reading]) -> None:
        rows = _weights(readings)
        if not rows:
            return
        before, after = np.array([readings[each].before for each in rows]), np.array(list(rows.values()))
        sizes = np.abs(after - before).sum(1) / (np.abs(before).sum(1) + np.abs(after).sum(1) + 1e-300) * 2
        for (record, row), changed, size in zip(rows.items(), bits(after != before), sizes.tolist(), strict=True):
            reading, past = readings[record], self._history(record)
            moved_between = past.checksum not in (None, checksum(reading.before))
            state = _outcome(reading, record in self.loop.gradients.received, bool(changed), moved_between)
            if state in (Update.UPDATED, Update.UNMOVED):
                past.pushed, past.moved = past.pushed | reading.pushed | changed, past.moved | changed
            past.checksum, past.update_size, past.gradient_norm = checksum(row), size, reading.norm or 0.0
            past.ever_updated |= state in (Update.UPDATED, Update.MOVED_ELSEWHERE)
            past.ever_updated |= moved_between and bool(reading.norm)
            self._enter(record, state)

    def _settle_outsiders(self, records: Sequence[Parameter]) -> None:
        """These are the parameters that no optimizer has stepped."""
        received = self.loop.gradients.received
        rows = _weights([each for each in records if each in received])
        for record in records:
            past = self._history(record)
            state = (
                Update.FROZEN if not record.is_trainable() else Update.UNKNOWN if record in received else Update.UNUSED
            )
            if record in rows:
                past.ever_updated |= past.checksum not in (None, checksum(rows[record]))
                past.checksum = checksum(rows[record])
                state = Update.NO_OPTIMIZER if record.optimizer is None else Update.NOT_STEPPED
                state = Update.MOVED_ELSEWHERE if past.ever_updated else state
            self._enter(record, state)

    def _enter(self, record: Parameter, state: Update) -> None:
        past = self._history(record)
        if state is not past.state:
            past.was_frozen |= past.state is Update.FROZEN
            past.state, past.streak, past.since, past.ran = state, 0, self.loop.step, False
        past.streak += 1
        past.training = record.is_training()

    def _note_modules_that_ran(self, known: OptimizerRecord, records: Sequence[Parameter]) -> None:
        idle = [each for each in records if each.owner and self._histories[each].state is Update.NO_GRADIENT]
        if idle and known not in self._stepped_since_trace:
            # A container runs for the sake of its other parts, so a spare token or scale on it proves nothing.
            learners = [each for each in records if self._histories[each].state is Update.UPDATED]
            busy = {
                (each.model, each.name[:at])
                for each in learners
                for at, letter in enumerate(f".{each.name}")
                if letter == "."
            }
            for each in idle:
                is_container = (each.model, each.name[: each.name.rfind(".") + 1]) in busy
                self._histories[each].ran |= id(each.owner and each.owner()) in self._ran and not is_container
        self._stepped_since_trace.add(known)
        if self._traces < _MOST_TRACES and any(self._histories[each].streak == _STEPS_BEFORE_TRACING for each in idle):
            self._traces += 1
            self.loop.trace_forward()

    def _count_patterns(self, model: Model, settled: set[Parameter], is_full_rate: bool) -> None:
        for pattern, records in by_pattern(model.parameters).items():
            if settled.isdisjoint(records):
                continue
            frozen = [each.name for each in records if self._history(each).state is Update.FROZEN]
            self.count(
                TRAINABLE, "none" if len(frozen) == len(records) else "some" if frozen else "all", pattern, names=frozen
            )
            if len(records) > 1:
                self.count(FROZEN_COUNT, str(len(frozen)), pattern, among=len(records), names=frozen)
            states = {self._history(each).state for each in records} - {Update.FROZEN}
            # Rounding depends on the rate and on the weights, which may differ from a reference's.
            is_stuck = states == {Update.UNMOVED} and is_full_rate and _is_precise(records[0])
            if not states.isdisjoint((Update.UPDATED, Update.MOVED_ELSEWHERE)):
                self.count(UPDATES, "updated", pattern)
            elif states and (is_stuck or states <= NOT_REACHED):
                self.count(UPDATES, "not updated", pattern, names=[each.name for each in records])

    def measurements(self) -> Iterable[Measurement]:
        seen = {
            each: past
            for each in self.loop.registry.parameters()
            if (past := self._histories.get(each)) and past.streak
        }
        return [*super().measurements(), *grouped(seen)]


def _is_precise(record: Parameter) -> bool:
    return record.dtype in ("float32", "float64")


def _weights(records: Iterable[Parameter]) -> dict[Parameter, Floats]:
    found = {each: values for each in records if (values := readable(each.tensor())) is not None}
    return dict(zip(found, sample(list(found.values())), strict=True))


def _outcome(reading: _Reading, was_reached: bool, changed: bool, moved_between: bool) -> Update:
    if reading.is_erased and not (changed and reading.norm is None):  # An optimizer may use its gradients up.
        return Update.ERASED
    if not reading.norm:
        # A gradient that `zero_grad` keeps as zeros outlives its parameter's place in the graph.
        is_absent = reading.norm is None or not was_reached
        if is_absent and (moved_between or (changed and reading.norm is None)):
            return Update.MOVED_ELSEWHERE
        return Update.NO_GRADIENT if is_absent else Update.ZERO_GRADIENT
    if changed:
        return Update.UPDATED
    if reading.rate == 0:
        return Update.ZERO_RATE
    return Update.UNMOVED if reading.pushed and math.isfinite(reading.norm) else Update.UNKNOWN
