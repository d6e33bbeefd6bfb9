"""Where one training ends and the next begins, in a run whose steps count on: folds, an ensemble, stages."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from mlflow_doctor.analysis.curves.levels import Levels, factor, loss_levels, scatter
from mlflow_doctor.analysis.curves.markers import declared, hinted
from mlflow_doctor.analysis.curves.setup import setup
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.series import Floats, Series, median

_FEWEST_POINTS = 5
"""A shorter training cannot be told from a spike."""
_SMALLEST_JUMP = math.log(1.25)
"""A training that ends closer than this to its start gives the next no jump to be seen by."""
_PACE = 3
"""A training may learn this many times faster or slower than the one that it repeats."""
_OPENING = 8
"""Points. A spike among the first of a training would have too few before it to be found."""
_SETTLED_POINTS, _NOISE_POINTS = 10, 30
"""The points from which a training's last level, and its noise, are taken."""

_MOST_CANDIDATES = 60
"""Only this many jumps are examined closely, which bounds the cost."""
_HIGH_SHARE, _SPARSE_HIGH_SHARE = 0.6, 0.3
"""A candidate is this far back up to the first loss. In a sparse log it may be as low as the second point."""
_STILL_HIGH_SHARE, _POINTS_AFTER = 1 / 4, 2
"""The points after a candidate keep this share of that height."""

_JUMP_SIGMAS = 3.5
"""The mean rise after a jump must be this many standard errors."""
_RUN_UP_POINTS = 4
"""A loss that rose over this many points before the jump was becoming unstable."""
_CALM_SIGMAS, _CALM_SHARE = 2.5, 1 / 5
"""Just before the jump, the loss is within this much noise, or this share of the jump, of its level."""
_STRADDLE_POINTS, _STRADDLE_SHARE = 6, 1 / 10
"""A last point that is this share of the jump above those before it mixes two trainings."""

_POINTS_FOR_NOISE, _FIRST_POINTS = 12, 4
"""In fewer points a steep fall cannot be told from noise, unless the first ones also go up."""
_TARGET_NOISE, _WIDEST_MEAN, _POINTS_PER_WIDTH = 0.07, 15, 20
"""Curves are compared after averaging down to this noise, but not over so many points that their shape is lost."""
_LEVEL_SIGMAS = 3
"""Two levels differ when they are this many standard errors apart."""
_START_SHARE, _LEAST_START_GAP, _MOST_START_GAP = 1 / 6, 0.1, 0.4
"""Another initialisation moves the first loss by this share of the whole fall, within these bounds."""
_MOST_MISSED_FALL = math.log(2)
"""In a sparse log, a new training may be caught this much higher than the first was."""
_MILESTONES = (0.3, 0.6)
"""The two trainings are timed to these shares of the first one's fall."""
_END_SHARE = 1 / 10
"""A training's floor is the level of this last share of its points."""

_NEW_HIGH_RATE, _NEW_HIGH_NORM = 1.5, 3
"""A rate or a gradient norm this many times its earlier peak explains a jump without a new training."""
_DECAYED = 0.9
"""A rate below this share of its peak has decayed, and a new training would raise it again."""


@dataclass(frozen=True)
class Restart:
    ended_at: int
    """The last step that surely belongs to the training before."""
    step: int
    is_declared: bool
    """A metric such as `fold` says so. Any other restart is our inference."""
    is_pending: bool = False
    """It looks like one so far, but has yet to learn again."""


class _Likeness(Enum):
    UNLIKE = auto()
    SO_FAR = auto()
    ALIKE = auto()


