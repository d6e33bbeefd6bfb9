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
_EARLY_POINTS, _EARLY_RISE = 20, math.log(3.5)
"""A running job's first points may look calm by luck, so they must rise this far."""
_ONSET_SHARE, _ONSET_SIGMAS = 1 / 3, 3
"""A climb begins where it leaves the noise, and at the latest at this share of its height."""
_FEWEST_AFTER_FIRST, _APART = 6, math.log(3)
"""The first point stands apart if this many later ones are all this far above it."""
_LATEST_POINTS = 5
"""The median of this many points tells whether a climb has just ended."""
_SETBACK_SHARE = 0.5
"""Losing half of the progress matters at any level."""
_STEEP_SETBACK_SHARE, _STEEP = 0.15, math.log(4)
"""Less of it matters too when the loss is several times its best."""
_BEYOND_OVERFITTING = math.log(4)
"""A network that overfits seldom takes its validation loss this far above the first."""


@dataclass(frozen=True)
class Climb:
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
    """The climb that ends with this stretch and the one before it, if noise cannot explain it."""
    heights, edges = levels.stretches, levels.edges
    if stretch < 2:
        return None
    lowest = int(heights[: stretch - 1].argmin())
    floor, top = float(heights[lowest]), float(heights[stretch - 1 : stretch + 1].min())
    floor_points = int(edges[lowest + 1] - edges[lowest])
    if levels.start < floor - _SMALLEST_RISE:  # it rose from the very first point
        lowest, floor, floor_points = 0, float(levels.logs(0, 1)[0]), 1
    if top - floor < _SMALLEST_RISE:
        return None
    end = int(edges[stretch + 1])
    # Half of the noise at the top is put down to the instability itself.
    noise_at_top = scatter(levels.logs(end - _NOISE_POINTS, end)) / 2
    noise = max(levels.scatter_around(int(edges[lowest]), _NOISE_POINTS // 2), noise_at_top)
    counts = (floor_points, end - int(edges[stretch - 1]))
    error = MEDIAN_ERROR * noise * math.sqrt(sum(1 / min(count, _MOST_INDEPENDENT_POINTS) for count in counts))
    needed = _SIGMAS * error * (1 + _SHORT_CURVE_PENALTY / len(levels))
    if is_live and len(levels) < _EARLY_POINTS:
        needed = max(needed, _EARLY_RISE)
    if top - floor < min(needed, _ALWAYS_ENOUGH) and not (floor_points == 1 and _first_stands_apart(levels)):
        return None
    line = floor + min((top - floor) * _ONSET_SHARE, max(_ONSET_SIGMAS * noise, _SMALLEST_RISE))
    good = max(lowest, int(np.flatnonzero(heights[:stretch] <= line).max(initial=0)))
    logs = levels.logs(int(edges[good]), int(edges[good + 2]))
    last_good = int(edges[good]) + int(np.flatnonzero(logs[:-1] <= line).max(initial=0))
    return Climb(floor, top, last_good + 1, levels.step(last_good + 1), levels.step(last_good), end - last_good - 1)


def _first_stands_apart(levels: Levels) -> bool:
    """A wrecked model's loss is so wild that it hides its own rise, yet never comes near the first point again."""
    first, *later = levels.logs(0, FEWEST_TO_GROUP).tolist()
    return len(later) >= _FEWEST_AFTER_FIRST and min(later) - first > max(_APART, max(later) - min(later))


def current_climb(levels: Levels, is_live: bool = True) -> Climb | None:
    climb = _climb_to(levels, len(levels.stretches) - 1, is_live) if len(levels) >= FEWEST_POINTS else None
    if climb is None or len(levels) < FEWEST_TO_GROUP:
        return climb
    latest = median(levels.logs(len(levels) - _LATEST_POINTS))
    return None if latest < climb.floor + (climb.top - climb.floor) * _ONSET_SHARE else climb


def current_loss_climb(run: Run) -> Climb | None:
    return current_climb(run.derive(loss_levels), not run.finished)


def is_validation_wrecked(run: Run) -> bool:
    """Whether a run with no training loss has diverged. Boosting lowers its training loss with every round."""
    if run.series("loss") or run.derive(setup).framework is Framework.BOOSTING:
        return False
    climb = run.derive(current_loss_climb)
    return bool(climb and climb.top > run.derive(loss_levels).start + _BEYOND_OVERFITTING)


def highest_loss_climb(run: Run) -> Climb | None:
    """The worst climb so far, whether or not the loss has come back since."""
    levels = run.derive(loss_levels)
    if len(levels) < FEWEST_POINTS:
        return None
    heights = levels.stretches
    floors = np.minimum.accumulate(heights[:-2])
    rises = np.minimum(heights[1:-1], heights[2:]) - np.minimum(floors, levels.start)
    return _climb_to(levels, int(rises.argmax()) + 2, not run.finished)


def is_setback(levels: Levels, floor: float, top: float) -> bool:
    """Whether a rise costs enough of the run's progress to matter. Near zero, a tenfold rise may cost nothing."""
    undone = levels.undone(floor, top)
    return undone >= _SETBACK_SHARE or (undone >= _STEEP_SETBACK_SHARE and top - floor >= _STEEP)


def loss_suffered(run: Run, since: float, until: float = math.inf) -> bool:
    """Whether the loss spiked, climbed or stopped being finite between these steps."""
    levels = run.derive(loss_levels)
    rises = [(spike.step, spike.base, spike.peak) for spike in run.derive(loss_spikes)]
    if climb := run.derive(highest_loss_climb):
        rises += [(climb.step, climb.floor, climb.top)] * (climb.ratio >= CLEAR_RATIO)
    if any(since <= step <= until and is_setback(levels, floor, top) for step, floor, top in rises):
        return True
    return bool(np.isnan(run.series("loss").between(since, until).values).any())
