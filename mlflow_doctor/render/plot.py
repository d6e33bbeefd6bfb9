"""A series as the shapes and labels of a small plot. Positions are in percent, so text keeps its size at any width."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from mlflow_doctor.core.series import Floats, Series
from mlflow_doctor.core.text import number

COLUMNS = 400
"""About one for each pixel or two. Each keeps its lowest and highest point, so every spike and NaN is drawn."""
_OTHER_UNIT = 10
"""A series that ends this many times earlier or later than the loss is taken to count something else."""


@dataclass(frozen=True)
class Line:
    """SVG paths in a box of 1000 by 1000."""

    points: str
    trend: str
    """The medians of a noisy curve."""


@dataclass(frozen=True)
class Plot:
    name: str
    lines: list[Line]
    """The run's, and then a baseline's."""
    gaps: list[tuple[float, float]]
    """The left edge and width of each stretch that is not finite."""
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    is_log: bool
    has_own_steps: bool
    mark: tuple[float, int] | None
    description: str


def thin(series: Series, columns: int = COLUMNS) -> Series:
    """At most three points a column: its lowest, its highest and its first that is not finite."""
    if len(series) <= 2 * columns:
        return series
    size = -(-len(series) // columns)
    rows = np.pad(series.values, (0, -len(series) % size), mode="edge").reshape(-1, size)
    finite = np.isfinite(rows)
    picks = (np.where(finite, rows, np.inf).argmin(1), np.where(finite, rows, -np.inf).argmax(1), finite.argmin(1))
    starts = np.arange(len(rows)) * size
    kept = [starts + picks[0], starts + picks[1], (starts + picks[2])[~finite.all(1)], np.array([0, len(series) - 1])]
    return series[np.unique(np.minimum(np.concatenate(kept), len(series) - 1))]


def shared_span(main: Series, others: Iterable[Series]) -> tuple[int, int]:
    """The steps that the plots of a page have in common."""
    alike = [main, *(series for series in others if _counts_like(series, int(main.steps[-1])))]
    return min(int(series.steps[0]) for series in alike), max(int(series.steps[-1]) for series in alike)


def _counts_like(series: Series, last_step: int) -> bool:
    """A curve that counts epochs would be a sliver on an axis of batches, and the other way round a cliff."""
    return bool(last_step / _OTHER_UNIT <= series.steps[-1] <= max(last_step, 1) * _OTHER_UNIT)


def plot(
    series: Series, mark: int | None = None, span: tuple[int, int] | None = None, baseline: Series | None = None
) -> Plot:
    drawn = [series] if baseline is None else [series, baseline]
    thinned = [thin(each) for each in drawn]
    values = np.concatenate([each.finite().values for each in thinned])
    low, high = (values.min(), values.max()) if len(values) else (0.0, 1.0)
    is_log = bool(low > 0 and high / 50 > low and series.role != "lr")
    own = min(int(each.steps[0]) for each in drawn), max(int(each.steps[-1]) for each in drawn)
    is_shared = span is not None and _counts_like(series, span[1]) and span[0] <= own[0] and own[1] <= span[1]
    first, last = span if span and is_shared else own
    last = max(last, first + 1)
    bottom, top = (math.log10(low), math.log10(high)) if is_log else (max(low, -1e300), min(high, 1e300))
    margin = (top - bottom) * 0.08 or abs(top) * 0.1 or 1.0
    bottom, top = bottom - margin, top + margin

    def across(steps: np.ndarray | float) -> Floats:
        return np.asarray((np.asarray(steps, float) - first) / (last - first) * 100)

    def down(values: Floats) -> Floats:
        with np.errstate(all="ignore"):
            return (top - (np.log10(values) if is_log else np.clip(values, bottom, top))) / (top - bottom) * 100

    def line(whole: Series, points: Series) -> Line:
        is_noisy = len(whole) >= 150 and whole.noise() > (high - low) / 200 and whole.role != "lr"
        trend = whole.blocks(60) if is_noisy else whole[:0]
        return Line(
            _path(across(points.steps), np.where(np.isfinite(points.values), down(points.values), np.nan)),
            _path(across((trend.steps + np.r_[whole.steps[0], trend.steps][:-1]) / 2), down(trend.values)),
        )

    y_values = _decades(bottom, top) if is_log else _round_values(bottom, top, 4)
    x_values = [step for step in _round_values(first, last, 5).tolist() if step.is_integer()]
    missing = len(series) - len(series.finite())
    bad = f", not finite at {missing:,} points" * bool(missing)
    return Plot(
        name=series.name,
        lines=[line(*pair) for pair in zip(drawn, thinned, strict=True)],
        gaps=_stretches(across(thinned[0].steps), ~np.isfinite(thinned[0].values)),
        x_ticks=[(round(float(across(step)), 1), f"{step:.0f}") for step in x_values],
        y_ticks=list(zip(down(y_values).round(1).tolist(), _labels(y_values), strict=True)),
        is_log=is_log,
        has_own_steps=span is not None and not is_shared,
        mark=(round(float(across(mark)), 1), mark) if mark is not None and first <= mark <= last else None,
        description=f"{series.name} from step {own[0]} to {own[1]}, between {number(low)} and {number(high)}{bad}",
    )


def _path(x: Floats, y: Floats) -> str:
    parts, pen_down = [], False
    for across, down in zip((x * 10).tolist(), (y * 10).tolist(), strict=True):
        if not math.isnan(down):
            # A move is followed by a line of no length, so that a lone point shows as a dot.
            parts.append(f"L{across:.0f} {down:.0f}" if pen_down else f"M{across:.0f} {down:.0f}h0")
        pen_down = not math.isnan(down)
    return "".join(parts)


def _stretches(x: Floats, mask: np.ndarray) -> list[tuple[float, float]]:
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)
    return [(round(x[begin], 1), round(x[end - 1] - x[begin], 1)) for begin, end in edges.tolist()]


def _round_values(low: float, high: float, count: int) -> Floats:
    rough = (high - low) / count
    if not rough > 1e-300:
        return np.array([float(low)])
    power = 10.0 ** math.floor(math.log10(rough))
    size = next(each * power for each in (1, 2, 5, 10) if each * power >= rough * 0.8)
    first = math.ceil(low / size)
    return np.array([(first + each) * size for each in range(math.floor(high / size) - first + 1)], float)


def _decades(bottom: float, top: float) -> Floats:
    powers = np.arange(math.ceil(max(bottom, -307)), math.floor(min(top, 308)) + 1)
    return np.array([10.0**power for power in powers[:: 1 + len(powers) // 5].tolist()])


def _labels(values: Floats) -> list[str]:
    short = [number(value) for value in values]
    return short if len(set(short)) == len(short) else [f"{value:.7g}" for value in values]
