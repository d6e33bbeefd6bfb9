"""Where one training ends and the next begins, in a run whose steps count on: folds, an ensemble, stages.

The loss must jump, and one of these signs must agree:

- `epoch` begins again, or `fold`, `member`, `stage`, `phase`, `round`, `task` or `trial` takes a new value.
- One optimizer takes over from another, a new term of the loss is logged, or a steady rate is cut at that very step.
- The loss is back at its first value in one step, and falls at about its first pace. This does not count if the
  gradient bursts or has grown and stayed large, the rate reaches a new high, or a decayed rate stays low.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from mlflow_doctor.analysis.curves.harder_task import harder_tasks
from mlflow_doctor.analysis.curves.levels import Levels, factor, loss_levels, scatter
from mlflow_doctor.analysis.curves.markers import declared, hinted
from mlflow_doctor.analysis.curves.setup import setup
from mlflow_doctor.analysis.curves.stages import SHORTEST_STAGE, may_be_routine, stages
from mlflow_doctor.core.evidence.stages import ObjectiveChange
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.series import Floats, Series, median

_FEWEST_POINTS = 5
"""A shorter training cannot be told from a spike."""
_SMALLEST_JUMP = math.log(1.25)
"""A training that ends closer than this to its start gives the next no jump to be seen by."""
_PACE = 3
"""A training may learn this many times faster or slower than the one that it repeats."""
_OPENING = 8
"""A training's opening is this many points. A spike among them would have too few before it to be found."""
_SETTLED_POINTS = 10
"""A training's last level is taken from this many points."""
_NOISE_POINTS = 30
"""Its noise is taken from this many."""

_MOST_CANDIDATES = 60
"""Only this many jumps are examined closely, which bounds the cost."""
_HIGH_SHARE = 0.6
"""A candidate is this share of the way back up to the first loss."""
_SPARSE_HIGH_SHARE = 0.3
"""In a sparse log it may be as low as the second point, down to this share."""
_STILL_HIGH_SHARE = 1 / 4
"""The points after a candidate keep this share of that height."""
_POINTS_AFTER = 2
"""This many of them are read."""

_JUMP_SIGMAS = 3.5
"""The mean rise after a jump must be this many standard errors."""
_RUN_UP_POINTS = 4
"""A loss that rose over this many points before the jump was becoming unstable."""
_CALM_SIGMAS = 2.5
"""Just before the jump, the loss is calm if it is within this many times its noise of its level."""
_CALM_SHARE = 1 / 5
"""It is also calm if it is within this share of the jump."""
_STRADDLE_SHARE = 1 / 10
"""A last point that is this share of the jump above those before it mixes two trainings."""
_STRADDLE_POINTS = 6
"""This many points before the jump are read to tell."""

_POINTS_FOR_NOISE = 12
"""In fewer points a steep fall cannot be told from noise, unless the first ones also go up."""
_FIRST_POINTS = 4
"""The number of those first points."""
_TARGET_NOISE = 0.07
"""Curves are compared after averaging down to this noise."""
_WIDEST_MEAN = 15
"""They are averaged over this many points at most, so that their shape is not lost."""
_POINTS_PER_WIDTH = 20
"""For the same reason, a mean takes one more point only for each this many of the training."""
_LEVEL_SIGMAS = 3
"""Two levels differ when they are this many standard errors apart."""
_START_SHARE = 1 / 6
"""Another initialisation moves the first loss by this share of the whole fall."""
_LEAST_START_GAP = 0.1
"""This much is always allowed for it."""
_MOST_START_GAP = 0.4
"""No more than this is allowed for it."""
_MOST_MISSED_FALL = math.log(2)
"""In a sparse log, a new training may be caught this much higher than the first was."""
_MILESTONES = (0.3, 0.6)
"""The two trainings are timed to these shares of the first one's fall."""
_END_SHARE = 1 / 10
"""A training's floor is the level of this last share of its points."""

_NEW_HIGH_RATE = 1.5
"""A rate this many times its earlier peak explains a jump without a new training."""
_NEW_HIGH_NORM = 3
"""So does a gradient norm this many times its earlier peak."""
_DECAYED = 0.9
"""A rate below this share of its peak has decayed, and a new training would raise it again."""


