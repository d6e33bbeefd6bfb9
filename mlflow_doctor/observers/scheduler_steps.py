"""Observes when each scheduler first steps, and whether its optimizer is the one that trains."""

from __future__ import annotations

from collections import Counter

from mlflow_doctor import events
from mlflow_doctor.core.evidence.questions import SCHEDULER_START, SCHEDULER_TARGET, SchedulerTarget
from mlflow_doctor.observing import LoopObserver, OptimizerRecord, listen

_RETIRED_AFTER = 8
"""An optimizer that has not stepped for this many of the loop's steps is idle."""


class SchedulerCalls(LoopObserver):
    """Counts schedulers that step too early, or for an optimizer that has been replaced."""

    measures = (SCHEDULER_START, SCHEDULER_TARGET)

    def __init__(self) -> None:
        self._idle_calls: Counter[OptimizerRecord] = Counter()
        self._replacements: dict[OptimizerRecord, str] = {}
        """For an idle optimizer whose scheduler steps, the subject of the one that trains its parameters."""

    @listen(events.LightCheck)
    def note_start(self, event: events.LightCheck) -> None:
        optimizer = self.loop.optimizer(event.optimizer)
        if optimizer.steps > 1 or not optimizer.schedulers:
            return
        if optimizer.schedulers.steps_before_first:
            self.count(SCHEDULER_START, "early", optimizer.subject)
        else:
            self.count(SCHEDULER_START, "after", optimizer.subject)

    @listen(events.SchedulerStepped, when=lambda self: len(self.loop.optimizers()) > 1)
    def note_target(self, event: events.SchedulerStepped) -> None:
        optimizer = self.loop.optimizer(event.optimizer)
        is_idle = not optimizer.subject or self.loop.step - optimizer.last_step >= _RETIRED_AFTER
        if is_idle:
            self._idle_calls[optimizer] += 1
            self._note_idle(optimizer, type(event.scheduler).__name__)
            return
        self._idle_calls.pop(optimizer, None)
        if optimizer in self._replacements:
            self.count(SCHEDULER_TARGET, SchedulerTarget.NEXT_STAGE, self._replacements.pop(optimizer))

    def _note_idle(self, idle: OptimizerRecord, scheduler_name: str) -> None:
        trainer = self._trainer_for(idle)
        if trainer is None or not trainer.steps or trainer.schedulers or idle in self._replacements:
            return
        # One call may only end its last epoch. A change of method, as to LBFGS, leaves the schedule behind on purpose.
        if idle.steps and (self._idle_calls[idle] < 2 or idle.name != trainer.name):
            return
        if any(group is idle.groups()[0] for group in trainer.groups()):  # SAM shares them with its base.
            return
        self._replacements[idle] = trainer.subject
        target = SchedulerTarget.IDLE
        if idle.name == trainer.name:
            target = SchedulerTarget.REPLACED
        self.count(SCHEDULER_TARGET, target, trainer.subject, location=self.loop.user_line(), scheduler=scheduler_name)
        self.loop.request_samples()  # A wrapper may copy the rate across, which samples will show.

    def _trainer_for(self, idle: OptimizerRecord) -> OptimizerRecord | None:
        """Return the optimizer that last held this one's first parameter."""
        first = next((tensor for group in idle.groups() for tensor in group["params"]), None)
        parameter = self.loop.parameter(first)
        if parameter is None:
            return None
        return parameter.optimizer
