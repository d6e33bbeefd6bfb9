"""A noisy curve as a few dozen levels. Everything is in logarithms, so no judgement depends on the curve's scale."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from mlflow_doctor.core.run import Run
from mlflow_doctor.core.series import Floats, Ints, Series, median, noise
from mlflow_doctor.rules.curves.analysis.gradients import gradient_norms

_MOST_SAMPLES = 101
"""Of a longer stretch, this many evenly spaced points are read, so a look costs the same at any length."""
_BEND_TO_SIGMA = 1 / 1.652
"""Turns the median second difference into the standard deviation of Gaussian noise."""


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
        return math.exp(min(level, 709)) - self.offset

    def step(self, position: int) -> int:
        return int(self.points.steps[position])

    def position(self, step: float) -> int:
        """That of the first point at or after `step`."""
        return len(self) - len(self.points.between(step))

    def level(self, first: int, end: int) -> float:
        return median(self.logs(first, end, 1 + (end - max(0, first)) // 2000))

    def scatter_around(self, position: int, reach: int = 30) -> float:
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
        first, doubt = float(self.logs(0, 1)[0]), 2 * self.scatter_around(0)
        return min(max(self.level(0, 3), first - doubt), first + doubt)

    def undone(self, floor: float, level: float) -> float:
        """The share of the progress from the start down to `floor` that is lost at `level`. It may exceed 1."""
        gained = math.expm1(min(self.start - floor, 700))
        return math.expm1(min(level - floor, 700)) / gained if gained > 0 else math.inf


@lru_cache(maxsize=1)
def _all_edges() -> Ints:
    edges = [0]
    while edges[-1] < 2**40:
        edges.append(edges[-1] + max(3, edges[-1] // 16))
    return np.array(edges)


def _edges(count: int) -> Ints:
    if count < 12:
        return np.arange(count + 1)
    edges = _all_edges()[: _all_edges().searchsorted(count, "right")]
    short_rest = count - edges[-1] < max(3, (edges[-1] - edges[-2]) // 2)
    return np.append(edges[:-1] if short_rest else edges, count)


def levels_of(series: Series) -> Levels:
    points = series.finite()
    lowest = points.values.min(initial=math.inf)
    if lowest <= 0:
        points = points[points.values != 0]
    if lowest >= 0:
        return Levels(points, 0.0)
    first = points.values[:200]
    fall = max(median(first[:3]) - lowest, 10 * noise(first), abs(lowest) * 1e-3)
    return Levels(points, float(fall - lowest))


def _as_trained(run: Run, series: Series) -> Series:
    """After early stopping, autologging adds the best iteration's scores once more, as a last point."""
    stopped_early = "stopped_iteration" in run.metrics or "stopped_epoch" in run.metrics
    return series[:-1] if stopped_early and series and series.values[-1] in series.values[:-1] else series


def loss_levels(run: Run) -> Levels:
    """Of the training loss or, where only that was logged, the validation loss."""
    return levels_of(_as_trained(run, run.series("loss") or run.series("eval_loss")))


def eval_levels(run: Run) -> Levels:
    return levels_of(_as_trained(run, run.series("eval_loss")))


def gradient_levels(run: Run) -> Levels:
    return levels_of(run.derive(gradient_norms))
