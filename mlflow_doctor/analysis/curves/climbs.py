"""Stretches in which a curve stayed well above a level that it had reached before."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from mlflow_doctor.analysis.curves.levels import (
    FEWEST_TO_GROUP,
    MEDIAN_ERROR,
    Levels,
    factor,
    loss_levels,
    scatter,
)
from mlflow_doctor.analysis.curves.setup import Framework, setup
from mlflow_doctor.analysis.curves.spikes import loss_spikes
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.series import median

FEWEST_POINTS = 4
"""A climb needs a floor, two points above it, and one to tell the noise."""
CLEAR_RATIO = 1.3
"""Healthy losses wander by less than this factor."""
_SIGMAS = 5.0
"""A climb must be this many standard errors, because a run is judged hundreds of times."""
_SMALLEST_RISE = math.log(1.15)
"""A smaller rise is not worth a closer look, however calm the curve."""
_ALWAYS_ENOUGH = math.log(1000)
"""No noise explains a thousandfold rise."""
_NOISE_POINTS = 30
"""The noise is measured over this many points, at the floor and at the top."""
_MOST_INDEPENDENT_POINTS = 100
"""Neighbouring losses are correlated, so more points than this add no certainty."""
_SHORT_CURVE_PENALTY = 6
"""The noise of a curve this short may be twice what it seems."""
_EARLY_POINTS = 20
"""A running job with fewer points than this may look calm by luck."""
_EARLY_RISE = math.log(3.5)
"""Such a job's curve must rise this far."""
_ONSET_SIGMAS = 3
"""A climb begins where it leaves the noise, which is this many standard deviations above the floor."""
_ONSET_SHARE = 1 / 3
"""It begins at the latest at this share of its height."""
_FEWEST_AFTER_FIRST = 6
"""This many later points are needed to say that the first one stands apart."""
_APART = math.log(3)
"""All of them must be this far above it."""
_LATEST_POINTS = 5
"""The median of this many points tells whether a climb has just ended."""
_SETBACK_SHARE = 0.5
"""Losing half of the progress matters at any level."""
_STEEP_SETBACK_SHARE = 0.15
"""Losing this share of the progress matters too if the rise is steep."""
_STEEP = math.log(4)
"""A rise is steep when the loss is several times its best."""
_BEYOND_OVERFITTING = math.log(4)
"""A network that overfits seldom takes its validation loss this far above the first."""


@dataclass(frozen=True)
class Climb:
    """A lasting rise of a curve from the level `floor` to the level `top`, both in logarithms."""

    floor: float
    top: float
    position: int
    """The first point that is clearly above the floor."""
    step: int
    last_good_step: int
    length: int
    """The points from there to the end of the stretch that was judged."""

    @property
    def ratio(self) -> float:
        return factor(self.top - self.floor)


