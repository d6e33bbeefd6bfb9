"""The rule scheduler-not-stepped."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.facts import Fact, Tally
from mlflow_doctor.core.evidence.forward import ForwardOnlyCounts
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.evidence.questions import (
    SCHEDULER_TARGET,
    SchedulerTarget,
    detail,
)
from mlflow_doctor.core.evidence.updates import OptimizerSteps, SchedulerSteps
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import counted, number
from mlflow_doctor.rules.loop import reading

_PER_BATCH = ("OneCycleLR", "CyclicLR")
"""These are stepped after each batch."""
_FEW_EPOCHS = 2
"""A schedule that counts epochs has had its turn to step after this many."""
_PER_EPOCH = ("StepLR", "MultiStepLR", "SequentialLR")
"""These wait by themselves, so they are stepped at the latest after a warm-up. Others may be started late by hand."""
_WARM_UP_EPOCHS = 6
"""A warm-up is over after this many epochs."""
_WARM_UPS = ("LinearLR", "ConstantLR", "LambdaLR", "SequentialLR")
"""These may begin under the rate that the user set."""
_STARTS_LATE = ("SWALR",)
"""This is meant to be stepped only late in training."""
_NOW_AND_THEN = ("ReduceLROnPlateau", "ExponentialLR")
"""These are often stepped only every few epochs."""
_PLATEAU = 12
"""ReduceLROnPlateau acts within this many evaluations of the best one, at its usual patience."""
_FEWEST_STEPS = 8
"""No scheduler is overdue before the optimizer has taken this many steps."""
_SELDOM = 4
"""A schedule is stepped too seldom with this many of the optimizer's steps for each of its own."""
_ROUND_EPOCHS = 50
"""A horizon that is a multiple of this may count epochs."""
_MOST_EPOCHS = 1000
"""A longer horizon than this does not."""


