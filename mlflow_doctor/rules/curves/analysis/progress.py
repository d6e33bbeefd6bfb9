"""Whether the loss has really fallen, and what its staying flat would mean."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.series import median
from mlflow_doctor.rules.curves.analysis.levels import Levels, eval_levels, loss_levels, scatter
from mlflow_doctor.rules.curves.analysis.setup import setup

MIN_GAIN, PATIENCE = 0.04, 400
_SIGMAS = 3.0
_MEDIAN_ERROR = 1.25


@dataclass(frozen=True)
class Fall:
    """From the start to now, as a share of the level: 0.02 is about 2%."""

    gain: float
    error: float
    now: float
    wobble: float
    levelled_off: bool
    """Nearly all of the gain came early. Too low a learning rate gives a straight line instead."""

    @property
    def is_real(self) -> bool:
        return self.gain > _SIGMAS * self.error


def fall_of(levels: Levels, halfway: int | None = None) -> Fall:
    count = len(levels)
    part = max(1, count // 4)
    wobble = levels.scatter_around(count - 100, 100) if count > 200 else scatter(levels.logs())
    now = levels.level(count - part, count)

    def measured(width: int) -> tuple[float, float]:
        spread = wobble * math.sqrt(1 / min(width, 2000) + 1 / min(part, 2000))
        return levels.level(0, width) - now, spread * (_MEDIAN_ERROR if width > 2 else 1)

    # A quick early fall shows only in the first points, and a slow one only in the average of many.
    widths = [width for width in (1, 4, 16, 64, 256) if width < part]
    early = [measured(width) for width in widths]
    gain, error = max(early, key=lambda each: each[0] - _SIGMAS * each[1], default=(0.0, math.inf))
    broad_gain, broad_error = measured(part)
    if gain - _SIGMAS * error < max(0.0, broad_gain - _SIGMAS * broad_error):
        gain, error = broad_gain, broad_error
    middle = count // 2 if halfway is None else halfway
    later = levels.level(middle - part // 2, middle + part // 2 + 1) - now
    return Fall(gain, error, now, wobble, levelled_off=later < gain / 4)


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
    if len(levels) < 3:
        raise NotChecked("too few points")
    halfway = _halfway(run, levels)
    fall = fall_of(levels, halfway and levels.position(halfway))
    chance = known.at_chance(levels.value(fall.now), fall.wobble)
    if fall.is_real and fall.gain >= (min_gain * 0.6 if fall.levelled_off and not chance else min_gain):
        return None
    evals = run.derive(eval_levels)
    eval_fall = fall_of(evals, halfway and evals.position(halfway)) if len(evals) >= 3 else None
    if eval_fall and eval_fall.is_real:
        enough = min_gain / 4 if eval_fall.levelled_off and not chance else min_gain
        if eval_fall.gain >= enough:
            return None
    if fall.gain < -math.log(1.3):
        return None  # it is rising, which is `divergence`
    evident_at = _evident_at(run, levels, fall, patience)
    frozen = len(evals) >= 3 and float(np.ptp(evals.logs())) < 1e-6
    # Per-batch noise of a quarter of the level hides progress, as in diffusion. A flat validation loss does not.
    seen_clearly = (fall.gain + fall.error < 2.5 * min_gain and fall.wobble < 0.25) or frozen
    if not seen_clearly and not (eval_fall and len(evals) >= 5 and eval_fall.gain + eval_fall.error < min_gain):
        raise NotChecked("the loss is too noisy to tell whether it falls")
    is_certain = frozen or chance is not None or not _may_be_at_floor(run, fall, min_gain)
    return Flatness(fall, eval_fall.gain if eval_fall else None, frozen, chance, evident_at, is_certain)


def _may_be_at_floor(run: Run, fall: Fall, min_gain: float) -> bool:
    known, levels, evals = run.derive(setup), run.derive(loss_levels), run.derive(eval_levels)
    first = levels.logs(0, 1)[0]
    learned_at_once = first - fall.now > 6 * min_gain and first >= levels.logs(0, 1000).max()
    began_higher = levels.level(0, 16) - fall.now > max(3 * min_gain, fall.wobble * 0.6)  # two standard errors
    if known.starts_trained or learned_at_once or began_higher:
        return True
    if len(evals) < 3:
        return fall.wobble >= 0.25
    # A fine-tune gains little but steadily. At a rate of a few millionths, so does anything.
    scores = evals.logs()
    inches_on = scores[0] == scores.max() and scores[0] - scores[-2:].mean() > min_gain / 8
    return bool(inches_on and (known.peak_lr or 1) > 5e-6)


def _halfway(run: Run, levels: Levels) -> int | None:
    """The step by which half of all learning rate was spent. A decaying rate bends even a straight line."""
    lr = run.derive(setup).lr
    if len(lr) < 10 or len(levels) < 10:
        return None
    lr = lr[:: 1 + len(lr) // 500]
    spent = np.cumsum(np.abs(lr.values) * np.diff(lr.steps, prepend=lr.steps[0]))
    return min(int(lr.steps[spent.searchsorted(spent[-1] / 2)]), levels.step(-1)) or None


def _evident_at(run: Run, levels: Levels, fall: Fall, patience: int) -> int:
    """The step at which the run had had its chance. Many models sit still for a while before they learn."""
    known = run.derive(setup)
    begun = max(known.warm_until, levels.step(0))
    if begun >= levels.step(-1):
        raise NotChecked("the run has not left warm-up")
    if run.loop and 0 < run.loop.get("steps", 0) < min(PATIENCE / 5, run.loop.get("backwards", 0) / 2):
        raise NotChecked("gradients are accumulated, and the optimizer has taken few steps")
    if known.planned_steps:
        patience = int(min(patience, max(patience / 4, known.planned_steps / 3)))
    if run.finished:
        patience = min(patience, PATIENCE // 5)
    points, evals = levels.points.between(begun), run.series("eval_loss").between(begun)
    if len(points) >= (12 if run.finished else 20) and points.steps[-1] - begun >= patience:
        return int(points.between(begun + patience).steps[0])
    # Steps may be epochs: then each comes with an evaluation. And an unchanging number needs no more patience.
    epochs = run.number("epochs", "num_epochs", "max_epochs", "n_epochs") or 0
    counts_epochs = len(evals) >= len(points) / 2 or (run.finished and abs(epochs - levels.step(-1)) <= 1)
    is_per_epoch = counts_epochs and len(points) >= (8 if run.finished else 25)
    if is_per_epoch or (len(points) >= 30 and median(np.abs(np.diff(points.tail(30).values))) == 0):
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


def improved_since(run: Run, step: float, share: float = 0.05) -> bool:
    """Whether the loss has clearly fallen since this step."""
    levels = run.derive(loss_levels)
    since = Levels(levels.points.between(step), levels.offset)
    if len(since) < 4:
        return False
    fall = fall_of(since)
    return fall.is_real and fall.gain >= share