def _climb_to(levels: Levels, stretch: int, is_live: bool) -> Climb | None:
    """Return the climb that ends with this stretch and the one before it, if noise cannot explain it."""
    heights = levels.stretches
    edges = levels.edges
    if stretch < 2:
        return None
    lowest = int(heights[: stretch - 1].argmin())
    floor = float(heights[lowest])
    floor_points = int(edges[lowest + 1] - edges[lowest])
    rose_from_first_point = levels.start < floor - _SMALLEST_RISE
    if rose_from_first_point:
        lowest = 0
        floor = float(levels.logs(0, 1)[0])
        floor_points = 1
    top = float(heights[stretch - 1 : stretch + 1].min())
    rise = top - floor
    if rise < _SMALLEST_RISE:
        return None

    end = int(edges[stretch + 1])
    # Half of the noise at the top is put down to the instability itself.
    noise_at_top = scatter(levels.logs(end - _NOISE_POINTS, end)) / 2
    noise = max(levels.scatter_around(int(edges[lowest]), _NOISE_POINTS // 2), noise_at_top)
    top_points = end - int(edges[stretch - 1])
    may_be_noise = rise < _rise_beyond_noise(levels, noise, (floor_points, top_points), is_live)
    if may_be_noise and not (floor_points == 1 and _first_stands_apart(levels)):
        return None

    onset = floor + min(rise * _ONSET_SHARE, max(_ONSET_SIGMAS * noise, _SMALLEST_RISE))
    last_good = _last_position_below(levels, onset, first_stretch=lowest, end_stretch=stretch)
    return Climb(
        floor=floor,
        top=top,
        position=last_good + 1,
        step=levels.step(last_good + 1),
        last_good_step=levels.step(last_good),
        length=end - last_good - 1,
    )


def _rise_beyond_noise(levels: Levels, noise: float, counts: tuple[int, int], is_live: bool) -> float:
    """Return the smallest rise that noise cannot explain, between two medians of these numbers of points."""
    error = MEDIAN_ERROR * noise * math.sqrt(sum(1 / min(count, _MOST_INDEPENDENT_POINTS) for count in counts))
    needed = _SIGMAS * error * (1 + _SHORT_CURVE_PENALTY / len(levels))
    if is_live and len(levels) < _EARLY_POINTS:
        needed = max(needed, _EARLY_RISE)
    return min(needed, _ALWAYS_ENOUGH)


def _last_position_below(levels: Levels, line: float, first_stretch: int, end_stretch: int) -> int:
    """Return the position at which the curve was last at or below the line, between these stretches."""
    low_stretches = np.flatnonzero(levels.stretches[:end_stretch] <= line)
    stretch = max(first_stretch, int(low_stretches.max(initial=0)))
    first = int(levels.edges[stretch])
    logs = levels.logs(first, int(levels.edges[stretch + 2]))
    return first + int(np.flatnonzero(logs[:-1] <= line).max(initial=0))


def _first_stands_apart(levels: Levels) -> bool:
    """Return whether the first point lies far below all that follow it.

    A wrecked model's loss is so wild that it hides its own rise, yet never comes near the first point again.
    """
    first, *later = levels.logs(0, FEWEST_TO_GROUP).tolist()
    if len(later) < _FEWEST_AFTER_FIRST:
        return False
    spread = max(later) - min(later)
    return min(later) - first > max(_APART, spread)


def current_climb(levels: Levels, is_live: bool = True) -> Climb | None:
    """Return the climb that the curve is still on, if there is one."""
    if len(levels) < FEWEST_POINTS:
        return None
    climb = _climb_to(levels, len(levels.stretches) - 1, is_live)
    if climb is None or len(levels) < FEWEST_TO_GROUP:
        return climb
    latest = median(levels.logs(len(levels) - _LATEST_POINTS))
    has_just_ended = latest < climb.floor + (climb.top - climb.floor) * _ONSET_SHARE
    if has_just_ended:
        return None
    return climb


def current_loss_climb(run: Run) -> Climb | None:
    """Return the climb that the loss is still on, if there is one."""
    return current_climb(run.derive(loss_levels), is_live=not run.finished)


def is_validation_wrecked(run: Run) -> bool:
    """Return whether a run with no training loss has diverged. Boosting lowers its training loss with every round."""
    if run.series("loss") or run.derive(setup).framework is Framework.BOOSTING:
        return False
    climb = run.derive(current_loss_climb)
    return bool(climb and climb.top > run.derive(loss_levels).start + _BEYOND_OVERFITTING)


def highest_loss_climb(run: Run) -> Climb | None:
    """Return the worst climb so far, whether or not the loss has come back since."""
    levels = run.derive(loss_levels)
    if len(levels) < FEWEST_POINTS:
        return None
    heights = levels.stretches
    floors = np.minimum.accumulate(heights[:-2])
    tops = np.minimum(heights[1:-1], heights[2:])
    rises = tops - np.minimum(floors, levels.start)
    return _climb_to(levels, int(rises.argmax()) + 2, is_live=not run.finished)


def is_setback(levels: Levels, floor: float, top: float) -> bool:
    """Return whether a rise costs enough of the run's progress to matter.

    Near zero, a tenfold rise may cost nothing.
    """
    undone = levels.undone(floor, top)
    is_steep = top - floor >= _STEEP
    return undone >= _SETBACK_SHARE or (undone >= _STEEP_SETBACK_SHARE and is_steep)


def loss_suffered(run: Run, since: float, until: float = math.inf) -> bool:
    """Return whether the loss spiked, climbed or stopped being finite between these steps."""
    levels = run.derive(loss_levels)
    rises = [(spike.step, spike.base, spike.peak) for spike in run.derive(loss_spikes)]
    climb = run.derive(highest_loss_climb)
    if climb and climb.ratio >= CLEAR_RATIO:
        rises.append((climb.step, climb.floor, climb.top))
    if any(since <= step <= until and is_setback(levels, floor, top) for step, floor, top in rises):
        return True
    return bool(np.isnan(run.series("loss").between(since, until).values).any())
