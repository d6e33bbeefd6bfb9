"""The rule scheduler-not-stepped."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.facts import Tally
from mlflow_doctor.core.evidence.forward import ForwardOnlyCounts
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.evidence.questions import (
    SCHEDULER_TARGET,
    SchedulerTarget,
    detail,
)
from mlflow_doctor.core.evidence.updates import OptimizerSteps
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import counted, number
from mlflow_doctor.rules.loop import reading

_PER_BATCH = ("OneCycleLR", "CyclicLR")
_FEW_EPOCHS = 2
_PER_EPOCH, _WARM_UP_EPOCHS = ("StepLR", "MultiStepLR", "SequentialLR"), 6
"""These wait by themselves, so they are stepped at the latest after a warm-up. Others may be started late by hand."""
_STARTS_LATE = ("SWALR",)
_NOW_AND_THEN, _MANY_EPOCHS = ("ReduceLROnPlateau", "ExponentialLR"), 12
"""These are often stepped only every few epochs."""
_FEWEST_STEPS = 8
_SELDOM = 4
"""A schedule is stepped too seldom with this many of the optimizer's steps for each of its own."""
_MOST_EPOCHS, _ROUND_EPOCHS = 1000, 50
"""A horizon up to the first that is a multiple of the second may count epochs."""


