"""A series as the shapes and labels of a small plot. Positions are in percent, so text keeps its size at any width."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from mlflow_doctor.core.series import Floats, Series
from mlflow_doctor.core.text import number

STEP = "step"
OPTIMIZER_STEP = "optimizer step"
COLUMNS = 400
"""About one for each pixel or two. Each keeps its lowest and highest point, so every spike and NaN is drawn."""
_OTHER_UNIT = 10
"""A series that ends this many times earlier or later than the loss is taken to count something else."""
_LOG_RATIO = 50
"""Values whose highest is more than this many times their lowest get a log scale."""
_MARGIN = 0.08
"""The room above and below a curve, as a share of its height."""
_FLAT_MARGIN = 0.1
"""The room above and below a flat curve, as a share of its value."""
_NOISY_POINTS = 150
_NOISY_PARTS = 200
"""A curve with enough points is noisy if its noise is more than one part in this many of the plot's height."""
_TREND_POINTS = 60
_MOST_DOTS = 40
"""A curve with no more points than this shows each as a dot, since the lines between them were never logged."""
_X_TICKS = 5
_Y_TICKS = 4
_MOST_DECADES = 5
_LEAST_TICK_SPACING = 0.8
"""A round spacing may be this share of the spacing that would give the wanted number of ticks."""

# Beyond these, the arithmetic of an axis would leave the range of a float.
_LARGEST = 1e300
_SMALLEST = 1e-300
_HIGHEST_POWER = 308
_LOWEST_POWER = -307


@dataclass(frozen=True)
class Line:
    """One curve, as SVG paths in a box of 1000 by 1000."""

    points: str
    trend: str
    """The medians of a noisy curve."""
    dots: str


@dataclass(frozen=True)
class Plot:
    """All that a template needs to draw a series."""

    name: str
    lines: list[Line]
    """The run's, and then a baseline's."""
    gaps: list[tuple[float, float]]
    """The left edge and width of each stretch that is not finite."""
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    is_log: bool
    mark: tuple[float, int] | None
    last: tuple[int, float]
    """The step and the value of the run's newest point."""
    remarks: list[str]
    """Each way in which the picture is not simply the points as they were logged."""
    description: str
    unit: str = STEP
    """What its horizontal axis counts."""
    legend: Sequence[str] = ()
    """A name for each of its lines, where the page has no legend for all its plots."""


class _StepAxis:
    """The horizontal axis, which places steps."""

    def __init__(self, first: int, last: int) -> None:
        self._first = first
        self._last = max(last, first + 1)

    def across(self, steps: np.ndarray | float) -> Floats:
        return np.asarray((np.asarray(steps, float) - self._first) / (self._last - self._first) * 100)

    def ticks(self) -> list[tuple[float, str]]:
        steps = _round_values(self._first, self._last, _X_TICKS).tolist()
        return [(self._position(step), f"{step:.0f}") for step in steps if step.is_integer()]

    def mark(self, step: int | None) -> tuple[float, int] | None:
        if step is None or not self._first <= step <= self._last:
            return None
        return self._position(step), step

    def _position(self, step: float) -> float:
        return round(float(self.across(step)), 1)


class _ValueAxis:
    """The vertical axis, which places values, with a margin above and below them."""

    def __init__(self, low: float, high: float, is_log: bool) -> None:
        if is_log:
            bottom = math.log10(low)
            top = math.log10(high)
        else:
            bottom = max(low, -_LARGEST)
            top = min(high, _LARGEST)
        margin = (top - bottom) * _MARGIN or abs(top) * _FLAT_MARGIN or 1.0
        self._bottom = bottom - margin
        self._top = top + margin
        self._is_log = is_log

    def down(self, values: Floats) -> Floats:
        with np.errstate(all="ignore"):
            heights: Floats
            if self._is_log:
                heights = np.log10(values)
            else:
                heights = np.clip(values, self._bottom, self._top)
            return np.asarray((self._top - heights) / (self._top - self._bottom) * 100)

    def ticks(self) -> list[tuple[float, str]]:
        if self._is_log:
            values = _decades(self._bottom, self._top)
        else:
            values = _round_values(self._bottom, self._top, _Y_TICKS)
        return list(zip(self.down(values).round(1).tolist(), _labels(values), strict=True))


def thin(series: Series, columns: int = COLUMNS) -> Series:
    """Return at most three points a column: its lowest, its highest and its first that is not finite."""
    if len(series) <= 2 * columns:
        return series
    size = math.ceil(len(series) / columns)
    rows = np.pad(series.values, (0, -len(series) % size), mode="edge").reshape(-1, size)
    finite = np.isfinite(rows)
    starts = np.arange(len(rows)) * size
    lowest = starts + np.where(finite, rows, np.inf).argmin(1)
    highest = starts + np.where(finite, rows, -np.inf).argmax(1)
    not_finite = (starts + finite.argmin(1))[~finite.all(1)]
    last = len(series) - 1
    kept = np.concatenate([lowest, highest, not_finite, np.array([0, last])])
    return series[np.unique(np.minimum(kept, last))]


def shared_span(main: Series, others: Iterable[Series]) -> tuple[int, int]:
    """Return the first and the last step that the plots of a page have in common."""
    alike = [series for series in others if counts_like(series, int(main.steps[-1]))]
    return _span_of([main, *alike])


def _span_of(curves: Sequence[Series]) -> tuple[int, int]:
    first = min(int(series.steps[0]) for series in curves)
    last = max(int(series.steps[-1]) for series in curves)
    return first, last


