import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mlflow_doctor.analysis.curves import advice
from mlflow_doctor.analysis.curves.climbs import loss_suffered
from mlflow_doctor.analysis.curves.levels import loss_levels
from mlflow_doctor.analysis.curves.markers import MARKERS
from mlflow_doctor.analysis.curves.progress import improved_since
from mlflow_doctor.analysis.curves.quoting import point
from mlflow_doctor.analysis.curves.setup import setup, was_stopped
from mlflow_doctor.analysis.curves.trainings import in_each_training
from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.updates import OptimizerSteps
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.series import Series, trailing
from mlflow_doctor.core.text import counted, number
from mlflow_doctor.rules.curves import schedules

_DEAD = 1e-6
"""A rate below this share of its peak is as good as zero."""
_FEWEST_ZEROS = 3
"""A schedule that decays to zero logs it once or twice at the end."""
_ZEROS_FROM_START = 10
"""A schedule that is stepped by the epoch may begin at zero, so it gets this many points."""
_STEPS_FROM_START = 100
"""In a running job it also gets this many steps."""
_PLAN_SHARE = 0.9
"""A rate that dies after this share of the planned steps wastes little."""
_ZEROS_WITHOUT_PLAN = 5
"""With no planned length, the rate must be zero for this many points."""
_SHARE_IF_FINISHED = 0.1
"""It must also be zero for this share of a finished run."""
_SHARE_IF_RUNNING = 0.2
"""For a running job, the share is this."""
_LEAST_JUMP = 3
"""No schedule goes to more than this many times its earlier peak in one point."""
_SAME_RATE = 1.01
"""A stored rate is rounded, and may lie this factor above the same rate."""
_PLAIN_JUMP = 15.0
"""A jump this large is a warning even before the loss has suffered."""
_FIRST_POINTS = 5
"""These first points of a warm-up multiply the rate, which is no jump."""
_MOST_JUMPS = 20
"""Only this many jumps are examined, which bounds the cost."""
_HARM_POINTS = 10
"""Damage that a jump causes shows in the loss within this many points."""
_LEARNED = math.log(1.5)
"""Training was under way if the loss had fallen this far."""
_LEARNED_POINTS = 10
"""It must have done so over at least this many points."""
_GAP_RATIO = 3
"""Samples are missing where a gap is this many times a short usual one."""
_USUAL_GAP_QUANTILE = 1 / 4
"""A short usual gap is this quantile of the gaps."""
_WARM_UP_SLACK = 3
"""A warm-up by the epoch is steady within one, but grows at most this much faster than the steps do."""


@dataclass
class LrAnomaly(Detector):
    """The learning rate does something that no schedule intends.

    It is negative; or it reached zero and training goes on, as when a scheduler is stepped once per process
    or sized for fewer steps; or it jumped to many times its earlier peak once training was under way, as when a
    run is resumed without its scheduler; or its warm-up takes the whole run; or a schedule that counts epochs is
    stepped after each batch, and is used up at once or, if it is a cosine, swings up and down.

    Warm-up from zero, step decay, decay to zero at the end, warm restarts and one-cycle schedules stay quiet.

    Bad:

        scheduler = get_linear_schedule_with_warmup(optimizer, 100, len(loader))  # one epoch of three

    Mended:

        scheduler = get_linear_schedule_with_warmup(optimizer, 100, 3 * len(loader))
    """

    rule = "lr-anomaly"
    needs = ("lr",)
    uses = ("loss", *MARKERS)
    explains = (
        "lr-too-high",
        "lr-too-low",
        "divergence",
        "loss-spike",
        "gradient-explosion",
        "not-learning",
        "plateau",
        "parameters-not-updated",
    )
    max_jump: float | None = None
    """A plain limit instead: warn whenever the rate is multiplied by more than this from one point to the next."""

    @in_each_training
    def detect(self, run: Run) -> Iterator[Diagnosis]:
        lr = run.derive(setup).lr
        if len(lr) < 2:
            raise NotChecked("too few points")
        found = (
            self._negative(lr)
            or schedules.used_up(self, run)
            or schedules.swings(self, run)
            or self._dead(run, lr)
            or self._jump(run, lr)
            or schedules.all_warm_up(self, run)
        )
        if found:
            yield found

    def _negative(self, lr: Series) -> Diagnosis | None:
        if lr.values.min() >= -_DEAD * abs(lr.values.max()):  # Rounding may leave a decay just below zero.
            return None
        position = int((lr.values < 0).argmax())
        step = lr.steps[position]
        severity = Severity.CRITICAL
        if position == len(lr) - 1:
            severity = Severity.INFO
        last_good = None
        if position:
            last_good = lr.steps[position - 1]
        return self.diagnose(
            severity,
            "The learning rate is negative",
            step=step,
            last_good_step=last_good,
            confidence=0.99,
            explanation="A negative rate climbs the loss instead of descending it.",
            evidence=[Evidence(lr.name, point(lr, position))],
            suggestions=["Size the schedule for the whole run, and floor it at 0."],
        )

    def _dead(self, run: Run, lr: Series) -> Diagnosis | None:
        known = run.derive(setup)
        peak = known.peak_lr or 0
        if lr.values[-1] > _DEAD * peak:
            return None
        streak = trailing(lr.values <= _DEAD * peak)
        if streak < _FEWEST_ZEROS or not _is_zero_for_too_long(run, lr, streak):
            return None
        step = int(lr.steps[-streak])
        if improved_since(run, step):  # A loss that still falls means that the rate is only rounded.
            return None

        seen = point(lr, -streak)
        if known.planned_steps and peak:
            seen += f", {step / known.planned_steps:.0%} of the way through {known.planned_steps:,.0f} planned steps"
        seen += f"; next to nothing for {counted(int(lr.steps[-1]) - step, 'step')} since"
        if peak:
            problem = "The learning rate reached 0, and training goes on"
            tip = "Size the schedule for all steps, and step it once per optimizer step."
            last_good = step
        else:
            problem = "The learning rate is 0 from the start"
            tip = "Check that the scheduler is stepped. Under fp16 it is not while every step overflows: use bf16."
            last_good = None
        return self.diagnose(
            Severity.CRITICAL,
            problem,
            step=step,
            last_good_step=last_good,
            confidence=0.95,
            explanation="At a rate of zero the weights do not change, so every further step is wasted.",
            evidence=[Evidence(lr.name, seen)],
            suggestions=[tip],
        )

    def _jump(self, run: Run, lr: Series) -> Diagnosis | None:
        if self.max_jump:
            before = lr.values[:-1]
        else:
            before = np.maximum.accumulate(lr.values[:-1])
        is_jump = (before > 0) & (lr.values[1:] > before * (self.max_jump or _LEAST_JUMP))
        jumps = (np.flatnonzero(is_jump) + 1).tolist()
        if self.max_jump is None:
            later = (each for each in jumps[:_MOST_JUMPS] if each >= _FIRST_POINTS)
            jumps = [each for each in later if _is_unplanned(run, lr, each, factor=lr.values[each] / before[each - 1])]
        if not jumps:
            return None
        position = jumps[0]
        old = number(lr.values[position - 1])
        new = number(lr.values[position])
        last_good = int(lr.steps[position - 1])
        step = lr.steps[position]
        return self.diagnose(
            Severity.WARNING,
            f"The learning rate jumped from {old} to {new}",
            step=min(step, advice.step_after(run, last_good) or step),
            last_good_step=last_good,
            count=len(jumps),
            confidence=0.9,
            explanation="A model that has settled at one rate is thrown off by a far higher one.",
            evidence=[Evidence(lr.name, f"{point(lr, position - 1)}, then {point(lr, position)}")],
            suggestions=[
                f"Keep the rate at {old}. If the run was resumed here, restore the scheduler's state too.",
                *advice.roll_back(run, last_good),
            ],
        )


