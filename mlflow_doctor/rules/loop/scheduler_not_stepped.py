"""The rule scheduler-not-stepped."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.loop import Loop, Optimizer
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import number
from mlflow_doctor.rules.loop import reading

_PER_BATCH = ("OneCycleLR", "CyclicLR")
_STARTS_LATE = ("SWALR",)
_NOW_AND_THEN, _MANY_EPOCHS = ("ReduceLROnPlateau", "ExponentialLR"), 12
"""These are often stepped only every few epochs."""


@dataclass
class SchedulerNotStepped(Detector):
    """A learning-rate scheduler was created, but is never stepped.

    The rate stays where the schedule begins: too high for the end of training or, with warm-up, far too low.

    A scheduler may be meant to step once an epoch, so this waits for two epochs, or for the end of a run that was long
    enough to tell. Schedulers that are made for every batch are reported at once. A rate that changes is quiet.

    Call `scheduler.step()` after `optimizer.step()`, or after each epoch.
    """

    rule = "scheduler-not-stepped"
    needs = ("loop",)
    explains = (*reading.POOR_LEARNING, "lr-anomaly", "parameters-not-updated", "invariant-violated")

    steps: int = 50
    """A finished run with no sign of its epochs must have had this many steps."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        loop = reading.observations(run)
        scheduled = [each for each in loop["optimizers"] if each["schedulers"] and each["steps"]]
        if "schedulers" in loop["blind"] or not scheduled:
            reading.skip(loop, "no learning-rate scheduler was observed", "schedulers")
        for position, optimizer in enumerate(scheduled):
            schedulers = optimizer["schedulers"]
            if optimizer["rate_changed"] or any(each["steps"] or each["name"] in _STARTS_LATE for each in schedulers):
                continue
            is_overdue = self._is_overdue(run, loop, optimizer)
            if not is_overdue and not run.finished:
                raise NotChecked("the scheduler has not stepped yet, but may be meant to after each epoch")
            name, rate = schedulers[-1]["name"], number(optimizer["rate"])
            yield self.diagnose(
                Severity.WARNING if is_overdue else Severity.INFO,
                f"The {name} scheduler is never stepped",
                explanation=f"The learning rate stays at {rate}, where the schedule begins."
                + ("" if is_overdue else " The run may have been too short for its first step."),
                confidence=0.9 if is_overdue else 0.5,
                step=0,
                subject=str(position),
                evidence=[
                    Evidence(name, f"no step in {optimizer['steps']:,} steps of {optimizer['name']}"),
                    *reading.located(optimizer["location"], "the optimizer steps here"),
                ],
                suggestions=["Call scheduler.step() after optimizer.step(), or after each epoch if it counts epochs."],
            )

    def _is_overdue(self, run: Run, loop: Loop, optimizer: Optimizer) -> bool:
        steps, schedulers, epochs = optimizer["steps"], optimizer["schedulers"], loop["epochs"]
        if steps < 8:
            return False
        if any(each["name"] in _PER_BATCH and steps > 1 + (epochs or 0) for each in schedulers):
            return True
        if (epochs or 0) >= (_MANY_EPOCHS if all(each["name"] in _NOW_AND_THEN for each in schedulers) else 2):
            return True
        if not reading.ended_normally(run):
            return False
        if any(each["horizon"] == steps for each in schedulers):  # it was laid out for exactly these steps
            return True
        if epochs is not None:
            return epochs > 0 or (steps >= self.steps and not optimizer["rate"])
        return steps >= self.steps or loop["interlude_counts"].get("eval", 0) >= 2