def restarts(run: Run) -> list[Restart]:
    levels = run.derive(loss_levels)
    if len(levels) <= _FEWEST_POINTS or run.derive(setup).meaningless_level:
        return []
    stated, hints = declared(run), hinted(run)
    found: list[Restart] = []
    spans: list[tuple[int, int]] = []
    begun = 0
    for position in sorted({*stated, *hints, *_returns_to_start(levels)}):
        if position - begun < _FEWEST_POINTS or not _jumps_at(levels, begun, position):
            continue
        end = _end_before(levels, begun, position)
        around = levels.step(max(0, end - 2)), levels.step(min(position + 1, len(levels) - 1))
        if position not in stated and (_rate_reached_new_high(run, *around) or not _lasts(levels, end, position)):
            continue
        likeness = _Likeness.ALIKE
        if position not in stated | hints:
            models = {*spans[:1], (begun, end)}  # the first training, and the latest
            likeness = max((_likeness(levels, *span, position) for span in models), key=lambda each: each.value)
            if likeness is _Likeness.UNLIKE or _old_training_went_on(run, *around):
                continue
        is_pending = likeness is _Likeness.SO_FAR
        if is_pending and run.finished:
            continue
        found.append(Restart(levels.step(end - 1), levels.step(position), position in stated, is_pending))
        spans.append((begun, end))
        begun = position
    return found


def _returns_to_start(levels: Levels) -> list[int]:
    """The candidates, found cheaply: points near the first loss that follow points far below it."""
    values, heights = levels.points.values, levels.stretches
    start = max(levels.start, float(heights[0]))
    if start - heights.min() < _SMALLEST_JUMP:
        return []
    first, lowest = levels.value(start), levels.value(float(heights.min()))
    fall = first - lowest
    line = min(lowest + _HIGH_SHARE * fall, max(float(values[1]), lowest + _SPARSE_HIGH_SHARE * fall))
    high = values >= line
    found = np.flatnonzero(high[_FEWEST_POINTS:] & ~high[_FEWEST_POINTS - 1 : -1]) + _FEWEST_POINTS
    # In a noisy curve such points are many. Few have low points before them and a second high one after.
    before = high[np.maximum(found[:, None] - np.arange(2, 2 + _SETTLED_POINTS), 0)].sum(1)
    after = values[np.minimum(found[:, None] + np.arange(1, 1 + _POINTS_AFTER), len(values) - 1)].mean(1)
    was_low = (before <= _SETTLED_POINTS / 2) | (found < 2 * _SETTLED_POINTS)
    likely = was_low & (after >= lowest + (line - lowest) * _STILL_HIGH_SHARE)
    found = found[likely][np.argsort(-np.minimum(after[likely], first), kind="stable")[:_MOST_CANDIDATES]]
    return [int(position) for position in found]


def _jumps_at(levels: Levels, begun: int, position: int) -> bool:
    """Whether the loss leaves a settled level at once. An instability builds up over several points."""
    before = levels.logs(max(begun, position - _NOISE_POINTS), position - 1)
    settled, after = median(before[-_SETTLED_POINTS:]), levels.logs(position, position + _OPENING)
    if after[0] - settled < max(_SMALLEST_JUMP, median(after) - settled) / 2:
        return False  # the jump comes later, if at all
    noise = scatter(before)
    rises = np.cumsum(after - settled) / np.arange(1, len(after) + 1)
    if not (rises >= np.maximum(_SMALLEST_JUMP, _JUMP_SIGMAS * noise / np.sqrt(np.arange(1, len(after) + 1)))).any():
        return False
    run_up = levels.logs(position - _RUN_UP_POINTS, position)
    if (np.diff(run_up) > 0).all() and run_up[-2] - run_up[0] > (after[0] - run_up[-2]) / 2:
        return False
    return median(before[-2:]) - settled < max(_CALM_SIGMAS * noise, (after[0] - settled) * _CALM_SHARE)


def _lasts(levels: Levels, end: int, position: int) -> bool:
    """A bad batch is gone by the next point."""
    return bool(levels.logs(position, position + 2).min() - levels.level(end - _SETTLED_POINTS, end) >= _SMALLEST_JUMP)


def _end_before(levels: Levels, begun: int, position: int) -> int:
    """A mean over a window may straddle two trainings. Such a point belongs to neither."""
    *before, last, new = levels.logs(max(begun, position - _STRADDLE_POINTS), position + 1).tolist()
    settled = median(np.array(before))
    return position - (last - settled > (new - settled) * _STRADDLE_SHARE)


