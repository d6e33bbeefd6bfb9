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
_LEAST_FALL_SIGMAS = 10
"""Such a curve is lifted by at least this many times its noise, so that noise stays a small share."""
_LEAST_FALL_SHARE = 1e-3
"""It is also lifted by at least this share of its size."""


def factor(difference: float) -> float:
    """Return the ratio of two values whose logarithms differ by this much."""
    return math.exp(min(difference, _LARGEST_EXPONENT))


def scatter(logs: Floats) -> float:
    """Return the noise about the trend, however steep. It is a share of the level: 0.1 is about 10%."""
    if len(logs) <= 2:
        return 0.0
    bends = logs[2:] - 2 * logs[1:-1] + logs[:-2]
    return _BEND_TO_SIGMA * median(np.abs(bends))


@dataclass(frozen=True, eq=False)
class Levels:
    """A curve that is read in logarithms. A level is the logarithm of a value, or the median of several."""

    points: Series
    """The finite points, less exact zeros. Positions below are positions in this."""
    offset: float
    """Added to a curve that goes below zero, so that its lowest point is as far above zero as its whole fall."""

    def __len__(self) -> int:
        return len(self.points)

    def logs(self, first: int = 0, end: int | None = None, stride: int = 1) -> Floats:
        """Return the logarithms of the points from position `first` up to `end`."""
        return np.log(self.points.values[max(0, first) : end : stride] + self.offset)

    def value(self, level: float) -> float:
        """Return a level in the user's own units."""
        return factor(level) - self.offset

    def level_of(self, value: float) -> float:
        """Return the level of a value in the user's own units."""
        return math.log(value + self.offset)

    def step(self, position: int) -> int:
        return int(self.points.steps[position])

    def position(self, step: float) -> int:
        """Return the position of the first point at or after `step`."""
        return len(self) - len(self.points.between(step))

    def level(self, first: int, end: int) -> float:
        """Return the median level of the points from position `first` up to `end`."""
        stride = 1 + (end - max(0, first)) // MOST_LEVEL_POINTS
        return median(self.logs(first, end, stride))

    def scatter_around(self, position: int, reach: int = _NOISE_REACH) -> float:
        """Return the noise among the points within `reach` of a position."""
        return scatter(self.logs(position - reach, position + reach))

    @cached_property
    def edges(self) -> Ints:
        """Where each stretch begins and ends. Stretches are short early on, where training changes fastest."""
        return _edges(len(self))

    @cached_property
    def stretches(self) -> Floats:
        """The median of each stretch."""
        first = self.edges[:-1, None]
        sizes = np.diff(self.edges)
        counts = np.minimum(sizes, _MOST_SAMPLES)
        slots = np.arange(counts.max())
        picked = np.minimum(first + slots * sizes[:, None] // counts[:, None], len(self) - 1)
        # Each stretch is a row. A short one is padded with infinity, which sorts last.
        rows = np.sort(np.where(slots < counts[:, None], self.points.values[picked], np.inf), axis=1)
        each = np.arange(len(rows))
        medians = rows[each, (counts - 1) // 2] / 2 + rows[each, counts // 2] / 2
        return np.log(medians + self.offset)

    @cached_property
    def start(self) -> float:
        """The level before any learning. The first point counts alone where it stands clear of the noise."""
        first = float(self.logs(0, 1)[0])
        tolerance = _START_SIGMAS * self.scatter_around(0)
        return min(max(self.level(0, _START_POINTS), first - tolerance), first + tolerance)

    def undone(self, floor: float, level: float) -> float:
        """Return the share of the progress from the start down to `floor` that is lost at `level`. It may exceed 1."""
        gained = factor(self.start - floor) - 1
        if gained > 0:
            return (factor(level - floor) - 1) / gained
        return math.inf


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
    is_rest_short = count - edges[-1] < max(_SHORTEST_STRETCH, (edges[-1] - edges[-2]) // 2)
    if is_rest_short:
        edges = edges[:-1]
    return np.append(edges, count)


def levels_of(series: Series) -> Levels:
    """Return the levels of a series. One that goes below zero is lifted, so that it has logarithms."""
    points = series.finite()
    lowest = points.values.min(initial=math.inf)
    if lowest <= 0:
        points = points[points.values != 0]
    if lowest >= 0:
        return Levels(points, 0.0)
    opening = points.values[:_OPENING_POINTS]
    fall = max(
        median(opening[:_START_POINTS]) - lowest,
        _LEAST_FALL_SIGMAS * noise(opening),
        abs(lowest) * _LEAST_FALL_SHARE,
    )
    return Levels(points, float(fall - lowest))


def as_trained(run: Run, series: Series) -> Series:
    """Return the series without a last point that training did not give.

    After early stopping, autologging adds the best iteration's scores once more, as a last point.
    """
    stopped_early = "stopped_iteration" in run.metrics or "stopped_epoch" in run.metrics
    if stopped_early and series and series.values[-1] in series.values[:-1]:
        return series[:-1]
    return series


def loss_levels(run: Run) -> Levels:
    """Return the levels of the training loss or, where only that was logged, of the validation loss."""
    return levels_of(as_trained(run, run.series("loss") or run.series("eval_loss")))


def eval_levels(run: Run) -> Levels:
    """Return the levels of the validation loss."""
    return levels_of(as_trained(run, run.series("eval_loss")))


def gradient_levels(run: Run) -> Levels:
    """Return the levels of the gradient norm."""
    return levels_of(run.derive(gradient_norms))