@dataclass
class SchedulerNotStepped(Detector):
    """A learning-rate scheduler was created, but is never stepped.

    The rate stays where the schedule begins: too high for the end of training or, with warm-up, far too low.

    The step may be under a condition that this run does not reach, so a warning needs the schedule's own settings to
    show that it was meant to act. `OneCycleLR` and `CyclicLR` are reported at once, and a warm-up that is stuck at 0
    after two epochs. A schedule that waits by itself, as `MultiStepLR` does, is reported when its first decay is
    overdue and six epochs have passed, and `ReduceLROnPlateau` when the validation loss has not improved in twelve
    evaluations. Any other warm-up, and a schedule as long as the run, are reported at the end. The rest, such as an
    `ExponentialLR`, are info then, unless the run had only one epoch. A rate that changes is quiet.

    It also fires when the only step comes after training, when a schedule laid out over all the batches is stepped
    once an epoch, and when the scheduler belongs to an optimizer that has been replaced. A schedule of up to 1,000
    steps may count the epochs of a run that stopped early, so it is info unless it is exactly the batches of the
    run's whole epochs, and no round number.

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
    uses = ("eval_loss",)
    explains = (*reading.POOR_LEARNING, "lr-anomaly", "parameters-not-updated", "invariant-violated")

    steps: int = 50
    """A finished run with no sign of its epochs must have had this many steps for any finding."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        loop = run.evidence[LoopCounts]
        strays = list(self._strays(run))
        scheduled = [each for each in run.evidence.all(OptimizerSteps) if each.schedulers and each.steps]
        if run.evidence.why_missing("schedulers") or not (scheduled or strays):
            reading.skip(run, "no learning-rate scheduler was observed", "schedulers")

        def judge(position: int, optimizer: OptimizerSteps) -> Diagnosis | None:
            found = self._never(run, loop, optimizer) or self._too_seldom(run, loop, optimizer)
            return found and replace(found, subject=str(position))

        yield from reading.judge_each(scheduled, judge, beside=strays)

    def _never(self, run: Run, loop: LoopCounts, optimizer: OptimizerSteps) -> Diagnosis | None:
        schedulers = optimizer.schedulers
        if optimizer.rate_changed or any(each.steps or each.name in _STARTS_LATE for each in schedulers):
            return None
        is_overdue = self._is_overdue(run, loop, optimizer)
        has_had_epochs = _rounds(run, loop, optimizer) >= _FEW_EPOCHS
        has_had_steps = loop.epochs is None and optimizer.steps >= self.steps
        has_had_its_chance = reading.ended_normally(run) and (has_had_epochs or has_had_steps)
        if not is_overdue and not has_had_its_chance:
            raise NotChecked("the scheduler has not stepped yet, but may be meant to after each epoch, or later")
        name = schedulers[-1].name
        found = self._report(optimizer, f"The {name} scheduler is never stepped", name, seen="no step")
        if is_overdue:
            return found
        explanation = f"{found.explanation} It may be meant to start later than this run lasted."
        return replace(found, severity=Severity.INFO, confidence=0.5, explanation=explanation)

    def _too_seldom(self, run: Run, loop: LoopCounts, optimizer: OptimizerSteps) -> Diagnosis | None:
        """Return the finding for a scheduler that is stepped only after training, or once for many batches.

        Only a run that is over shows how many steps the schedule had to cover.
        """
        steps = optimizer.steps
        schedulers = [each for each in optimizer.schedulers if each.name not in _STARTS_LATE + _NOW_AND_THEN]
        if not reading.ended_normally(run) or not schedulers:
            return None
        is_main_stage = _epochs(loop, optimizer) > _FEW_EPOCHS and steps > loop.steps / 2
        if is_main_stage and all(each.first_after == steps for each in optimizer.schedulers):
            name = schedulers[-1].name
            return replace(
                self._report(optimizer, f"The {name} scheduler is stepped only after training", name, seen="no step"),
                location=schedulers[-1].location or optimizer.location,
                suggestions=["Move scheduler.step() into the loop over epochs."],
            )
        for each in schedulers:
            calls, steps_then = each.pace
            horizon = each.horizon or 0
            is_seldom = calls and steps_then >= max(steps / 2, _SELDOM * (calls + 1))
            if is_seldom and _is_laid_out_over(steps, horizon, run):
                found = replace(
                    self._report(optimizer, f"The {each.name} scheduler is stepped too seldom", each.name, seen=""),
                    explanation=f"Its schedule is laid out over {horizon:,} steps, so the rate stays near its start.",
                    location=each.location or optimizer.location,
                    evidence=_evidence(optimizer, each.name, counted(calls, "step"), steps_then),
                    suggestions=["Call scheduler.step() after each optimizer.step(), not after each epoch."],
                )
                if _may_count_epochs(each, horizon, steps):
                    explanation = f"If its {horizon:,} steps are meant as batches, the rate stays near its start."
                    return replace(found, severity=Severity.INFO, confidence=0.5, explanation=explanation)
                return found
        return None

    def _strays(self, run: Run) -> Iterator[Diagnosis]:
        """Yield a finding for each scheduler that belongs to another optimizer than the one that steps."""
        for fact in reading.asked(run, SCHEDULER_TARGET):
            tally = _tally_of_stray(run, fact)
            if not tally:
                continue
            for optimizer in run.evidence.all(OptimizerSteps):
                if optimizer.subject != fact.subject or optimizer.rate_changed or optimizer.schedulers:
                    continue
                # A wrapper may copy the rate across, which takes a later sample to show.
                if not _is_sampled_after(run, tally):
                    continue
                name = detail(SCHEDULER_TARGET, tally)
                problem = f"The {name} scheduler belongs to an optimizer that is not the one that steps"
                yield replace(
                    self._report(optimizer, problem, name, seen="no effect"),
                    subject=fact.subject,
                    location=optimizer.settings_line,
                    suggestions=["Create the scheduler after the optimizer that is used, and from it."],
                )

    def _report(self, optimizer: OptimizerSteps, problem: str, name: str, seen: str) -> Diagnosis:
        return self.diagnose(
            Severity.WARNING,
            problem,
            explanation=f"The learning rate stays at {number(optimizer.rate)}, where the schedule begins.",
            confidence=0.9,
            step=0,
            location=optimizer.location,
            evidence=_evidence(optimizer, name, seen, optimizer.steps),
            suggestions=["Call scheduler.step() after optimizer.step(), or after each epoch if it counts epochs."],
        )

    def _is_overdue(self, run: Run, loop: LoopCounts, optimizer: OptimizerSteps) -> bool:
        """Return whether the settings of one of the optimizer's schedulers show that it should have stepped by now."""
        steps = optimizer.steps
        epochs = _epochs(loop, optimizer)
        if steps < _FEWEST_STEPS:
            return False
        if any(_has_missed_its_turn(run, each, steps, epochs) for each in optimizer.schedulers):
            return True
        is_at_zero = optimizer.base_rate > 0 and not optimizer.rate  # Both are 0 until one of its steps is sampled.
        if epochs >= _FEW_EPOCHS and is_at_zero:
            return True
        if not reading.ended_normally(run):
            return False
        rounds = _rounds(run, loop, optimizer)
        if steps < self.steps and not rounds:
            return False  # It may have stopped before its first epoch was over.
        if is_at_zero and (steps >= self.steps or epochs > 0):
            return True
        is_held_low = optimizer.rate < optimizer.base_rate / 2
        if rounds >= _FEW_EPOCHS and is_held_low and any(each.name in _WARM_UPS for each in optimizer.schedulers):
            return True
        return any(_spans_the_run(each, steps, rounds) for each in optimizer.schedulers)


