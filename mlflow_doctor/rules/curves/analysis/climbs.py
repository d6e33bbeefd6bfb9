"""Stretches in which a curve stayed well above a level that it had reached before."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from mlflow_doctor.core.run import Run
from mlflow_doctor.core.series import median
from mlflow_doctor.rules.curves.analysis.levels import Levels, loss_levels, scatter
from mlflow_doctor.rules.curves.analysis.spikes import loss_spikes

_SIGMAS = 5.0
_SMALLEST_RISE = math.log(1.15)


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
        return math.exp(min(self.top - self.floor, 700))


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
    wobble = max(levels.scatter_around(int(edges[lowest]), 15), scatter(levels.logs(end - 30, end)) / 2)
    error = 1.25 * wobble * math.sqrt(1 / min(floor_points, 100) + 1 / min(end - int(edges[stretch - 1]), 100))
    # The first few points may look calm by luck, so they must show far more: a running job, 3.5 times the level.
    needed = max(_SIGMAS * error * (1 + 6 / len(levels)), math.log(3.5) * (len(levels) < 20 and is_live))
    if top - floor < min(needed, math.log(1000)) and not (floor_points == 1 and _first_stands_apart(levels)):
        return None
    line = floor + min((top - floor) / 3, max(3 * wobble, _SMALLEST_RISE))
    good = max(lowest, int(np.flatnonzero(heights[:stretch] <= line).max(initial=0)))
    logs = levels.logs(int(edges[good]), int(edges[good + 2]))
    last_good = int(edges[good]) + int(np.flatnonzero(logs[:-1] <= line).max(initial=0))
    return Climb(floor, top, last_good + 1, levels.step(last_good + 1), levels.step(last_good), end - last_good - 1)


def _first_stands_apart(levels: Levels) -> bool:
    """A wrecked model's loss is so wild that it hides its own rise, yet never comes near the first point again."""
    first, *later = levels.logs(0, 12).tolist()
    return len(later) >= 6 and min(later) - first > max(math.log(3), max(later) - min(later))


def current_climb(levels: Levels, is_live: bool = True) -> Climb | None:
    climb = _climb_to(levels, len(levels.stretches) - 1, is_live) if len(levels) >= 4 else None
    just_recovered = climb and median(levels.logs(len(levels) - 5)) < climb.floor + (climb.top - climb.floor) / 3
    return None if just_recovered and len(levels) >= 12 else climb


def current_loss_climb(run: Run) -> Climb | None:
    return current_climb(run.derive(loss_levels), not run.finished)


def highest_loss_climb(run: Run) -> Climb | None:
    """The worst climb so far, whether or not the loss has come back since."""
    levels = run.derive(loss_levels)
    if len(levels) < 4:
        return None
    heights = levels.stretches
    floors = np.minimum.accumulate(heights[:-2])
    rises = np.minimum(heights[1:-1], heights[2:]) - np.minimum(floors, levels.start)
    return _climb_to(levels, int(rises.argmax()) + 2, not run.finished)


def is_setback(levels: Levels, floor: float, top: float) -> bool:
    """Whether a rise costs enough of the run's progress to matter. Near zero, a tenfold rise may cost nothing."""
    undone = levels.undone(floor, top)
    return undone >= 0.5 or (undone >= 0.15 and top - floor >= math.log(4))


def loss_suffered(run: Run, since: float, until: float = math.inf) -> bool:
    """Whether the loss spiked, climbed or stopped being finite between these steps."""
    levels = run.derive(loss_levels)
    rises = [(spike.step, spike.base, spike.peak) for spike in run.derive(loss_spikes)]
    if climb := run.derive(highest_loss_climb):
        rises += [(climb.step, climb.floor, climb.top)] * (climb.ratio >= 1.3)
    if any(since <= step <= until and is_setback(levels, floor, top) for step, floor, top in rises):
        return True
    return bool(np.isnan(run.series("loss").between(since, until).values).any())