@dataclass(frozen=True)
class Restart:
    """The place at which a new training begins."""

    ended_at: int
    """The last step that surely belongs to the training before."""
    step: int
    is_declared: bool
    """A metric such as `fold` says so. Any other restart is our inference."""
    is_pending: bool = False
    """It looks like one so far, but has yet to learn again."""
    change: ObjectiveChange | None = None
    """What the watched loop began to do differently there."""


class _Likeness(Enum):
    """How much the loss after a jump resembles an earlier training, from least to most."""

    UNLIKE = auto()
    SO_FAR = auto()
    ALIKE = auto()


def restarts(run: Run) -> list[Restart]:
    """Return each place at which a new training begins, earliest first."""
    levels = run.derive(loss_levels)
    if len(levels) <= SHORTEST_STAGE or run.derive(setup).meaningless_level:
        return []
    stated = declared(run)
    marked = stated | hinted(run)
    changes = run.derive(stages)
    was_validated = harder_tasks(run)
    harder = was_validated.keys() - marked - changes.keys()
    found: list[Restart] = []
    spans: list[tuple[int, int]] = []
    begun = 0
    for position in sorted({*marked, *changes, *harder, *_returns_to_start(levels)}):
        is_seen_in_loop = position in changes and position - begun >= SHORTEST_STAGE
        if not is_seen_in_loop and (position - begun < _FEWEST_POINTS or not _jumps_at(levels, begun, position)):
            continue
        end = _end_before(levels, begun, position)
        since = levels.step(max(0, end - 2))
        until = levels.step(min(position + 1, len(levels) - 1))
        is_known = is_seen_in_loop or position in stated
        if not is_known and (_rate_reached_new_high(run, since, until) or not _lasts(levels, end, position)):
            continue
        is_routine = is_seen_in_loop and position not in marked and may_be_routine(changes[position])
        # A larger weight or a harder task makes the gradient larger too, and validation is the better judge of harm.
        is_unvalidated = position in harder and not was_validated[position]
        may_be_a_blow_up = (is_routine and "weights" not in changes[position].parts) or is_unvalidated
        if may_be_a_blow_up and (_blew_up(run, levels, position, since, until) or not _lasts(levels, end, position)):
            continue
        likeness = _Likeness.ALIKE
        if not is_known and position not in marked | harder:
            first_and_latest = {*spans[:1], (begun, end)}
            likeness = _best_likeness(levels, first_and_latest, position)
            if likeness is _Likeness.UNLIKE or _old_training_went_on(run, since, until):
                continue
            if _gradient_stayed_large(run, levels, position):
                continue
        is_pending = likeness is _Likeness.SO_FAR
        if is_pending and run.finished:
            continue
        restart = Restart(
            ended_at=levels.step(end - 1),
            step=levels.step(position),
            is_declared=position in stated,
            is_pending=is_pending,
            change=changes.get(position),
        )
        found.append(restart)
        spans.append((begun, end))
        begun = position
    return found


def _returns_to_start(levels: Levels) -> list[int]:
    """Return the candidates, found cheaply: points near the first loss that follow points far below it."""
    values = levels.points.values
    heights = levels.stretches
    start = max(levels.start, float(heights[0]))
    if start - heights.min() < _SMALLEST_JUMP:
        return []
    first = levels.value(start)
    lowest = levels.value(float(heights.min()))
    fall = first - lowest
    sparse_line = max(float(values[1]), lowest + _SPARSE_HIGH_SHARE * fall)
    line = min(lowest + _HIGH_SHARE * fall, sparse_line)
    is_high = values >= line
    found = np.flatnonzero(is_high[_FEWEST_POINTS:] & ~is_high[_FEWEST_POINTS - 1 : -1]) + _FEWEST_POINTS

    # In a noisy curve such points are many. Few have low points before them and a second high one after.
    before = np.maximum(found[:, None] - np.arange(2, 2 + _SETTLED_POINTS), 0)
    was_low = (is_high[before].sum(1) <= _SETTLED_POINTS / 2) | (found < 2 * _SETTLED_POINTS)
    after = np.minimum(found[:, None] + np.arange(1, 1 + _POINTS_AFTER), len(values) - 1)
    mean_after = values[after].mean(1)
    stays_high = mean_after >= lowest + (line - lowest) * _STILL_HIGH_SHARE
    is_likely = was_low & stays_high
    highest_first = np.argsort(-np.minimum(mean_after[is_likely], first), kind="stable")
    return [int(position) for position in found[is_likely][highest_first[:_MOST_CANDIDATES]]]


