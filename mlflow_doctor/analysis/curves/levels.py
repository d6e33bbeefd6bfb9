"""A noisy curve as a few dozen levels. Everything is in logarithms, so no judgement depends on the curve's scale."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from mlflow_doctor.analysis.curves.gradients import gradient_norms
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.series import Floats, Ints, Series, median, noise

MEDIAN_ERROR = 1.25
"""The standard error of a median is this many times that of a mean."""
_BEND_TO_SIGMA = 1 / 1.652
"""Turns the median second difference into the standard deviation of Gaussian noise."""
_LARGEST_EXPONENT = 709
"""Above this, `math.exp` overflows."""
_MOST_SAMPLES = 101
"""Of a longer stretch, this many evenly spaced points are read, so judging costs the same at any length."""
MOST_LEVEL_POINTS = 2000
"""A level is the median of about this many points at most, for the same reason."""
_NOISE_REACH = 30
"""The noise at a point is measured over this many points on each side."""
_START_POINTS = 3
"""The fewest points whose median one outlier cannot move."""
_START_SIGMAS = 2
"""The first point is trusted to within this many standard deviations of the noise."""
_SHORTEST_STRETCH = 3
"""A stretch needs this many points for its median to ignore a spike."""
_STRETCH_GROWTH = 16
"""Each stretch is a sixteenth of all before it, so a million points make about 200 stretches."""
FEWEST_TO_GROUP = 12
"""With fewer points than this there would be under four stretches, so each point is its own."""
_LONGEST_CURVE = 2**40
"""No run logs more points than this."""
_OPENING_POINTS = 200
"""The noise of a curve that goes below zero is measured over its first points."""
_LEAST_FALL_SIGMAS, _LEAST_FALL_SHARE = 10, 1e-3
"""Such a curve is lifted by at least this much of its noise and of its size, so that noise stays a small share."""


def factor(difference: float) -> float:
    """The ratio of two values whose logarithms differ by this much."""
    return math.exp(min(difference, _LARGEST_EXPONENT))


def scatter(logs: Floats) -> float:
    """Noise about the trend, however steep. It is a share of the level: 0.1 is about 10%."""
    return _BEND_TO_SIGMA * median(np.abs(logs[2:] - 2 * logs[1:-1] + logs[:-2])) if len(logs) > 2 else 0.0


@dataclass(frozen=True, eq=False)
class Levels:
    points: Series
    """The finite points, less exact zeros. Positions below are positions in this."""
    offset: float
    """Added to a curve that goes below zero, so that its lowest point is as far above zero as its whole fall."""

    def __len__(self) -> int:
        return len(self.points)

    def logs(self, first: int = 0, end: int | None = None, stride: int = 1) -> Floats:
        return np.log(self.points.values[max(0, first) : end : stride] + self.offset)

    def value(self, level: float) -> float:
        """A level in the user's own units."""
        return factor(level) - self.offset

    def step(self, position: int) -> int:
        return int(self.points.steps[position])

    def position(self, step: float) -> int:
        """That of the first point at or after `step`."""
        return len(self) - len(self.points.between(step))

    def level(self, first: int, end: int) -> float:
        return median(self.logs(first, end, 1 + (end - max(0, first)) // MOST_LEVEL_POINTS))

    def scatter_around(self, position: int, reach: int = _NOISE_REACH) -> float:
        return scatter(self.logs(position - reach, position + reach))

    @cached_property
    def edges(self) -> Ints:
        """Where each stretch begins and ends. Stretches are short early on, where training changes fastest."""
        return _edges(len(self))

    @cached_property
    def stretches(self) -> Floats:
        """The median of each stretch."""
        first, sizes = self.edges[:-1, None], np.diff(self.edges)
        counts = np.minimum(sizes, _MOST_SAMPLES)
        slots = np.arange(counts.max())
        picked = np.minimum(first + slots * sizes[:, None] // counts[:, None], len(self) - 1)
        rows = np.sort(np.where(slots < counts[:, None], self.points.values[picked], np.inf), axis=1)
        each = np.arange(len(rows))
        return np.log(rows[each, (counts - 1) // 2] / 2 + rows[each, counts // 2] / 2 + self.offset)

    @cached_property
    def start(self) -> float:
        """The level before any learning. The first point counts alone where it stands clear of the noise."""
        first, tolerance = float(self.logs(0, 1)[0]), _START_SIGMAS * self.scatter_around(0)
        return min(max(self.level(0, _START_POINTS), first - tolerance), first + tolerance)

    def undone(self, floor: float, level: float) -> float:
        """The share of the progress from the start down to `floor` that is lost at `level`. It may exceed 1."""
        gained = factor(self.start - floor) - 1
        return (factor(level - floor) - 1) / gained if gained > 0 else math.inf


@lru_cache(maxsize=1)
def _all_edges() -> Ints:
    edges = [0]
    while edges[-1] < _LONGEST_CURVE:
        edges.append(edges[-1] + max(_SHORTEST_STRETCH, edges[-1] // _STRETCH_GROWTH))
    return np.array(edges)


def _edges(count: int) -> Ints:
    if count < FEWEST_TO_GROUP:
        return np.arange(count + 1)
    edges = _all_edges()[: _all_edges().searchsorted(count, "right")]
    short_rest = count - edges[-1] < max(_SHORTEST_STRETCH, (edges[-1] - edges[-2]) // 2)
    return np.append(edges[:-1] if short_rest else edges, count)


def levels_of(series: Series) -> Levels:
    points = series.finite()
    lowest = points.values.min(initial=math.inf)
    if lowest <= 0:
        points = points[points.values != 0]
    if lowest >= 0:
        return Levels(points, 0.0)
    first = points.values[:_OPENING_POINTS]
    fall = max(
        median(first[:_START_POINTS]) - lowest, _LEAST_FALL_SIGMAS * noise(first), abs(lowest) * _LEAST_FALL_SHARE
    )
    return Levels(points, float(fall - lowest))


def as_trained(run: Run, series: Series) -> Series:
    """After early stopping, autologging adds the best iteration's scores once more, as a last point."""
    stopped_early = "stopped_iteration" in run.metrics or "stopped_epoch" in run.metrics
    return series[:-1] if stopped_early and series and series.values[-1] in series.values[:-1] else series


def loss_levels(run: Run) -> Levels:
    """Of the training loss or, where only that was logged, the validation loss."""
    return levels_of(as_trained(run, run.series("loss") or run.series("eval_loss")))


def eval_levels(run: Run) -> Levels:
    return levels_of(as_trained(run, run.series("eval_loss")))


def gradient_levels(run: Run) -> Levels:
    return levels_of(run.derive(gradient_norms))
