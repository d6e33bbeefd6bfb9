import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mlflow_doctor.analysis.curves import advice
from mlflow_doctor.analysis.curves.climbs import loss_suffered
from mlflow_doctor.analysis.curves.levels import loss_levels
from mlflow_doctor.analysis.curves.markers import MARKERS
from mlflow_doctor.analysis.curves.progress import improved_since
from mlflow_doctor.analysis.curves.setup import setup
from mlflow_doctor.analysis.curves.trainings import in_each_training
from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.evidence.updates import OptimizerSteps
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.series import Series, trailing
from mlflow_doctor.core.text import counted, number
from mlflow_doctor.rules.loop import reading
from mlflow_doctor.rules.loop.reading import ended_normally, in_its_words, located

_DEAD = 1e-6
"""A rate below this share of its peak is as good as zero."""
_FEWEST_ZEROS = 3
"""A schedule that decays to zero logs it once or twice at the end."""
_ZEROS_FROM_START, _STEPS_FROM_START = 10, 100
"""A schedule that is stepped by the epoch may begin at zero, so it gets this many points and steps."""
_PLAN_SHARE = 0.9
"""A rate that dies after this share of the planned steps wastes little."""
_ZEROS_WITHOUT_PLAN, _SHARE_IF_FINISHED, _SHARE_IF_RUNNING = 5, 0.1, 0.2
"""With no planned length, the rate must be zero for this many points and this share of the run."""
_LEAST_JUMP = 3
"""No schedule goes to more than this many times its earlier peak in one point."""
_PLAIN_JUMP = 15.0
"""A jump this large is a warning even before the loss has suffered."""
_FIRST_POINTS, _MOST_JUMPS = 5, 20
"""The first points of a warm-up multiply the rate. Only so many later jumps are examined, which bounds the cost."""
_HARM_POINTS = 10
"""Damage that a jump causes shows in the loss within this many points."""
_LEARNED, _LEARNED_POINTS = math.log(1.5), 10
"""Training was under way if the loss had fallen this far, over at least this many points."""
_GAP_RATIO, _USUAL_GAP_QUANTILE = 3, 1 / 4
"""Samples are missing where a gap is this many times a short usual one."""
_WARM_UP_SLACK = 3
"""A warm-up by the epoch is steady within one, but grows at most this much faster than the steps do."""
_FEWEST_STEPS_OF_A_RUN = 50
"""A shorter one is a trial, which need not outlast its warm-up."""
_ON_THE_LINE = 0.1
"""A warm-up that is still going on ends within this share of the line that it began on."""
_BY_THE_EPOCH = ("StepLR", "MultiStepLR", "ExponentialLR")
"""These cut the rate by a factor, and their settings usually count epochs."""
_USED_UP = 0.0101
"""Two cuts to a tenth leave this share of the rate, with room for rounding."""
_FIRST_EPOCHS, _EARLY_SHARE = 5, 1 / 5
"""No schedule is meant to be used up within this many epochs and this share of the steps."""