def _jumps_at(levels: Levels, begun: int, position: int) -> bool:
    """Return whether the loss leaves a settled level at once. An instability builds up over several points."""
    before = levels.logs(max(begun, position - _NOISE_POINTS), position - 1)
    settled = median(before[-_SETTLED_POINTS:])
    after = levels.logs(position, position + _OPENING)
    jump = after[0] - settled
    if jump < max(_SMALLEST_JUMP, median(after) - settled) / 2:
        return False  # The jump comes later, if at all.

    noise = scatter(before)
    counts = np.arange(1, len(after) + 1)
    mean_rises = np.cumsum(after - settled) / counts
    needed = np.maximum(_SMALLEST_JUMP, _JUMP_SIGMAS * noise / np.sqrt(counts))
    if not (mean_rises >= needed).any():
        return False

    run_up = levels.logs(position - _RUN_UP_POINTS, position)
    was_building_up = (np.diff(run_up) > 0).all() and run_up[-2] - run_up[0] > (after[0] - run_up[-2]) / 2
    if was_building_up:
        return False
    return median(before[-2:]) - settled < max(_CALM_SIGMAS * noise, jump * _CALM_SHARE)


def _lasts(levels: Levels, end: int, position: int) -> bool:
    """Return whether the jump is still there at the next point, by which a bad batch is gone."""
    settled = levels.level(end - _SETTLED_POINTS, end)
    return bool(levels.logs(position, position + 2).min() - settled >= _SMALLEST_JUMP)


def _end_before(levels: Levels, begun: int, position: int) -> int:
    """Return the position at which the training before a jump ends.

    A mean over a window may straddle two trainings. Such a point belongs to neither.
    """
    *before, last, new = levels.logs(max(begun, position - _STRADDLE_POINTS), position + 1).tolist()
    settled = median(np.array(before))
    last_straddles = last - settled > (new - settled) * _STRADDLE_SHARE
    if last_straddles:
        return position - 1
    return position


def _best_likeness(levels: Levels, trainings: set[tuple[int, int]], position: int) -> _Likeness:
    found = [_likeness(levels, first, end, position) for first, end in trainings]
    return max(found, key=lambda each: each.value)


