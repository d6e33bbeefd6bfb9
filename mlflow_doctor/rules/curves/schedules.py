"""The findings of lr-anomaly that need the settings of the scheduler, which only the watched loop shows."""

import math

import numpy as np

from mlflow_doctor.analysis.curves.setup import was_stopped
from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.evidence.updates import OptimizerSteps
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.series import Series, trailing
from mlflow_doctor.core.text import counted, number
from mlflow_doctor.rules.loop import reading
from mlflow_doctor.rules.loop.reading import ended_normally, in_its_words

_WHOLE_PLAN = 0.9
"""This share of the planned steps is as good as all of them."""
_FEWEST_STEPS_OF_A_RUN = 50
"""A shorter one is a trial, which need not outlast its warm-up."""
_ON_THE_LINE = 0.1
"""A warm-up that is still going on ends within this share of the line that it began on."""
_BY_THE_EPOCH = ("StepLR", "MultiStepLR", "ExponentialLR")
"""These cut the rate by a factor, and their settings usually count epochs."""
_USED_UP = 0.0101
"""Two cuts to a tenth leave this share of the rate, with room for rounding."""
_FIRST_EPOCHS = 5
"""No schedule is meant to be used up within this many epochs, if those are early in the run."""
_EARLY_SHARE = 1 / 5
"""Early means within this share of the steps."""


def used_up(rule: Detector, run: Run) -> Diagnosis | None:
    """Return the finding for a schedule that counts epochs and is stepped after each batch."""
    scheduled = _scheduled(run)
    if scheduled is None:
        return None
    epochs = run.evidence[LoopCounts].epochs
    if epochs is None:  # Without a DataLoader there are no epochs to compare with, and each step may be one.
        return None
    optimizer, lr = scheduled
    if optimizer.final_rate is not None:  # Few steps of a slow model are sampled, and none of a check's last.
        lr = Series(lr.name, np.append(lr.steps, optimizer.steps), np.append(lr.values, optimizer.final_rate))
    scheduler = optimizer.schedulers[-1]
    calls, steps_then = scheduler.pace
    is_stepped_by_batch = 2 * calls > steps_then
    streak = trailing(lr.values <= _USED_UP * optimizer.base_rate)
    if scheduler.name not in _BY_THE_EPOCH or not is_stepped_by_batch or not 0 < streak < len(lr):
        return None
    step = int(lr.steps[-streak])
    is_in_first_epochs = step <= optimizer.steps * _FIRST_EPOCHS / max(1, epochs)
    is_early = step <= optimizer.steps * _EARLY_SHARE or (was_stopped(run) and step <= _FEWEST_STEPS_OF_A_RUN)
    if not is_in_first_epochs or not is_early:
        return None
    seen = f"took the rate from {number(optimizer.base_rate)} to {number(lr.values[-streak])} by step {step}"
    return rule.diagnose(
        Severity.WARNING,
        f"The {scheduler.name} scheduler is stepped after each batch, and is used up at once",
        step=step,
        confidence=0.9,
        explanation="Its settings probably count epochs. The rest of the run trains at almost no rate.",
        evidence=[Evidence(scheduler.name, seen)],
        suggestions=[_step_by_the_epoch(run)],
        location=scheduler.location or optimizer.location,
    )