@dataclass
class LrAnomaly(Detector):
    """The learning rate does something that no schedule intends.

    It is negative; or it reached zero and training goes on, as when a scheduler is stepped once per process
    or sized for fewer steps; or it jumped to many times its earlier peak once training was under way, as when a
    run is resumed without its scheduler; or its warm-up takes the whole run; or a schedule that counts epochs is
    stepped after each batch, and is used up at once.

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
        found = self._negative(lr) or self._used_up(run) or self._dead(run, lr)
        if found := found or self._jump(run, lr) or self._all_warm_up(run):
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
        if lr.values[-1] > _DEAD * peak or (streak := trailing(lr.values <= _DEAD * peak)) < _FEWEST_ZEROS:
            return None
        step, last = int(lr.steps[-streak]), int(lr.steps[-1])
        planned = known.planned_steps
        if streak == len(lr):
            is_clear = streak >= _ZEROS_FROM_START and (last - step >= _STEPS_FROM_START or run.finished)
        elif planned:
            is_clear = step < _PLAN_SHARE * planned
        else:
            least_share = _SHARE_IF_FINISHED if run.finished else _SHARE_IF_RUNNING
            is_clear = streak >= _ZEROS_WITHOUT_PLAN and last - step >= (last - lr.steps[0]) * least_share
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

    def _used_up(self, run: Run) -> Diagnosis | None:
        """Without a DataLoader there are no epochs to compare with, and each step may be one."""
        if (scheduled := _scheduled(run)) is None or (epochs := run.evidence[LoopCounts].epochs) is None:
            return None
        optimizer, lr = scheduled
        scheduler, streak = optimizer.schedulers[-1], trailing(lr.values <= _USED_UP * optimizer.base_rate)
        calls, steps_then = scheduler.pace
        if scheduler.name not in _BY_THE_EPOCH or not 0 < streak < len(lr) or 2 * calls <= steps_then:
            return None
        step = int(lr.steps[-streak])
        if step > optimizer.steps * min(_EARLY_SHARE, _FIRST_EPOCHS / max(1, epochs)):
            return None
        seen = f"took the rate from {number(optimizer.base_rate)} to {number(lr.values[-streak])} by step {step}"
        return self.diagnose(
            Severity.WARNING,
            f"The {scheduler.name} scheduler is stepped after each batch, and is used up at once",
            step=step,
            confidence=0.9,
            explanation="Its settings probably count epochs. The rest of the run trains at almost no rate.",
            evidence=[Evidence(scheduler.name, seen), *located(optimizer.location, "the optimizer steps here")],
            suggestions=[
                in_its_words(
                    run,
                    "Call scheduler.step() once after each epoch, or give its settings in optimizer steps.",
                    trainer="The Trainer steps it after each optimizer step, so give its settings in those.",
                    lightning='Return the scheduler with "interval": "epoch", or give its settings in optimizer steps.',
                )
            ],
        )

    def _all_warm_up(self, run: Run) -> Diagnosis | None:
        """Only the loop shows the rate that a warm-up is heading for, which tells it from a search for a rate."""
        if (scheduled := _scheduled(run)) is None:
            return None
        optimizer, lr = scheduled
        scheduler = optimizer.schedulers[-1]
        planned, warm_up = scheduler.horizon or 0, scheduler.warm_up or 0
        final = optimizer.final_rate or 0
        never_fell = bool((np.diff(lr.values) >= 0).all() and lr.values[0] < lr.values[-1] / 2)
        # A schedule that has passed its peak since the last sample is no longer on the line that it began on.
        expected = lr.values[-1] + (lr.values[-1] - lr.values[0]) / max(1, np.ptp(lr.steps)) * (
            optimizer.steps - lr.steps[-1]
        )
        is_still_rising = (
            never_fell
            and lr.values[-1] <= final <= optimizer.base_rate
            and math.isclose(final, expected, rel_tol=_ON_THE_LINE)
        )
        is_whole_run = optimizer.steps >= max(_FEWEST_STEPS_OF_A_RUN, _PLAN_SHARE * planned if warm_up else 0)
        if planned >= _FEWEST_STEPS_OF_A_RUN and warm_up >= _PLAN_SHARE * planned:
            seen = f"its warm-up takes {warm_up:,} steps, and the run {planned:,}"
        elif ended_normally(run) and is_still_rising and is_whole_run:
            seen = f"the rate rose to the end, and reached {number(final)} of {number(optimizer.base_rate)}"
        else:
            return None
        return self.diagnose(
            Severity.WARNING,
            "The warm-up is as long as the run",
            step=0,
            confidence=0.85,
            explanation="The model never trains at the rate that was chosen, and the rate never decays.",
            evidence=[Evidence(scheduler.name, seen), *located(optimizer.location, "the optimizer steps here")],
            suggestions=["Warm up for a few percent of the optimizer's steps, of which accumulation leaves fewer."],
        )

    def _jump(self, run: Run, lr: Series) -> Diagnosis | None:
        before = lr.values[:-1] if self.max_jump else np.maximum.accumulate(lr.values[:-1])
        jumps = (np.flatnonzero((before > 0) & (lr.values[1:] > before * (self.max_jump or _LEAST_JUMP))) + 1).tolist()
        if self.max_jump is None:
            later = (each for each in jumps[:_MOST_JUMPS] if each >= _FIRST_POINTS)
            jumps = [each for each in later if self._is_unplanned(run, lr, each, lr.values[each] / before[each - 1])]
        if not jumps:
            return None
        position = jumps[0]
        old, new, last_good = lr.values[position - 1], lr.values[position], int(lr.steps[position - 1])
        return self.diagnose(
            Severity.WARNING,
            f"The learning rate jumped from {number(old)} to {number(new)}",
            step=min(lr.steps[position], advice.step_after(run, last_good) or lr.steps[position]),
            last_good_step=last_good,
            count=len(jumps),
            confidence=0.9,
            explanation="A model that has settled at one rate is thrown off by a far higher one.",
            evidence=[
                Evidence(lr.name, f"{number(old)} at step {last_good}, {number(new)} at step {lr.steps[position]}")
            ],
            suggestions=[
                f"Keep the rate at {number(old)}. If the run was resumed here, restore the scheduler's state too.",
                *advice.roll_back(run, last_good),
            ],
        )

    def _is_unplanned(self, run: Run, lr: Series, position: int, factor: float) -> bool:
        """A warm-up may jump too, from a token rate at which nothing had been learned yet."""
        step, levels = int(lr.steps[position]), run.derive(loss_levels)
        if step <= (run.number("warmup_steps", "num_warmup_steps") or 0):
            return False
        if _may_have_risen_unseen(lr, position, factor):
            return False
        if loss_suffered(run, lr.steps[position - 1], lr.steps[min(position + _HARM_POINTS, len(lr) - 1)]):
            return True
        end = levels.position(step)
        had_learned = end >= _LEARNED_POINTS and levels.start - levels.level(end - _LEARNED_POINTS // 2, end) > _LEARNED
        return factor >= _PLAIN_JUMP and had_learned


def _scheduled(run: Run) -> tuple[OptimizerSteps, Series] | None:
    """The loop's only optimizer, if it has a scheduler, and its rate on the sampled steps."""
    optimizers = run.evidence.all(OptimizerSteps)
    if len(optimizers) != 1 or not optimizers[0].schedulers:
        return None
    unsampled = Series("lr", np.zeros(1, np.int64), np.zeros(1))
    return optimizers[0], reading.sampled_rate(run) or unsampled


def _may_have_risen_unseen(lr: Series, position: int, factor: float) -> bool:
    """Across a gap between samples, a gradual rise looks like a jump."""
    gaps = np.diff(lr.steps[: position + 1])
    if gaps[-1] <= _GAP_RATIO * np.sort(gaps)[int(len(gaps) * _USUAL_GAP_QUANTILE)]:
        return False
    if (np.diff(lr.values[:position]) > 0).any():
        return True
    growth_of_steps = (lr.steps[position] - lr.steps[0] + 1) / (lr.steps[position - 1] - lr.steps[0] + 1)
    return bool(factor <= _WARM_UP_SLACK * growth_of_steps)