def _likeness(levels: Levels, first: int, end: int, position: int) -> _Likeness:
    """Return whether the loss from `position` on begins and falls as the training from `first` to `end` did."""
    old = levels.logs(first, end)
    new = levels.logs(position, position + _PACE * len(old))
    noise = _opening_noise(old)
    width = int(min(1 + (noise / _TARGET_NOISE) ** 2, _WIDEST_MEAN, 1 + len(old) // _POINTS_PER_WIDTH))
    old = _smooth(old, width)
    new = _smooth(new, width)
    start = float(old[0])
    floor = levels.level(end - max(2, int((end - first) * _END_SHARE)), end)
    if start - floor < max(_SMALLEST_JUMP, _LEVEL_SIGMAS * noise / math.sqrt(width)):
        return _Likeness.UNLIKE

    # Another initialisation and other batches give another first loss, and a sparse log catches it sooner or later.
    tolerance = min(max(_LEAST_START_GAP, (start - floor) * _START_SHARE), _MOST_START_GAP)
    tolerance += _LEVEL_SIGMAS * noise / math.sqrt(min(width, len(levels) - position))
    is_sparse = levels.step(first + 1) - levels.step(first) > 1
    first_fall = 0.0
    if is_sparse:
        first_fall = max(0.0, start - float(old[1]))
    begins_alike = -tolerance - first_fall <= new[0] - start <= tolerance + min(first_fall, _MOST_MISSED_FALL)
    if not begins_alike or new[0] < (start + floor) / 2:
        return _Likeness.UNLIKE
    if _overshoots(new[:_OPENING], old[:_OPENING], tolerance):
        return _Likeness.UNLIKE
    return _likeness_of_pace(old, new, floor=floor, tolerance=tolerance, is_sparse=is_sparse)


def _likeness_of_pace(old: Floats, new: Floats, floor: float, tolerance: float, is_sparse: bool) -> _Likeness:
    """Return whether the new curve reaches each milestone of the old one's fall in about the same time."""
    fall = factor(float(old[0]) - floor) - 1
    slack = 1 if is_sparse else 0
    likeness = _Likeness.SO_FAR
    for share in _MILESTONES:
        line = floor + math.log1p((1 - share) * fall)
        took = _points_above(old, line)
        takes = _points_above(new, line)
        if takes > _PACE * took + 1:
            return _Likeness.UNLIKE
        if _overshoots(new[: takes + 1], old[: took + 1], tolerance):
            return _Likeness.UNLIKE
        if takes == len(new):
            return likeness
        if takes + slack < took / _PACE:  # A model that recovers falls faster than a new one.
            return _Likeness.UNLIKE
        likeness = _Likeness.ALIKE
    return likeness


def _overshoots(new: Floats, old: Floats, tolerance: float) -> bool:
    """Return whether the new curve goes clearly above both its own first point and all of the old curve."""
    return bool(new.max() > max(old.max(), new[0]) + tolerance)


def _opening_noise(logs: Floats) -> float:
    shows_noise = len(logs) >= _POINTS_FOR_NOISE or (np.diff(logs[:_FIRST_POINTS]) > 0).any()
    if shows_noise:
        return scatter(logs[:_NOISE_POINTS])
    return 0.0


def _smooth(logs: Floats, width: int) -> Floats:
    """Return the mean of each point and those after it."""
    width = min(width, len(logs))
    return np.convolve(logs, np.ones(width) / width, "valid")


def _points_above(logs: Floats, line: float) -> int:
    """Return how many points come before the first one below the line."""
    is_below = logs < line
    if is_below.any():
        return int(is_below.argmax())
    return len(logs)


def _rate_reached_new_high(run: Run, since: int, until: int) -> bool:
    """Return whether the rate reached a new high at the jump, which may be its cause."""
    return _exceeds_past(run.derive(setup).lr, since, until, _NEW_HIGH_RATE)


def _blew_up(run: Run, levels: Levels, position: int, since: int, until: int) -> bool:
    """Return whether the rate or the gradient went far beyond anything before, as no routine change makes it."""
    if _rate_reached_new_high(run, since, until) or _gradient_reached_new_high(run, since, until):
        return True
    return _gradient_stayed_large(run, levels, position)


def _old_training_went_on(run: Run, since: int, until: int) -> bool:
    """Return whether this is still the old training: a decayed rate stayed where it was, or the gradient blew up."""
    return _stayed_decayed(run.derive(setup).lr, since, until) or _gradient_reached_new_high(run, since, until)


def _gradient_reached_new_high(run: Run, since: int, until: int) -> bool:
    return _exceeds_past(run.series("grad_norm").finite(), since, until, _NEW_HIGH_NORM)


def _gradient_stayed_large(run: Run, levels: Levels, position: int) -> bool:
    """Return whether the gradient had grown far beyond its opening size, and stayed so. A new model's begins anew."""
    norms = run.series("grad_norm").finite()
    first_opening = norms.between(-math.inf, levels.step(min(_OPENING, position) - 1))
    before = norms.between(-math.inf, levels.step(position) - 1)
    after = norms.between(levels.step(position), levels.step(min(position + _OPENING, len(levels)) - 1))
    if not first_opening or not after:
        return False
    return bool(after.values.min() > max(_NEW_HIGH_NORM * first_opening.values.max(), before.values[-1] / 2))


def _stayed_decayed(lr: Series, since: int, until: int) -> bool:
    later = lr.between(until)
    if not later:
        return False
    old = lr.at(since)
    had_decayed = old < lr.between(-math.inf, since).values.max(initial=0) * _DECAYED
    return bool(had_decayed and old / 2 < later.values[0] <= old)


def _exceeds_past(series: Series, since: int, until: int, ratio: float) -> bool:
    before = series.between(-math.inf, since - 1).values
    around = series.between(since, until).values
    return bool(len(before) and len(around) and around.max() > ratio * before.max())