def _likeness(levels: Levels, first: int, end: int, position: int) -> _Likeness:
    """Whether the loss from `position` on begins where the training from `first` to `end` did, and falls as it did."""
    old = levels.logs(first, end)
    new = levels.logs(position, position + _PACE * len(old))
    shows_noise = len(old) >= _POINTS_FOR_NOISE or (np.diff(old[:_FIRST_POINTS]) > 0).any()
    noise = scatter(old[:_NOISE_POINTS]) if shows_noise else 0.0
    width = int(min(1 + (noise / _TARGET_NOISE) ** 2, _WIDEST_MEAN, 1 + len(old) // _POINTS_PER_WIDTH))
    old, new = _smooth(old, width), _smooth(new, width)
    start, floor = float(old[0]), levels.level(end - max(2, int((end - first) * _END_SHARE)), end)
    if start - floor < max(_SMALLEST_JUMP, _LEVEL_SIGMAS * noise / math.sqrt(width)):
        return _Likeness.UNLIKE
    # Another initialisation and other batches give another first loss, and a sparse log catches it sooner or later.
    tolerance = min(max(_LEAST_START_GAP, (start - floor) * _START_SHARE), _MOST_START_GAP)
    tolerance += _LEVEL_SIGMAS * noise / math.sqrt(min(width, len(levels) - position))
    is_sparse = levels.step(first + 1) - levels.step(first) > 1
    first_fall = max(0.0, start - float(old[1])) * is_sparse
    if not -tolerance - first_fall <= new[0] - start <= tolerance + min(first_fall, _MOST_MISSED_FALL):
        return _Likeness.UNLIKE
    if new[0] < (start + floor) / 2 or new[:_OPENING].max() > max(old[:_OPENING].max(), new[0]) + tolerance:
        return _Likeness.UNLIKE
    likeness = _Likeness.SO_FAR
    for share in _MILESTONES:
        line = floor + math.log1p((1 - share) * (factor(start - floor) - 1))
        took, takes = _points_above(old, line), _points_above(new, line)
        if takes > _PACE * took + 1:
            return _Likeness.UNLIKE
        if new[: takes + 1].max() > max(old[: took + 1].max(), new[0]) + tolerance:
            return _Likeness.UNLIKE
        if takes == len(new):
            return likeness
        if takes + is_sparse < took / _PACE:  # a model that recovers falls faster than a new one
            return _Likeness.UNLIKE
        likeness = _Likeness.ALIKE
    return likeness


def _smooth(logs: Floats, width: int) -> Floats:
    """The mean of each point and those after it."""
    width = min(width, len(logs))
    return np.convolve(logs, np.ones(width) / width, "valid")


def _points_above(logs: Floats, line: float) -> int:
    below = logs < line
    return int(below.argmax()) if below.any() else len(logs)


def _rate_reached_new_high(run: Run, since: int, until: int) -> bool:
    """Whether the rate reached a new high at the jump, which may be its cause."""
    return _exceeds_past(run.derive(setup).lr, since, until, _NEW_HIGH_RATE)


def _old_training_went_on(run: Run, since: int, until: int) -> bool:
    """Whether this is still the old training: the gradient blew up, or a decayed rate stayed where it was."""
    lr = run.derive(setup).lr
    old, new = lr.at(since), lr.between(until).head(1).values
    if len(new) and old < lr.between(-math.inf, since).values.max(initial=0) * _DECAYED and old / 2 < new[0] <= old:
        return True
    return _exceeds_past(run.series("grad_norm").finite(), since, until, _NEW_HIGH_NORM)


def _exceeds_past(series: Series, since: int, until: int, ratio: float) -> bool:
    before, around = series.between(-math.inf, since - 1).values, series.between(since, until).values
    return bool(len(before) and len(around) and around.max() > ratio * before.max())
