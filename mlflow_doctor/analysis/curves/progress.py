"""Whether the loss has really fallen, and what its staying flat would mean."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from mlflow_doctor.analysis.curves.levels import (
    MEDIAN_ERROR,
    MOST_LEVEL_POINTS,
    Levels,
    eval_levels,
    loss_levels,
    scatter,
)
from mlflow_doctor.analysis.curves.setup import setup
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.series import median

MIN_GAIN = 0.04
"""A loss that has fallen by less than this share has not really moved."""
PATIENCE = 400
"""Steps after warm-up for which a running model may sit still before it learns."""
SHORT_PATIENCE = PATIENCE // 5
"""The same for a finished run, which has no later chance. Anything shorter is a smoke test."""
FEWEST_POINTS = 3
"""Fewer points show no trend."""
_SIGMAS = 3.0
"""A fall counts when it is this many standard errors."""
_END_SHARE = 1 / 4
"""The present level is that of this last share of the points."""
_NOISE_POINTS = 200
"""The noise of a longer curve is that of its latest points."""
_START_WIDTHS = (1, 4, 16, 64, 256)
"""A quick early fall shows only in the first points, and a slow one only in the average of many."""
_LATE_GAIN_SHARE = 1 / 4
"""A curve has levelled off when less than this share of its gain came in its second half."""
_LEVELLED_TRAIN_SHARE, _LEVELLED_EVAL_SHARE = 0.6, 1 / 4
"""A curve that fell and levelled off has converged, so this share of `min_gain` will do. Validation has less noise."""
_RISING = math.log(1.3)
"""A loss this far above its start is left to `divergence`."""
_IDENTICAL = 1e-6
"""Evaluations that differ by a smaller share are the same, up to float32 rounding."""
_MOST_HIDDEN_GAIN = 2.5
"""A loss is flat only if its noise cannot hide this many times `min_gain`."""
_NOISY = 0.25
"""Per-batch noise of this share of the level hides progress, as in diffusion."""
_EVALUATIONS_TO_OVERRULE = 5
"""This many flat evaluations settle what a noisy training loss leaves open."""
_AT_ONCE_GAINS, _OPENING_POINTS = 6, 1000
"""A first point that is this many times `min_gain` up, and the highest of the opening, came before quick learning."""
_HIGHER_POINTS, _HIGHER_GAINS, _HIGHER_SIGMAS = 16, 3, 0.6
"""So did first points that are this far up. For 16 points, 0.6 of the noise is two standard errors."""
_STEADY_GAIN_SHARE = 1 / 8
"""A fine-tune may gain only this share of `min_gain`, but it does so steadily."""
_CREEPING_RATE = 5e-6
"""At a rate this low, any model gains a little steadily."""
_FEWEST_RATES, _MOST_RATES = 10, 500
"""The points of the learning rate that are needed, and that are read, to integrate it."""
_SHARE_OF_PLAN, _LEAST_SHARE_OF_PATIENCE = 1 / 3, 1 / 4
"""A short run is judged after a third of its planned steps, but not before a quarter of the patience."""
_POINTS_IF_FINISHED, _POINTS_IF_RUNNING = 12, 20
"""The points after warm-up that are needed to call a loss flat."""
_EPOCHS_IF_FINISHED, _EPOCHS_IF_RUNNING = 8, 25
"""The same where a step is an epoch, in which case no count of steps is asked for."""
_UNCHANGED_POINTS = 30
"""A loss that repeats itself over this many points needs no more patience."""
_CLEAR_GAIN, _POINTS_TO_IMPROVE = 0.05, 4
"""A loss has improved when it has fallen by this share, over at least this many points."""


@dataclass(frozen=True)
class Fall:
    """From the start to now, as a share of the level: 0.02 is about 2%."""

    gain: float
    error: float
    now: float
    noise: float
    levelled_off: bool
    """Nearly all of the gain came early. Too low a learning rate gives a straight line instead."""

    @property
    def is_real(self) -> bool:
        return self.gain > _SIGMAS * self.error


def fall_of(levels: Levels, halfway: int | None = None) -> Fall:
    count = len(levels)
    part = max(1, int(count * _END_SHARE))
    noise = scatter(levels.logs(count - _NOISE_POINTS))
    now = levels.level(count - part, count)

    def measured(width: int) -> tuple[float, float]:
        spread = noise * math.sqrt(1 / min(width, MOST_LEVEL_POINTS) + 1 / min(part, MOST_LEVEL_POINTS))
        return levels.level(0, width) - now, spread * (MEDIAN_ERROR if width > 2 else 1)

    early = [measured(width) for width in _START_WIDTHS if width < part]
    gain, error = max(early, key=lambda each: each[0] - _SIGMAS * each[1], default=(0.0, math.inf))
    broad_gain, broad_error = measured(part)
    if gain - _SIGMAS * error < max(0.0, broad_gain - _SIGMAS * broad_error):
        gain, error = broad_gain, broad_error
    middle = count // 2 if halfway is None else halfway
    later = levels.level(middle - part // 2, middle + part // 2 + 1) - now
    return Fall(gain, error, now, noise, levelled_off=later < gain * _LATE_GAIN_SHARE)


@dataclass(frozen=True)
class Flatness:
    fall: Fall
    eval_gain: float | None
    frozen: bool
    """Every evaluation gave the very same number, so the weights are not changing."""
    chance: int | None
    evident_at: int
    is_certain: bool
    """False where a healthy run could look the same."""


def flatness(run: Run, min_gain: float = MIN_GAIN, patience: int = PATIENCE) -> Flatness | None:
    """None if the run is learning. Raises NotChecked if it is too early to tell."""
    known, levels = run.derive(setup), run.derive(loss_levels)
    known.require_meaningful_level()
    if len(levels) < FEWEST_POINTS:
        raise NotChecked("too few points")
    halfway = _halfway(run, levels)
    fall = fall_of(levels, halfway and levels.position(halfway))
    chance = known.at_chance(levels.value(fall.now), fall.noise)
    if fall.is_real and fall.gain >= (
        min_gain * _LEVELLED_TRAIN_SHARE if fall.levelled_off and not chance else min_gain
    ):
        return None
    evals = run.derive(eval_levels)
    eval_fall = fall_of(evals, halfway and evals.position(halfway)) if len(evals) >= FEWEST_POINTS else None
    if eval_fall and eval_fall.is_real:
        enough = min_gain * _LEVELLED_EVAL_SHARE if eval_fall.levelled_off and not chance else min_gain
        if eval_fall.gain >= enough:
            return None
    if fall.gain < -_RISING:
        return None
    step = evident_at(run, levels, patience)
    frozen = len(evals) >= FEWEST_POINTS and float(np.ptp(evals.logs())) < _IDENTICAL
    is_clearly_flat = fall.gain + fall.error < _MOST_HIDDEN_GAIN * min_gain and fall.noise < _NOISY
    is_eval_flat = eval_fall and len(evals) >= _EVALUATIONS_TO_OVERRULE and eval_fall.gain + eval_fall.error < min_gain
    if not (is_clearly_flat or is_eval_flat or frozen):
        raise NotChecked("the loss is too noisy to tell whether it falls")
    is_certain = frozen or chance is not None or not _may_be_at_floor(run, fall, min_gain)
    return Flatness(fall, eval_fall.gain if eval_fall else None, frozen, chance, step, is_certain)


def _may_be_at_floor(run: Run, fall: Fall, min_gain: float) -> bool:
    known, levels, evals = run.derive(setup), run.derive(loss_levels), run.derive(eval_levels)
    first = levels.logs(0, 1)[0]
    learned_at_once = first - fall.now > _AT_ONCE_GAINS * min_gain and first >= levels.logs(0, _OPENING_POINTS).max()
    began_higher = levels.level(0, _HIGHER_POINTS) - fall.now > max(
        _HIGHER_GAINS * min_gain, _HIGHER_SIGMAS * fall.noise
    )
    if known.starts_trained or learned_at_once or began_higher:
        return True
    if len(evals) < FEWEST_POINTS:
        return fall.noise >= _NOISY
    scores = evals.logs()
    gains_steadily = scores[0] == scores.max() and scores[0] - scores[-2:].mean() > min_gain * _STEADY_GAIN_SHARE
    return bool(gains_steadily and (known.peak_lr or 1) > _CREEPING_RATE)


def _halfway(run: Run, levels: Levels) -> int | None:
    """The step by which half of all learning rate was spent. A decaying rate bends even a straight line."""
    lr = run.derive(setup).lr
    if min(len(lr), len(levels)) < _FEWEST_RATES:
        return None
    lr = lr[:: 1 + len(lr) // _MOST_RATES]
    spent = np.cumsum(np.abs(lr.values) * np.diff(lr.steps, prepend=lr.steps[0]))
    return min(int(lr.steps[spent.searchsorted(spent[-1] / 2)]), levels.step(-1)) or None


def evident_at(run: Run, levels: Levels, patience: int) -> int:
    """The step at which the run had had its chance. Many models sit still for a while before they learn."""
    known = run.derive(setup)
    begun = max(known.warm_until, levels.step(0))
    if begun >= levels.step(-1):
        raise NotChecked("the run has not left warm-up")
    loop = run.evidence.get(LoopCounts)
    if loop and 0 < loop.steps < min(SHORT_PATIENCE, loop.backwards / 2):
        raise NotChecked("gradients are accumulated, and the optimizer has taken few steps")
    if known.planned_steps:
        patience = int(min(patience, max(patience * _LEAST_SHARE_OF_PATIENCE, known.planned_steps * _SHARE_OF_PLAN)))
    if run.finished:
        patience = min(patience, SHORT_PATIENCE)
    points, evals = levels.points.between(begun), (run.series("eval_loss") or run.series("eval_score")).between(begun)
    fewest_points = _POINTS_IF_FINISHED if run.finished else _POINTS_IF_RUNNING
    if len(points) >= fewest_points and points.steps[-1] - begun >= patience:
        return int(points.between(begun + patience).steps[0])
    # Steps that are epochs each come with an evaluation, or end at the planned number of epochs.
    epochs = run.number("epochs", "num_epochs", "max_epochs", "n_epochs") or 0
    counts_epochs = len(evals) >= len(points) / 2 or (run.finished and abs(epochs - levels.step(-1)) <= 1)
    is_per_epoch = counts_epochs and len(points) >= (_EPOCHS_IF_FINISHED if run.finished else _EPOCHS_IF_RUNNING)
    latest = points.tail(_UNCHANGED_POINTS).values
    if is_per_epoch or (len(latest) == _UNCHANGED_POINTS and median(np.abs(np.diff(latest))) == 0):
        return levels.step(-1)
    raise NotChecked("too few steps to tell whether the loss falls")


def usual_flatness(run: Run) -> Flatness | NotChecked | None:
    try:
        return flatness(run)
    except NotChecked as reason:
        return reason.with_traceback(None)


def is_stuck(run: Run) -> bool:
    found = run.derive(usual_flatness)
    return isinstance(found, Flatness) and found.is_certain


def improved_since(run: Run, step: float, share: float = _CLEAR_GAIN) -> bool:
    """Whether the loss has clearly fallen since this step."""
    levels = run.derive(loss_levels)
    since = Levels(levels.points.between(step), levels.offset)
    if len(since) < _POINTS_TO_IMPROVE:
        return False
    fall = fall_of(since)
    return fall.is_real and fall.gain >= share