def swings(rule: Detector, run: Run) -> Diagnosis | None:
    """Return the finding for a cosine over the run's number of epochs that is stepped after each batch."""
    scheduled = _scheduled(run)
    if scheduled is None:
        return None
    optimizer, _ = scheduled
    scheduler = optimizer.schedulers[-1]
    calls, steps_then = scheduler.pace
    horizon = scheduler.horizon or 0
    if scheduler.name != "CosineAnnealingLR" or 2 * calls <= steps_then or not 0 < horizon < calls:
        return None
    epochs = run.evidence[LoopCounts].epochs
    if epochs is None:
        return None
    # A cosine over the batches of one epoch is a cycle that some choose. One more epoch may be under way.
    fewest_batches = optimizer.steps / (epochs + 1)
    if horizon >= fewest_batches and horizon * epochs <= optimizer.steps:
        return None
    planned_epochs = run.number("epochs", "num_epochs", "max_epochs", "n_epochs", "num_train_epochs")
    if ended_normally(run):
        planned_epochs = planned_epochs or epochs
    if horizon == planned_epochs:
        severity = Severity.WARNING
        explanation = "Its T_max is the number of epochs. Past that many steps the rate rises again."
    elif planned_epochs is None and was_stopped(run) and horizon < fewest_batches:
        severity = Severity.INFO
        explanation = "Past T_max steps the rate rises again, which is a mistake if T_max counts epochs."
    else:
        return None
    return rule.diagnose(
        severity,
        f"The {scheduler.name} scheduler is stepped after each batch, and swings up and down",
        step=horizon,
        confidence=0.85,
        explanation=explanation,
        evidence=[Evidence(scheduler.name, f"T_max is {horizon:,}, in {counted(optimizer.steps, 'optimizer step')}")],
        suggestions=[_step_by_the_epoch(run)],
        location=scheduler.location or optimizer.location,
    )


def all_warm_up(rule: Detector, run: Run) -> Diagnosis | None:
    """Return the finding for a warm-up that takes the whole run.

    Only the loop shows the rate that a warm-up is heading for, which tells it from a search for a rate.
    """
    scheduled = _scheduled(run)
    if scheduled is None:
        return None
    optimizer, lr = scheduled
    scheduler = optimizer.schedulers[-1]
    planned = scheduler.horizon or 0
    warm_up = scheduler.warm_up or 0
    final = optimizer.final_rate or 0
    was_cut_short = warm_up and optimizer.steps < _WHOLE_PLAN * planned
    is_whole_run = optimizer.steps >= _FEWEST_STEPS_OF_A_RUN and not was_cut_short
    if planned >= _FEWEST_STEPS_OF_A_RUN and warm_up >= _WHOLE_PLAN * planned:
        seen = f"its warm-up takes {warm_up:,} steps, and the run {planned:,}"
    elif ended_normally(run) and _is_still_rising(optimizer, lr, final) and is_whole_run:
        seen = f"the rate rose to the end, and reached {number(final)} of {number(optimizer.base_rate)}"
    else:
        return None
    return rule.diagnose(
        Severity.WARNING,
        "The warm-up is as long as the run",
        step=0,
        confidence=0.85,
        explanation="The model never trains at the rate that was chosen, and the rate never decays.",
        evidence=[Evidence(scheduler.name, seen)],
        suggestions=["Warm up for a few percent of the optimizer's steps, of which accumulation leaves fewer."],
        location=scheduler.location or optimizer.location,
    )


def _scheduled(run: Run) -> tuple[OptimizerSteps, Series] | None:
    """Return the loop's only optimizer, if it has a scheduler, and its rate on the sampled steps."""
    optimizers = run.evidence.all(OptimizerSteps)
    if len(optimizers) != 1 or not optimizers[0].schedulers:
        return None
    unsampled = Series("lr", np.zeros(1, np.int64), np.zeros(1))
    return optimizers[0], reading.sampled_rate(run) or unsampled


def _is_still_rising(optimizer: OptimizerSteps, lr: Series, final: float) -> bool:
    """Return whether the rate has only ever risen, and was still on its way up when it ended at `final`."""
    first = lr.values[0]
    latest = lr.values[-1]
    never_fell = (np.diff(lr.values) >= 0).all() and first < latest / 2
    if not never_fell or not latest <= final <= optimizer.base_rate:
        return False
    # A schedule that has passed its peak since the last sample is no longer on the line that it began on.
    slope = (latest - first) / max(1, np.ptp(lr.steps))
    expected = latest + slope * (optimizer.steps - lr.steps[-1])
    return math.isclose(final, expected, rel_tol=_ON_THE_LINE)


def _step_by_the_epoch(run: Run) -> str:
    return in_its_words(
        run,
        "Call scheduler.step() once after each epoch, or give its settings in optimizer steps.",
        trainer="The Trainer steps it after each optimizer step, so give its settings in those.",
        lightning='Return the scheduler with "interval": "epoch", or give its settings in optimizer steps.',
    )
