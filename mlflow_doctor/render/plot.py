"""A series as the shapes and labels of a small plot. Positions are in percent, so text keeps its size at any width."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from mlflow_doctor.core.series import Floats, Series
from mlflow_doctor.core.text import number

COLUMNS = 400
"""About one for each pixel or two. Each keeps its lowest and highest point, so every spike and NaN is drawn."""


@dataclass(frozen=True)
class Plot:
    name: str
    line: str
    """An SVG path in a box of 1000 by 1000."""
    trend: str
    gaps: list[tuple[float, float]]
    """The left edge and width of each stretch that is not finite."""
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    is_log: bool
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


def plot(series: Series, mark: int | None = None) -> Plot:
    points = thin(series)
    finite = np.isfinite(points.values)
    low, high = (points.values[finite].min(), points.values[finite].max()) if finite.any() else (0.0, 1.0)
    is_log = bool(low > 0 and high / 50 > low and series.role != "lr")
    first, last = int(series.steps[0]), max(int(series.steps[-1]), int(series.steps[0]) + 1)
    bottom, top = (math.log10(low), math.log10(high)) if is_log else (max(low, -1e300), min(high, 1e300))
    margin = (top - bottom) * 0.08 or abs(top) * 0.1 or 1.0
    bottom, top = bottom - margin, top + margin

    def across(steps: np.ndarray | float) -> Floats:
        return np.asarray((np.asarray(steps, float) - first) / (last - first) * 100)

    def down(values: Floats) -> Floats:
        with np.errstate(all="ignore"):
            return (top - (np.log10(values) if is_log else np.clip(values, bottom, top))) / (top - bottom) * 100

    x = across(points.steps)
    is_noisy = len(series) >= 150 and series.noise() > (high - low) / 200 and series.role != "lr"
    trend = series.blocks(60) if is_noisy else series[:0]
    y_values = _decades(bottom, top) if is_log else _round_values(bottom, top, 4)
    x_values = [step for step in _round_values(first, last, 5).tolist() if step.is_integer()]
    bad = f", not finite at {len(series) - len(series.finite()):,} points" * (not finite.all())
    return Plot(
        name=series.name,
        line=_path(x, np.where(finite, down(points.values), np.nan)),
        trend=_path(across((trend.steps + np.r_[first, trend.steps][:-1]) / 2), down(trend.values)),
        gaps=_stretches(x, ~finite),
        x_ticks=[(round(float(across(step)), 1), f"{step:,.0f}") for step in x_values],
        y_ticks=list(zip(down(y_values).round(1).tolist(), _labels(y_values), strict=True)),
        is_log=is_log,
        mark=(round(float(across(mark)), 1), mark) if mark is not None and first <= mark <= last else None,
        description=f"{series.name} from step {first} to {last}, between {number(low)} and {number(high)}{bad}",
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
