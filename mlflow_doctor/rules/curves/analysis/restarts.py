"""Where one training ends and the next begins, in a run whose steps count on: folds, an ensemble, stages."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from mlflow_doctor.core.run import Run
from mlflow_doctor.core.series import Floats, Series, median
from mlflow_doctor.rules.curves.analysis.levels import Levels, loss_levels, scatter
from mlflow_doctor.rules.curves.analysis.setup import setup
from mlflow_doctor.rules.curves.analysis.signs import declared, hinted

_FEWEST_POINTS = 5
_SMALLEST_JUMP = math.log(1.25)
_PACE = 3
"""A training may learn this many times faster or slower than the one that it repeats."""
_OPENING = 8
"""Points. A spike among the first of a training would have too few before it to be found."""
_MOST_CANDIDATES = 60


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
    if len(levels) <= _FEWEST_POINTS or run.derive(setup).unmoored:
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
        if position not in stated and (_rate_objects(run, *around) or not _lasts(levels, end, position)):
            continue
        likeness = _Likeness.ALIKE
        if position not in stated | hints:
            models = {*spans[:1], (begun, end)}  # the first training, and the latest
            likeness = max((_likeness(levels, *span, position) for span in models), key=lambda each: each.value)
            if likeness is _Likeness.UNLIKE or _went_on(run, *around):
                continue
        is_pending = likeness is _Likeness.SO_FAR
        if is_pending and run.finished:
            continue
        found.append(Restart(levels.step(end - 1), levels.step(position), position in stated, is_pending))
        spans.append((begun, end))
        begun = position
    return found


def _returns_to_start(levels: Levels) -> list[int]:
    """A cheap sieve: points near the first loss that follow points far below it."""
    values, heights = levels.points.values, levels.stretches
    start = max(levels.start, float(heights[0]))
    if start - heights.min() < _SMALLEST_JUMP:
        return []
    first, lowest = levels.value(start), levels.value(float(heights.min()))
    # Logged sparsely, a new training is well on its way at its first point.
    line = min(lowest + 0.6 * (first - lowest), max(float(values[1]), lowest + 0.3 * (first - lowest)))
    high = values >= line
    found = np.flatnonzero(high[_FEWEST_POINTS:] & ~high[_FEWEST_POINTS - 1 : -1]) + _FEWEST_POINTS
    # In a noisy curve such points are many. Few have low points before them and a second high one after.
    before = high[np.maximum(found[:, None] - np.arange(2, 12), 0)].sum(1)
    after = values[np.minimum(found[:, None] + np.arange(1, 3), len(values) - 1)].mean(1)
    likely = ((before <= 5) | (found < 20)) & (after >= lowest + (line - lowest) / 4)
    found = found[likely][np.argsort(-np.minimum(after[likely], first), kind="stable")[:_MOST_CANDIDATES]]
    return [int(position) for position in found]


def _jumps_at(levels: Levels, begun: int, position: int) -> bool:
    """Whether the loss leaves a settled level at once. An instability builds up over several points."""
    before = levels.logs(max(begun, position - 30), position - 1)
    settled, after = median(before[-10:]), levels.logs(position, position + 8)
    if after[0] - settled < max(_SMALLEST_JUMP, median(after) - settled) / 2:
        return False  # the jump comes later, if at all
    wobble = scatter(before)
    rises = np.cumsum(after - settled) / np.arange(1, len(after) + 1)
    if not (rises >= np.maximum(_SMALLEST_JUMP, 3.5 * wobble / np.sqrt(np.arange(1, len(after) + 1)))).any():
        return False
    run_up = levels.logs(position - 4, position)
    if (np.diff(run_up) > 0).all() and run_up[-2] - run_up[0] > (after[0] - run_up[-2]) / 2:
        return False
    return median(before[-2:]) - settled < max(2.5 * wobble, (after[0] - settled) / 5)


def _lasts(levels: Levels, end: int, position: int) -> bool:
    """A bad batch is gone by the next point."""
    return bool(levels.logs(position, position + 2).min() - levels.level(end - 10, end) >= _SMALLEST_JUMP)


def _end_before(levels: Levels, begun: int, position: int) -> int:
    """A mean over a window may straddle two trainings. Such a point belongs to neither."""
    *before, last, new = levels.logs(max(begun, position - 6), position + 1).tolist()
    settled = median(np.array(before))
    return position - (last - settled > (new - settled) / 10)


def _likeness(levels: Levels, first: int, end: int, position: int) -> _Likeness:
    """Whether the loss from `position` on begins where the training from `first` to `end` did, and falls as it did."""
    old = levels.logs(first, end)
    new = levels.logs(position, position + _PACE * len(old))
    # In a few points, a steep fall cannot be told from noise, unless they also go up.
    wobble = scatter(old[:30]) if len(old) >= 12 or (np.diff(old[:4]) > 0).any() else 0.0
    width = int(min(1 + (wobble / 0.07) ** 2, 15, 1 + len(old) // 20))
    old, new = _smooth(old, width), _smooth(new, width)
    start, floor = float(old[0]), levels.level(end - max(2, (end - first) // 10), end)
    if start - floor < max(_SMALLEST_JUMP, 3 * wobble / math.sqrt(width)):
        return _Likeness.UNLIKE
    # Another initialisation and other batches give another first loss, and a sparse log catches it sooner or later.
    doubt = min(max(0.1, (start - floor) / 6), 0.4) + 3 * wobble / math.sqrt(min(width, len(levels) - position))
    is_sparse = levels.step(first + 1) - levels.step(first) > 1
    first_fall = max(0.0, start - float(old[1])) * is_sparse
    if not -doubt - first_fall <= new[0] - start <= doubt + min(first_fall, math.log(2)):
        return _Likeness.UNLIKE
    if new[0] < (start + floor) / 2 or new[:_OPENING].max() > max(old[:_OPENING].max(), new[0]) + doubt:
        return _Likeness.UNLIKE
    likeness = _Likeness.SO_FAR
    for share in (0.3, 0.6):
        line = floor + math.log1p((1 - share) * math.expm1(min(start - floor, 700)))
        took, takes = _points_above(old, line), _points_above(new, line)
        if takes > _PACE * took + 1:
            return _Likeness.UNLIKE
        if new[: takes + 1].max() > max(old[: took + 1].max(), new[0]) + doubt:
            return _Likeness.UNLIKE
        if takes == len(new):
            return likeness
        if takes + is_sparse < took / _PACE:  # healed, not learned afresh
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


def _rate_objects(run: Run, since: int, until: int) -> bool:
    """Whether the rate reached a new high at the jump, which may be its cause."""
    return _exceeds_past(run.derive(setup).lr, since, until, 1.5)


def _went_on(run: Run, since: int, until: int) -> bool:
    """Whether this is still the old training: the gradient blew up, or a decayed rate stayed where it was."""
    lr = run.derive(setup).lr
    old, new = lr.at(since), lr.between(until).head(1).values
    if len(new) and old < lr.between(-math.inf, since).values.max(initial=0) * 0.9 and old / 2 < new[0] <= old:
        return True
    return _exceeds_past(run.series("grad_norm").finite(), since, until, 3)


def _exceeds_past(series: Series, since: int, until: int, factor: float) -> bool:
    before, around = series.between(-math.inf, since - 1).values, series.between(since, until).values
    return bool(len(before) and len(around) and around.max() > factor * before.max())
