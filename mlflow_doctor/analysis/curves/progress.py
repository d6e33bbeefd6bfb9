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
from mlflow_doctor.analysis.curves.measuring import require_training
from mlflow_doctor.analysis.curves.setup import setup
from mlflow_doctor.core.errors import NotChecked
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
_LEVELLED_TRAIN_SHARE = 0.6
"""A curve that fell and levelled off has converged, so this share of `min_gain` will do."""
_LEVELLED_EVAL_SHARE = 1 / 4
"""For validation, which has less noise, this share will do."""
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
_AT_ONCE_GAINS = 6
"""A first point that is this many times `min_gain` up, and the highest of the opening, came before quick learning."""
_OPENING_POINTS = 1000
"""The opening is this many points long."""
_HIGHER_POINTS = 16
"""The level of this many first points tells whether the loss began higher."""
_HIGHER_GAINS = 3
"""That level must be this many times `min_gain` up."""
_HIGHER_SIGMAS = 0.6
"""It must also be up by this share of the noise, which for 16 points is two standard errors."""
_STEADY_GAIN_SHARE = 1 / 8
"""A fine-tune may gain only this share of `min_gain`, but it does so steadily."""
_SMALL_GAIN_SHARE = 1 / 4
"""A real fall of this share of `min_gain` is as much as many a fine-tune gets."""
_CREEPING_RATE = 5e-6
"""At a rate this low, any model gains a little steadily."""
_FEWEST_RATES = 10
"""This many points of the learning rate are needed to integrate it."""
_MOST_RATES = 500
"""No more of them than this are read."""
_SHARE_OF_PLAN = 1 / 3
"""A short run is judged after this share of its planned steps."""
_LEAST_SHARE_OF_PATIENCE = 1 / 4
"""It is not judged before this share of the patience, however."""
_POINTS_IF_FINISHED = 12
"""This many points after warm-up are needed to call a finished run's loss flat."""
_POINTS_IF_RUNNING = 20
"""A running job needs this many."""
_EPOCHS_IF_FINISHED = 8
"""Where a step is an epoch, a finished run needs this many, and no count of steps is asked for."""
_EPOCHS_IF_RUNNING = 25
"""A running job needs this many epochs."""
_UNCHANGED_POINTS = 30
"""A loss that repeats itself over this many points needs no more patience."""
_CLEAR_GAIN = 0.05
"""A loss has improved when it has fallen by this share."""
_POINTS_TO_IMPROVE = 4
"""It must have done so over at least this many points."""