def _is_zero_for_too_long(run: Run, lr: Series, streak: int) -> bool:
    """Return whether the last `streak` zeros are more than a schedule has at its start or its end."""
    since = int(lr.steps[-streak])
    last = int(lr.steps[-1])
    if streak == len(lr):
        is_whole_run = run.finished and not was_stopped(run)
        return streak >= _ZEROS_FROM_START and (last - since >= _STEPS_FROM_START or is_whole_run)
    planned = run.derive(setup).planned_steps
    if planned:
        return since < _PLAN_SHARE * planned
    least_share = _SHARE_IF_FINISHED if run.finished else _SHARE_IF_RUNNING
    return bool(streak >= _ZEROS_WITHOUT_PLAN and last - since >= (last - lr.steps[0]) * least_share)


def _is_unplanned(run: Run, lr: Series, position: int, factor: float) -> bool:
    """Return whether a jump of the rate by this factor is no part of a warm-up.

    A warm-up may jump too, from a token rate at which nothing had been learned yet.
    """
    step = int(lr.steps[position])
    if step <= (run.number("warmup_steps", "num_warmup_steps") or 0):
        return False
    # A warm-up by the epoch stays low for the first, and then leaps towards the rate that the user set.
    if any(lr.values[position] <= _SAME_RATE * each.base_rate for each in run.evidence.all(OptimizerSteps)):
        return False
    if _may_have_risen_unseen(lr, position, factor):
        return False
    soon_after = lr.steps[min(position + _HARM_POINTS, len(lr) - 1)]
    if loss_suffered(run, lr.steps[position - 1], soon_after):
        return True
    levels = run.derive(loss_levels)
    end = levels.position(step)
    had_learned = end >= _LEARNED_POINTS and levels.start - levels.level(end - _LEARNED_POINTS // 2, end) > _LEARNED
    return factor >= _PLAIN_JUMP and had_learned


def _may_have_risen_unseen(lr: Series, position: int, factor: float) -> bool:
    """Return whether the jump lies across a gap between samples, where a gradual rise looks like one."""
    gaps = np.diff(lr.steps[: position + 1])
    usual_gap = np.sort(gaps)[int(len(gaps) * _USUAL_GAP_QUANTILE)]
    if gaps[-1] <= _GAP_RATIO * usual_gap:
        return False
    was_rising = (np.diff(lr.values[:position]) > 0).any()
    if was_rising:
        return True
    growth_of_steps = (lr.steps[position] - lr.steps[0] + 1) / (lr.steps[position - 1] - lr.steps[0] + 1)
    return bool(factor <= _WARM_UP_SLACK * growth_of_steps)