def counts_like(series: Series, last_step: int) -> bool:
    """Return whether the series seems to count the same unit as an axis that ends at this step.

    A curve that counts epochs would be a sliver on an axis of batches, and the other way round a cliff.
    """
    return bool(last_step / _OTHER_UNIT <= series.steps[-1] <= max(last_step, 1) * _OTHER_UNIT)


def plot(
    series: Series,
    mark: int | None = None,
    span: tuple[int, int] | None = None,
    baseline: Series | None = None,
    unit: str = STEP,
) -> Plot:
    """Return the plot of a series, with a mark at one step. It covers the steps of `span` if it fits among them."""
    drawn = [series]
    if baseline is not None:
        drawn.append(baseline)
    thinned = [thin(each) for each in drawn]

    low, high = _finite_range(thinned)
    is_log = bool(low > 0 and high / _LOG_RATIO > low and series.role != "lr")
    y_axis = _ValueAxis(low, high, is_log)

    first, last = _span_of(drawn)
    x_axis = _StepAxis(first, last)
    remarks = []
    if unit != STEP:
        remarks.append(f"the axis counts {unit}s")
    if is_log:
        remarks.append("log scale")
    if span is not None:
        is_inside = span[0] <= first and last <= span[1]
        if is_inside and counts_like(series, span[1]):
            x_axis = _StepAxis(*span)
        else:
            remarks.append("on steps of its own")

    def line(whole: Series, points: Series) -> Line:
        is_noisy = len(whole) >= _NOISY_POINTS and whole.noise() > (high - low) / _NOISY_PARTS and whole.role != "lr"
        trend = whole[:0]
        if is_noisy:
            trend = whole.blocks(_TREND_POINTS)
        block_starts = np.r_[whole.steps[0], trend.steps][:-1]
        block_middles = (trend.steps + block_starts) / 2
        heights = np.where(np.isfinite(points.values), y_axis.down(points.values), np.nan)
        dots = ""
        if len(whole) <= _MOST_DOTS:
            dots = _path(x_axis.across(points.steps), heights, is_joined=False)
        return Line(
            points=_path(x_axis.across(points.steps), heights),
            trend=_path(x_axis.across(block_middles), y_axis.down(trend.values)),
            dots=dots,
        )

    lines = [line(whole, points) for whole, points in zip(drawn, thinned, strict=True)]
    if any(each.trend for each in lines):
        remarks.append("bold line smoothed by medians")
    if any(len(points) < len(whole) for whole, points in zip(drawn, thinned, strict=True)):
        remarks.append(f"thinned to the highs and lows of {max(map(len, drawn)):,} points")

    description = f"{series.name} from {unit} {first} to {last}, between {number(low)} and {number(high)}"
    not_finite = len(series) - len(series.finite())
    if not_finite:
        description += f", not finite at {not_finite:,} points"
        remarks.append("hatched where NaN or infinite")
    return Plot(
        name=series.name,
        lines=lines,
        gaps=_stretches(x_axis.across(thinned[0].steps), ~np.isfinite(thinned[0].values)),
        x_ticks=x_axis.ticks(),
        y_ticks=y_axis.ticks(),
        is_log=is_log,
        mark=x_axis.mark(mark),
        last=(int(series.steps[-1]), float(series.values[-1])),
        remarks=remarks,
        description=description,
        unit=unit,
    )


def _finite_range(curves: Sequence[Series]) -> tuple[float, float]:
    values = np.concatenate([series.finite().values for series in curves])
    if not len(values):
        return 0.0, 1.0
    return values.min(), values.max()


def _path(x: Floats, y: Floats, is_joined: bool = True) -> str:
    """Return the SVG path through the points, with a gap at each NaN."""
    parts = []
    is_pen_down = False
    for across, down in zip((x * 10).tolist(), (y * 10).tolist(), strict=True):
        if math.isnan(down):
            is_pen_down = False
        elif is_pen_down:
            parts.append(f"L{across:.0f} {down:.0f}")
        else:
            # A move is followed by a line of no length, so that a lone point shows as a dot.
            parts.append(f"M{across:.0f} {down:.0f}h0")
            is_pen_down = is_joined
    return "".join(parts)


def _stretches(x: Floats, mask: np.ndarray) -> list[tuple[float, float]]:
    """Return the left edge and the width of each stretch where the mask holds."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)
    return [(round(x[begin], 1), round(x[end - 1] - x[begin], 1)) for begin, end in edges.tolist()]


def _round_values(low: float, high: float, count: int) -> Floats:
    """Return about `count` evenly spaced values in the range, 1, 2 or 5 times a power of ten apart."""
    rough = (high - low) / count
    if not rough > _SMALLEST:
        return np.array([float(low)])
    power = 10.0 ** math.floor(math.log10(rough))
    spacing = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough * _LEAST_TICK_SPACING)
    first = math.ceil(low / spacing)
    last = math.floor(high / spacing)
    return np.array([multiple * spacing for multiple in range(first, last + 1)], float)


def _decades(bottom: float, top: float) -> Floats:
    """Return a few powers of ten, whose exponents lie between `bottom` and `top`."""
    first = math.ceil(max(bottom, _LOWEST_POWER))
    last = math.floor(min(top, _HIGHEST_POWER))
    powers = np.arange(first, last + 1)
    stride = 1 + len(powers) // _MOST_DECADES
    return np.array([10.0**power for power in powers[::stride].tolist()])


def _labels(values: Floats) -> list[str]:
    """Return short labels, or longer ones if two of the short ones would read the same."""
    short = [number(value) for value in values]
    if len(set(short)) == len(short):
        return short
    return [f"{value:.7g}" for value in values]