@dataclass(frozen=True)
class Fall:
    """How far a curve has fallen from its start to now, as a share of the level: 0.02 is about 2%."""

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
    """Return how far a curve has fallen. `halfway` is the position that counts as its middle."""
    count = len(levels)
    part = max(1, int(count * _END_SHARE))
    noise = scatter(levels.logs(count - _NOISE_POINTS))
    now = levels.level(count - part, count)

    def measured(width: int) -> tuple[float, float]:
        """Return the gain since the first `width` points, and its standard error."""
        spread = noise * math.sqrt(1 / min(width, MOST_LEVEL_POINTS) + 1 / min(part, MOST_LEVEL_POINTS))
        if width > 2:
            spread *= MEDIAN_ERROR
        return levels.level(0, width) - now, spread

    early = [measured(width) for width in _START_WIDTHS if width < part]
    surest = max(early, key=_sure_gain, default=(0.0, math.inf))
    broad = measured(part)
    if _sure_gain(surest) < max(0.0, _sure_gain(broad)):
        surest = broad
    gain, error = surest

    if halfway is None:
        halfway = count // 2
    late_gain = levels.level(halfway - part // 2, halfway + part // 2 + 1) - now
    return Fall(gain=gain, error=error, now=now, noise=noise, levelled_off=late_gain < gain * _LATE_GAIN_SHARE)


def _sure_gain(measured: tuple[float, float]) -> float:
    """Return the part of a gain that its standard error cannot explain."""
    gain, error = measured
    return gain - _SIGMAS * error


@dataclass(frozen=True)
class Flatness:
    """What is known about a loss that has not really moved."""

    fall: Fall
    eval_gain: float | None
    frozen: bool
    """Every evaluation gave the very same number, so the weights are not changing."""
    chance: int | None
    evident_at: int
    is_certain: bool
    """False where a healthy run could look the same."""
    gains_a_little: bool
    """There is a small gain that is beyond the noise, or a larger one that is within it, as in a fine-tune."""


def flatness(run: Run, min_gain: float = MIN_GAIN, patience: int = PATIENCE) -> Flatness | None:
    """Return how flat the loss is, or None if the run is learning. Raise `NotChecked` if it is too early to tell."""
    known = run.derive(setup)
    levels = run.derive(loss_levels)
    known.require_meaningful_level()
    if len(levels) < FEWEST_POINTS:
        raise NotChecked("too few points")
    halfway = _halfway(run, levels)
    fall = fall_of(levels, halfway and levels.position(halfway))
    chance = known.at_chance(levels.value(fall.now), fall.noise)
    if _shows_learning(fall, min_gain, _LEVELLED_TRAIN_SHARE, is_at_chance=bool(chance)):
        return None

    evals = run.derive(eval_levels)
    eval_gain = None
    is_eval_flat = False
    falls = [fall]
    if len(evals) >= FEWEST_POINTS:
        eval_fall = fall_of(evals, halfway and evals.position(halfway))
        if _shows_learning(eval_fall, min_gain, _LEVELLED_EVAL_SHARE, is_at_chance=bool(chance)):
            return None
        eval_gain = eval_fall.gain
        is_eval_flat = len(evals) >= _EVALUATIONS_TO_OVERRULE and eval_fall.gain + eval_fall.error < min_gain
        falls.append(eval_fall)
    if fall.gain < -_RISING:
        return None

    step = evident_at(run, levels, patience)
    frozen = len(evals) >= FEWEST_POINTS and float(np.ptp(evals.logs())) < _IDENTICAL
    is_clearly_flat = fall.gain + fall.error < _MOST_HIDDEN_GAIN * min_gain and fall.noise < _NOISY
    if not (is_clearly_flat or is_eval_flat or frozen):
        raise NotChecked("the loss is too noisy to tell whether it falls")
    has_small_gain = any(each.is_real and each.gain >= min_gain * _SMALL_GAIN_SHARE for each in falls)
    may_have_gained = fall.gain >= min_gain and not is_eval_flat
    return Flatness(
        fall=fall,
        eval_gain=eval_gain,
        frozen=frozen,
        chance=chance,
        evident_at=step,
        is_certain=frozen or chance is not None or not _may_be_at_floor(run, fall, min_gain),
        gains_a_little=(has_small_gain or may_have_gained) and (known.peak_lr or 1) > _CREEPING_RATE,
    )


def _shows_learning(fall: Fall, min_gain: float, levelled_share: float, is_at_chance: bool) -> bool:
    """Return whether a fall is real and large enough. A curve that has converged needs only a share of `min_gain`."""
    enough = min_gain
    if fall.levelled_off and not is_at_chance:
        enough = min_gain * levelled_share
    return fall.is_real and fall.gain >= enough


def _may_be_at_floor(run: Run, fall: Fall, min_gain: float) -> bool:
    """Return whether the loss may be flat because there is little left to learn."""
    known = run.derive(setup)
    levels = run.derive(loss_levels)
    evals = run.derive(eval_levels)
    first = levels.logs(0, 1)[0]
    learned_at_once = first - fall.now > _AT_ONCE_GAINS * min_gain and first >= levels.logs(0, _OPENING_POINTS).max()
    opening_gain = levels.level(0, _HIGHER_POINTS) - fall.now
    began_higher = opening_gain > max(_HIGHER_GAINS * min_gain, _HIGHER_SIGMAS * fall.noise)
    if known.starts_trained or learned_at_once or began_higher:
        return True
    if len(evals) < FEWEST_POINTS:
        return fall.noise >= _NOISY
    scores = evals.logs()
    gains_steadily = scores[0] == scores.max() and scores[0] - scores[-2:].mean() > min_gain * _STEADY_GAIN_SHARE
    return bool(gains_steadily and (known.peak_lr or 1) > _CREEPING_RATE)


def _halfway(run: Run, levels: Levels) -> int | None:
    """Return the step by which half of all learning rate was spent. A decaying rate bends even a straight line."""
    lr = run.derive(setup).lr
    if min(len(lr), len(levels)) < _FEWEST_RATES:
        return None
    lr = lr[:: 1 + len(lr) // _MOST_RATES]
    spent = np.cumsum(np.abs(lr.values) * np.diff(lr.steps, prepend=lr.steps[0]))
    step = int(lr.steps[spent.searchsorted(spent[-1] / 2)])
    return min(step, levels.step(-1)) or None


def evident_at(run: Run, levels: Levels, patience: int) -> int:
    """Return the step at which the run had had its chance, or raise `NotChecked` if it has not had it yet.

    Many models sit still for a while before they learn.
    """
    begun = max(run.derive(setup).warm_until, levels.step(0))
    if begun >= levels.step(-1):
        raise NotChecked("the run has not left warm-up")
    require_training(run, SHORT_PATIENCE)

    patience = _patience_for(run, patience)
    points = levels.points.between(begun)
    if run.finished:
        fewest_points = _POINTS_IF_FINISHED
        fewest_epochs = _EPOCHS_IF_FINISHED
    else:
        fewest_points = _POINTS_IF_RUNNING
        fewest_epochs = _EPOCHS_IF_RUNNING
    trained_since = max(run.derive(setup).warm_until, _step_before_first_point(levels))
    if len(points) >= fewest_points and points.steps[-1] - trained_since >= patience:
        return int(points.between(trained_since + patience).steps[0])
    if len(points) >= fewest_epochs and _counts_epochs(run, levels, begun):
        return levels.step(-1)
    latest = points.tail(_UNCHANGED_POINTS).values
    if len(latest) == _UNCHANGED_POINTS and median(np.abs(np.diff(latest))) == 0:
        return levels.step(-1)
    raise NotChecked("too few steps to tell whether the loss falls")


def _step_before_first_point(levels: Levels) -> int:
    """Return the step at which training began. A loss that is logged every 10 steps first comes after 10 of them."""
    interval = levels.step(1) - levels.step(0)
    return max(0, levels.step(0) - interval)


def _patience_for(run: Run, patience: int) -> int:
    """Return the patience, shortened for a run that is planned to be short or has finished."""
    planned = run.derive(setup).planned_steps
    if planned:
        patience = int(min(patience, max(patience * _LEAST_SHARE_OF_PATIENCE, planned * _SHARE_OF_PLAN)))
    if run.finished:
        return min(patience, SHORT_PATIENCE)
    return patience


def _counts_epochs(run: Run, levels: Levels, begun: float) -> bool:
    """Return whether the steps are epochs. Those each come with an evaluation, or end at the planned number."""
    evals = run.series("eval_loss") or run.series("eval_score")
    if len(evals.between(begun)) >= len(levels.points.between(begun)) / 2:
        return True
    epochs = run.number("epochs", "num_epochs", "max_epochs", "n_epochs") or 0
    return run.finished and abs(epochs - levels.step(-1)) <= 1


def usual_flatness(run: Run) -> Flatness | NotChecked | None:
    """Return the flatness under the default thresholds. `NotChecked` is returned too, so that it can be cached."""
    try:
        return flatness(run)
    except NotChecked as reason:
        return reason.with_traceback(None)


def is_stuck(run: Run) -> bool:
    """Return whether the loss is flat in a way that no healthy run's is."""
    found = run.derive(usual_flatness)
    return isinstance(found, Flatness) and found.is_certain


def improved_since(run: Run, step: float, share: float = _CLEAR_GAIN) -> bool:
    """Return whether the loss has clearly fallen since this step."""
    levels = run.derive(loss_levels)
    since = Levels(levels.points.between(step), levels.offset)
    if len(since) < _POINTS_TO_IMPROVE:
        return False
    fall = fall_of(since)
    return fall.is_real and fall.gain >= share
