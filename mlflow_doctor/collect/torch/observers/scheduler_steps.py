"""Observes when each scheduler first steps, and whether its optimizer is the one that trains."""

from __future__ import annotations

from mlflow_doctor.collect.loop import events
from mlflow_doctor.collect.loop.observer import listen
from mlflow_doctor.collect.torch.compat import is_capturing
from mlflow_doctor.collect.torch.loop import LightCheck, TorchObserver
from mlflow_doctor.collect.torch.optimizers import OptimizerRecord
from mlflow_doctor.core.evidence.questions import SCHEDULER_START, SCHEDULER_TARGET, SchedulerTarget

_RETIRED_AFTER = 8
"""An optimizer that has not stepped for this many of the loop's steps is idle."""


class SchedulerCalls(TorchObserver):
    measures = (SCHEDULER_START, SCHEDULER_TARGET)

    def __init__(self) -> None:
        super().__init__()
        self._idle_calls: dict[OptimizerRecord, int] = {}
        self._replacements: dict[OptimizerRecord, str] = {}
        """For an idle optimizer whose scheduler steps, the subject of the one that trains its parameters."""

    @listen(LightCheck, every=1)
    def poll(self, event: LightCheck) -> None:
        known = self.loop.known(event.optimizer)
        known.schedulers.poll(known.steps)  # They may be gone by the end of the run.
        # The calls of a scheduler that keeps up with the only optimizer need not be heard, since polling counts them.
        is_routine = len(self.loop.optimizers.all) == 1 and 0 < known.steps <= 2 * known.schedulers.most_steps()
        self.loop.dispatcher.hear_every_step(self.note_idle_optimizer, not is_routine)
        if known.steps == 1 and known.schedulers:
            self.count(SCHEDULER_START, "early" if known.schedulers.steps_before_first else "after", known.subject)

    @listen(events.RunEnded)
    def poll_all(self, event: events.RunEnded) -> None:
        for known in self.loop.optimizers:
            known.schedulers.poll(known.steps)
            if known.steps and known.groups() and not is_capturing():
                known.read_final_rate()

    @listen(events.SchedulerStepped)
    def note_idle_optimizer(self, event: events.SchedulerStepped) -> None:
        loop, idle = self.loop, self.loop.known(event.optimizer)
        if idle.subject and loop.step - idle.last_step < _RETIRED_AFTER:
            self._idle_calls.pop(idle, None)
            if subject := self._replacements.pop(idle, None):
                self.count(SCHEDULER_TARGET, SchedulerTarget.NEXT_STAGE, subject)
            return
        calls = self._idle_calls[idle] = self._idle_calls.get(idle, 0) + 1
        record = loop.registry.find(next((each for group in idle.groups() for each in group["params"]), None))
        trainer = record and record.optimizer
        if not trainer or not trainer.steps or trainer.schedulers or idle in self._replacements:
            return
        # One call may only end its last epoch. A change of method, as to LBFGS, leaves the schedule behind on purpose.
        if idle.steps and (calls < 2 or idle.name != trainer.name):
            return
        if not any(group is idle.groups()[0] for group in trainer.groups()):  # SAM shares them with its base.
            self._replacements[idle] = trainer.subject
            target = SchedulerTarget.REPLACED if idle.name == trainer.name else SchedulerTarget.IDLE
            name = type(event.scheduler).__name__
            self.count(SCHEDULER_TARGET, target, trainer.subject, location=loop.user_line(), scheduler=name)
            loop.request_samples()  # A wrapper may copy the rate across, which samples will show.