def _has_missed_its_turn(run: Run, scheduler: SchedulerSteps, steps: int, epochs: int) -> bool:
    if scheduler.name in _PER_BATCH:
        return steps > 1 + epochs
    if scheduler.name == "ReduceLROnPlateau":
        return epochs >= _PLATEAU and _evaluations_since_the_best(run) >= _PLATEAU
    # One that decays from its first step on cannot wait by itself, so it is often started late by hand.
    if scheduler.name not in _PER_EPOCH or scheduler.first_change == 1:
        return False
    return epochs >= max(_WARM_UP_EPOCHS, scheduler.first_change or 0)


def _evaluations_since_the_best(run: Run) -> int:
    losses = run.series("eval_loss").finite().values
    if not len(losses):
        return 0
    return len(losses) - 1 - int(losses.argmin())


def _spans_the_run(scheduler: SchedulerSteps, steps: int, epochs: int) -> bool:
    """Return whether the schedule is laid out over about all the steps, or all the epochs, that the run had."""
    if not scheduler.horizon:
        return False
    spans_the_epochs = epochs >= _FEW_EPOCHS and abs(scheduler.horizon - epochs) <= max(1, epochs / 10)
    return spans_the_epochs or abs(scheduler.horizon - steps) <= steps / 10


def _rounds(run: Run, loop: LoopCounts, optimizer: OptimizerSteps) -> int:
    """Return the optimizer's epochs. With no DataLoader, each evaluation is taken to end one."""
    if loop.epochs is not None:
        return _epochs(loop, optimizer)
    return (run.evidence.get(ForwardOnlyCounts) or ForwardOnlyCounts()).eval


def _tally_of_stray(run: Run, fact: Fact) -> Tally | None:
    if SchedulerTarget.NEXT_STAGE in fact.answers:
        return None
    if SchedulerTarget.REPLACED in fact.answers:
        return fact.answers[SchedulerTarget.REPLACED]
    # Until the run is over, an optimizer of another class may be waiting for a later stage.
    if reading.ended_normally(run):
        return fact.answers.get(SchedulerTarget.IDLE)
    return None


def _epochs(loop: LoopCounts, optimizer: OptimizerSteps) -> int:
    return (loop.epochs or 0) - optimizer.epochs_before


def _is_laid_out_over(steps: int, horizon: int, run: Run) -> bool:
    """Return whether a schedule's horizon is about this number of steps, and no param says that it counts epochs."""
    if any("epoch" in name.lower() and value == str(horizon) for name, value in run.params.items()):
        return False
    return abs(horizon - steps) <= steps / 10


def _may_count_epochs(scheduler: SchedulerSteps, horizon: int, steps: int) -> bool:
    """Return whether the run may have stopped early, by chance after about as many steps as it had planned epochs.

    A horizon that was computed as epochs times batches is met exactly, at the end of an epoch.
    """
    if horizon > _MOST_EPOCHS:
        return False
    batches = scheduler.first_after or steps // scheduler.steps  # It may be stepped as each epoch begins.
    is_product = horizon == steps == scheduler.steps * batches
    return not is_product or horizon % _ROUND_EPOCHS == 0


def _is_sampled_after(run: Run, tally: Tally) -> bool:
    return bool(reading.sampled_rate(run).between(tally.first + 1))


def _evidence(optimizer: OptimizerSteps, name: str, seen: str, steps: int) -> list[Evidence]:
    return [Evidence(name, f"{seen} in {steps:,} steps of {optimizer.name}")]