@dataclass
class SchedulerNotStepped(Detector):
    """A learning-rate scheduler was created, but is never stepped.

    The rate stays where the schedule begins: too high for the end of training or, with warm-up, far too low.

    `OneCycleLR` and `CyclicLR` are reported at once. A warm-up that is stuck at 0 is reported after two epochs,
    `StepLR`, `MultiStepLR` and `SequentialLR` after six, and `ReduceLROnPlateau` and `ExponentialLR` after twelve. Any
    other may be meant to start later, so it waits for the end of the run. A rate that changes is quiet.

    It also fires when the only step comes after training, when a schedule laid out over all the batches is stepped
    once an epoch, and when the scheduler belongs to an optimizer that has been replaced.

    Call `scheduler.step()` after `optimizer.step()`, or after each epoch.

    Bad:

        scheduler = StepLR(optimizer, step_size=10)
        for epoch in range(30):
            train_one_epoch()

    Mended:

        scheduler = StepLR(optimizer, step_size=10)
        for epoch in range(30):
            train_one_epoch()
            scheduler.step()
    """

    rule = "scheduler-not-stepped"
    needs = ("loop",)
    explains = (*reading.POOR_LEARNING, "lr-anomaly", "parameters-not-updated", "invariant-violated")

    steps: int = 50
    """A finished run with no sign of its epochs must have had this many steps."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        loop = run.evidence[LoopCounts]
        strays = list(self._strays(run, loop))
        scheduled = [each for each in run.evidence.all(OptimizerSteps) if each.schedulers and each.steps]
        if run.evidence.why_missing("schedulers") or not (scheduled or strays):
            reading.skip(run, "no learning-rate scheduler was observed", "schedulers")
        yield from strays
        for position, optimizer in enumerate(scheduled):
            if found := self._never(run, loop, optimizer) or self._too_seldom(run, loop, optimizer):
                yield replace(found, subject=str(position))

    def _never(self, run: Run, loop: LoopCounts, optimizer: OptimizerSteps) -> Diagnosis | None:
        schedulers = optimizer.schedulers
        if optimizer.rate_changed or any(each.steps or each.name in _STARTS_LATE for each in schedulers):
            return None
        is_overdue = self._is_overdue(run, loop, optimizer)
        if not is_overdue and not run.finished:
            raise NotChecked("the scheduler has not stepped yet, but may be meant to after each epoch, or later")
        name = schedulers[-1].name
        found = self._report(optimizer, f"The {name} scheduler is never stepped", name, "no step")
        if is_overdue:
            return found
        explanation = f"{found.explanation} The run may have been too short for its first step."
        return replace(found, severity=Severity.INFO, confidence=0.5, explanation=explanation)

    def _too_seldom(self, run: Run, loop: LoopCounts, optimizer: OptimizerSteps) -> Diagnosis | None:
        """Only a run that is over shows how many steps the schedule had to cover."""
        steps, schedulers = optimizer.steps, optimizer.schedulers
        if not reading.ended_normally(run) or any(each.name in _STARTS_LATE + _NOW_AND_THEN for each in schedulers):
            return None
        name = schedulers[-1].name
        is_main_stage = _epochs(loop, optimizer) > _FEW_EPOCHS and steps > loop.steps / 2
        if is_main_stage and all(each.first_after == steps for each in schedulers):
            return self._report(optimizer, f"The {name} scheduler is stepped only after training", name, "no step")
        for each in schedulers:
            (calls, steps_then), horizon = each.pace, each.horizon or 0
            is_seldom = calls and steps_then >= max(steps / 2, _SELDOM * (calls + 1))
            if is_seldom and _is_laid_out_over(steps, horizon, run):
                return replace(
                    self._report(optimizer, f"The {each.name} scheduler is stepped too seldom", each.name, ""),
                    explanation=f"Its schedule is laid out over {horizon:,} steps, so the rate stays near its start.",
                    evidence=_evidence(optimizer, each.name, counted(calls, "step"), steps_then),
                    suggestions=["Call scheduler.step() after each optimizer.step(), not after each epoch."],
                )
        return None

    def _strays(self, run: Run, loop: LoopCounts) -> Iterator[Diagnosis]:
        for fact in reading.asked(run, SCHEDULER_TARGET):
            # An optimizer of another class may be waiting for a later stage.
            tally = fact.answers.get(SchedulerTarget.REPLACED) or (
                reading.ended_normally(run) and fact.answers.get(SchedulerTarget.IDLE)
            )
            if not tally or SchedulerTarget.NEXT_STAGE in fact.answers:
                continue
            for optimizer in (each for each in run.evidence.all(OptimizerSteps) if each.subject == fact.subject):
                # A wrapper may copy the rate across, which takes a later sample to show.
                if not optimizer.rate_changed and not optimizer.schedulers and _is_sampled_after(run, tally):
                    name = detail(SCHEDULER_TARGET, tally)
                    problem = f"The {name} scheduler belongs to an optimizer that is not the one that steps"
                    yield replace(
                        self._report(optimizer, problem, name, "no effect"),
                        subject=fact.subject,
                        suggestions=["Create the scheduler after the optimizer that is used, and from it."],
                    )

    def _report(self, optimizer: OptimizerSteps, problem: str, name: str, seen: str) -> Diagnosis:
        return self.diagnose(
            Severity.WARNING,
            problem,
            explanation=f"The learning rate stays at {number(optimizer.rate)}, where the schedule begins.",
            confidence=0.9,
            step=0,
            evidence=_evidence(optimizer, name, seen, optimizer.steps),
            suggestions=["Call scheduler.step() after optimizer.step(), or after each epoch if it counts epochs."],
        )

    def _is_overdue(self, run: Run, loop: LoopCounts, optimizer: OptimizerSteps) -> bool:
        steps, schedulers, epochs = optimizer.steps, optimizer.schedulers, _epochs(loop, optimizer)
        if steps < _FEWEST_STEPS:
            return False
        if any(each.name in _PER_BATCH and steps > 1 + epochs for each in schedulers):
            return True
        is_occasional = all(each.name in _NOW_AND_THEN for each in schedulers)
        is_at_zero = optimizer.base_rate > 0 and not optimizer.rate  # Both are 0 until one of its steps is sampled.
        if epochs >= _FEW_EPOCHS and is_at_zero:
            return True
        if epochs >= _WARM_UP_EPOCHS and any(each.name in _PER_EPOCH for each in schedulers):
            return True
        if not reading.ended_normally(run):
            return epochs >= _MANY_EPOCHS and is_occasional
        if any(each.horizon == steps for each in schedulers):  # It was laid out for exactly these steps.
            return True
        if loop.epochs is not None:
            return epochs > 0 or (steps >= self.steps and is_at_zero)
        return steps >= self.steps or (run.evidence.get(ForwardOnlyCounts) or ForwardOnlyCounts()).eval >= _FEW_EPOCHS


def _epochs(loop: LoopCounts, optimizer: OptimizerSteps) -> int:
    return (loop.epochs or 0) - optimizer.epochs_before


def _is_laid_out_over(steps: int, horizon: int, run: Run) -> bool:
    """A run that stops early may by chance have taken about as many steps as it had planned epochs."""
    if any("epoch" in name.lower() and value == str(horizon) for name, value in run.params.items()):
        return False
    could_be_epochs = horizon <= _MOST_EPOCHS and horizon % _ROUND_EPOCHS == 0
    return horizon == steps or (abs(horizon - steps) <= steps / 10 and not could_be_epochs)


def _is_sampled_after(run: Run, tally: Tally) -> bool:
    return bool(reading.sampled_rate(run).between(tally.first + 1))


def _evidence(optimizer: OptimizerSteps, name: str, seen: str, steps: int) -> list[Evidence]:
    return [
        Evidence(name, f"{seen} in {steps:,} steps of {optimizer.name}"),
        *reading.located(optimizer.location, "the optimizer steps here"),
    ]
