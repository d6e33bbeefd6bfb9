"""Observes optimizer steps: a sign of each, and on sampled ones what happened to every parameter."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from mlflow_doctor.collect.probe.facts import FactBook, spread, user_line
from mlflow_doctor.collect.probe.modules.cast import Cast
from mlflow_doctor.collect.probe.modules.models import Model, Parameter
from mlflow_doctor.collect.probe.modules.modes import ModeWatch
from mlflow_doctor.collect.probe.updates.gradients import GradientWatch
from mlflow_doctor.collect.probe.updates.groups import note_parameters, note_structure
from mlflow_doctor.collect.probe.updates.ledger import Ledger, Reading
from mlflow_doctor.collect.probe.updates.optimizers import STRAY_CALLS, Optimizer

_STRUCTURE_SAMPLES = 3


@dataclass
class Step:
    """A call of `optimizer.step` that has not returned yet."""

    optimizer: Optimizer
    leads: bool
    has_closure: bool
    """Then backward runs inside the step, as under Lightning and with LBFGS."""
    is_void: bool = False
    """A GradScaler has told the optimizer to change nothing."""
    depth: int = 1
    readings: list[Reading] = field(default_factory=list)
    """Empty unless it is sampled."""


class StepWatch:
    def __init__(self, book: FactBook, cast: Cast) -> None:
        self.ledger, self.modes, self.gradients = Ledger(book), ModeWatch(book), GradientWatch()
        self.scale = 1.0
        """What the gradients were still multiplied by when they were clipped."""
        self._book, self._cast = book, cast
        self._measured: Optimizer | None = None

    def records(self, optimizer: Optimizer) -> list[Parameter]:
        return [record for tensor in optimizer.tensors() if (record := self._cast.find(tensor)) is not None]

    def enrol(self, optimizer: Optimizer) -> list[Parameter | None]:
        """Meet the optimizer's parameters, some of which may be new. Returns the record of each."""
        tensors, find = optimizer.tensors(), self._cast.find
        found = list(map(find, tensors))
        if not all(found) or not self._cast.has_scanned:
            self._cast.meet(tensors, at_step=True)
            found = list(map(find, tensors))
        for record in filter(None, found):
            record.optimizer = optimizer
        trainable = [each for each, tensor in zip(found, tensors, strict=True) if each and tensor.requires_grad]
        optimizer.witnesses = spread(trainable, 6)
        optimizer.location = optimizer.location or user_line()
        return found

    def begin(self, step: Step, zeroed: bool) -> None:
        optimizer = step.optimizer
        records = iter(self.enrol(optimizer))
        step.readings = [
            Reading(record, rate, tensor.requires_grad)
            for group, rate in zip(optimizer.groups(), optimizer.read_rates(), strict=True)
            for tensor in group["params"]
            if (record := next(records)) is not None
        ]
        self.ledger.read_weights(step.readings)
        if not step.has_closure:
            self.ledger.read_gradients(step.readings, zeroed)
            self._measure(step, getattr(optimizer.reference(), "grad_scale", None))

    def end(self, step: Step, zeroed: bool, stepping: set[Optimizer]) -> None:
        """`stepping` are the optimizers that have ever stepped."""
        optimizer, records = step.optimizer, [reading.record for reading in step.readings]
        if step.has_closure:
            self.ledger.read_gradients(step.readings, zeroed)
            self._measure(step, None)
        self.ledger.note_carrying(records, optimizer.subject, optimizer.location)
        trained: dict[Model, list[Parameter]] = {}
        for reading in step.readings:
            if reading.norm is not None and reading.record.model is not None:
                trained.setdefault(reading.record.model, []).append(reading.record)
        for model, members in trained.items():
            model.is_trained = True
            self.modes.at_step(model, members, optimizer.location)
        self.ledger.settle(step.readings)
        if step.leads:
            outsiders = [
                each for each in self._cast.parameters() if each.optimizer not in stepping and each.tensor() is not None
            ]
            self.ledger.settle_outsiders(outsiders)
            records += outsiders
        settled = set(records)
        is_full_rate = not optimizer.rate_rising and optimizer.rate >= optimizer.peak_rate / 2
        for model in self._cast.living():
            note_parameters(self._book, model, settled, is_full_rate)
            if model in trained and optimizer.steps < _STRUCTURE_SAMPLES:
                note_structure(self._book, model)

    def note_stray_scheduler(self, idle: Optimizer, name: str) -> None:
        """A scheduler has stepped for an optimizer that does not. Another may have been made in its place."""
        idle.stray_calls += 1
        for record in self.records(idle)[:1]:
            trainer = record.optimizer
            if trainer is None or not trainer.steps or trainer.schedulers:
                continue
            if idle.steps and (idle.stray_calls < STRAY_CALLS or idle.name != trainer.name):
                continue  # a change of method, as to LBFGS, leaves the schedule behind on purpose
            if not any(group is idle.groups()[0] for group in trainer.groups()):  # as SAM shares them with its base
                idle.stands_in_for = trainer.subject
                value = "replaced" if idle.name == trainer.name else "idle"
                self._book.note("scheduler_target", value, trainer.subject, location=user_line(), detail=name)

    def _measure(self, step: Step, fused_scale: Any) -> None:
        """A fused optimizer is handed gradients that are still scaled, along with the scale."""
        optimizer = step.optimizer
        if not step.leads:
            return
        if self._measured is not optimizer:  # the curves of two optimizers do not join up
            self._measured = optimizer
            self.gradients.norm.points, self.gradients.rate.points = [], []
        if optimizer.has_rate():
            self.gradients.rate.add(self._book.step, optimizer.rate)
        scale = 1.0 if fused_scale is None else float(fused_scale)
        measured = []
        unread = [each for each in step.readings if each.before is None and not each.is_trusted]
        if any(each.norm is not None for each in unread) and not self._cast.is_sharded:
            return  # some tensors cannot be read, and a sum of the others would mislead
        for reading in step.readings:
            if reading.norm is not None and not reading.erased:
                unclipped = reading.record.norm_before_clipping
                measured.append((reading.record, reading.norm / scale if unclipped is None else unclipped / self.scale))
        if measured and scale > 0 and self.scale > 0:
            is_whole = not any(_is_shard(record) for record, _ in measured)
            self.gradients.observe(self._book.step, measured, is_whole)


def _is_shard(record: Parameter) -> bool:
    return bool(record.model and record.model.is_sharded) or hasattr(record.tensor(), "_local_tensor")
