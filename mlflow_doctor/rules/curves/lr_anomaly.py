import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.series import Series, trailing
from mlflow_doctor.core.text import counted, number
from mlflow_doctor.rules.curves.analysis import advice
from mlflow_doctor.rules.curves.analysis.climbs import (
    loss_suffered,
)
from mlflow_doctor.rules.curves.analysis.levels import (
    loss_levels,
)
from mlflow_doctor.rules.curves.analysis.progress import (
    PATIENCE,
    improved_since,
)
from mlflow_doctor.rules.curves.analysis.setup import setup
from mlflow_doctor.rules.curves.analysis.signs import MARKERS
from mlflow_doctor.rules.curves.analysis.trainings import in_each_training

_DEAD = 1e-6
"""A rate below this share of its peak is as good as zero."""
_JUMP = 15.0


@dataclass
class LrAnomaly(Detector):
    """The learning rate does something that no schedule intends.

    It is negative; or it reached zero and training goes on, as when a scheduler is stepped once per process
    or sized for fewer steps; or it jumped to many times its earlier peak once training was under way, as when a
    run is resumed without its scheduler.

    Warm-up from zero, step decay, decay to zero at the end, warm restarts and one-cycle schedules stay quiet.
    """

    rule = "lr-anomaly"
    needs = ("lr",)
    uses = ("loss", *MARKERS)
    explains = (
        "lr-too-high", "lr-too-low", "divergence", "loss-spike", "gradient-explosion", "not-learning", "plateau",
        "parameters-not-updated",
    )  # fmt: skip
    max_jump: float | None = None
    """A plain limit instead: warn whenever the rate is multiplied by more than this from one point to the next."""

    @in_each_training
    def detect(self, run: Run) -> Iterator[Diagnosis]:
        lr = run.derive(setup).lr
        if len(lr) < 2:
            raise NotChecked("too few points")
        if found := self._negative(lr) or self._dead(run, lr) or self._jump(run, lr):
            yield found

    def _negative(self, lr: Series) -> Diagnosis | None:
        if lr.values.min() >= -_DEAD * abs(lr.values.max()):  # rounding may leave a decay just below zero
            return None
        position = int((lr.values < 0).argmax())
        only_the_last = position == len(lr) - 1
        return self.diagnose(
            Severity.INFO if only_the_last else Severity.CRITICAL,
            "The learning rate is negative",
            step=lr.steps[position],
            last_good_step=lr.steps[position - 1] if position else None,
            confidence=0.99,
            explanation="A negative rate climbs the loss instead of descending it.",
            evidence=[Evidence(lr.name, f"{number(lr.values[position])} at step {lr.steps[position]}")],
            suggestions=[
                f"The schedule ends at step {lr.steps[position]}. Size it for the whole run, and floor it at 0."
            ],
        )

    def _dead(self, run: Run, lr: Series) -> Diagnosis | None:
        known = run.derive(setup)
        peak = known.peak_lr or 0
        if lr.values[-1] > _DEAD * peak or (streak := trailing(lr.values <= _DEAD * peak)) < 3:
            return None
        step, last = int(lr.steps[-streak]), int(lr.steps[-1])
        planned = known.planned_steps
        if streak == len(lr):  # a schedule that is stepped by the epoch may begin at zero
            is_clear = streak >= 10 and (last - step >= PATIENCE / 4 or run.finished)
        elif planned:
            is_clear = step < 0.9 * planned
        else:
            is_clear = streak >= 5 and last - step >= (last - lr.steps[0]) * (0.1 if run.finished else 0.2)
        if not is_clear or improved_since(run, step):  # a loss that still falls means the rate is only rounded
            return None
        share = f", {step / planned:.0%} of the way to step {planned:.0f}" if planned and peak else ""
        tips = [f"The schedule ran out at step {step}. Size it for all steps, and step it once per optimizer step."]
        if not peak:
            tips = ["Check that the scheduler is stepped. Under fp16 it is not while every step overflows: use bf16."]
        return self.diagnose(
            Severity.CRITICAL,
            "The learning rate reached 0, and training goes on" if peak else "The learning rate is 0 from the start",
            step=step,
            last_good_step=step if peak else None,
            confidence=0.95,
            explanation="At a rate of zero the weights do not change, so every further step is wasted.",
            evidence=[Evidence(lr.name, f"0 for {counted(last - step, 'step')} since step {step}{share}")],
            suggestions=tips,
        )

    def _jump(self, run: Run, lr: Series) -> Diagnosis | None:
        before = lr.values[:-1] if self.max_jump else np.maximum.accumulate(lr.values[:-1])
        jumps = (np.flatnonzero((before > 0) & (lr.values[1:] > before * (self.max_jump or 3))) + 1).tolist()
        if self.max_jump is None:
            jumps = [p for p in jumps[:20] if p >= 5 and self._is_unplanned(run, lr, p, lr.values[p] / before[p - 1])]
        if not jumps:
            return None
        position = jumps[0]
        old, new, last_good = lr.values[position - 1], lr.values[position], int(lr.steps[position - 1])
        return self.diagnose(
            Severity.WARNING,
            f"The learning rate jumped from {number(old)} to {number(new)}",
            step=last_good,
            last_good_step=last_good,
            count=len(jumps),
            confidence=0.9,
            explanation="A model that has settled at one rate is thrown off by a far higher one.",
            evidence=[Evidence(lr.name, f"multiplied by {number(new / old)} at step {lr.steps[position]}")],
            suggestions=[
                f"Keep the rate at {number(old)}. If the run was resumed here, restore the scheduler's state too.",
                *advice.roll_back(last_good),
            ],
        )

    def _is_unplanned(self, run: Run, lr: Series, position: int, factor: float) -> bool:
        """A warm-up may jump too, from a token rate at which nothing had been learned yet."""
        step, levels = int(lr.steps[position]), run.derive(loss_levels)
        if step <= (run.number("warmup_steps", "num_warmup_steps") or 0):
            return False
        if _may_have_risen_unseen(lr, position, factor):
            return False
        if loss_suffered(run, lr.steps[position - 1], lr.steps[min(position + 10, len(lr) - 1)]):
            return True
        end = levels.position(step)
        had_learned = end >= 10 and levels.start - levels.level(end - 5, end) > math.log(1.5)
        return factor >= _JUMP and had_learned


def _may_have_risen_unseen(lr: Series, position: int, factor: float) -> bool:
    """Across a gap between samples, a gradual rise looks like a jump."""
    gaps = np.diff(lr.steps[: position + 1])
    if gaps[-1] <= 3 * np.sort(gaps)[len(gaps) // 4]:
        return False
    if (np.diff(lr.values[:position]) > 0).any():
        return True
    # A warm-up by the epoch is steady within one, but grows no faster than the steps do.
    return bool(factor <= 3 * (lr.steps[position] - lr.steps[0] + 1) / (lr.steps[position - 1] - lr.steps[0] + 1))
