"""Compares how each column is spread in two samples."""

from __future__ import annotations

import math

import numpy as np

from mlflow_doctor.collect.rows.sample import Sample, drifts, rounded
from mlflow_doctor.core.evidence.rows import MovedColumn, Shift

_FEWEST_ROWS = 20
_FAR = 0.4
_NOISE = 2.2
"""Over the root of the number of rows, this is a distance that two samples of one column almost never reach."""
_FACTOR = 3.0
_ALIKE = 0.05
_MANY_VALUES = 20
_MOST_KEPT = 12
_POINTS = 50
_TOLERANCE = 0.25
"""Part of a standardised table has its mean and its deviation within this of 0 and 1."""
_MOST = 0.75


def measure_shift(trained: Sample, given: Sample) -> Shift | None:
    columns = [column for column in trained.numeric if column not in given.texts]
    rows = min(len(trained.thinned), len(given.thinned))
    if not columns or rows < _FEWEST_ROWS:
        return None
    noise = _NOISE / math.sqrt(rows)
    before = {column: _finite(trained.sorted_columns[column]) for column in columns}
    now = {column: _finite(given.sorted_columns[column]) for column in columns}
    columns = [column for column in columns if len(before[column]) >= _FEWEST_ROWS]
    moved = [column for column in columns if _has_moved(before[column], now[column], noise)]
    shift = Shift(compared=len(columns), moved=len(moved))
    for column in moved[:_MOST_KEPT]:
        found = _describe(trained, column, before[column], now[column])
        distances = {other: _distance(before[other], now[column]) for other in moved if other != column}
        closest = min(distances, key=distances.__getitem__, default=None)
        if closest is not None and distances[closest] < min(_ALIKE + noise, found.distance / 2):
            found.resembles = trained.names[closest]
        shift.columns.append(found)
    if moved:
        was_standard = _are_standardised([before[column] for column in moved])
        is_standard = _are_standardised([now[column] for column in moved])
        if was_standard != is_standard:
            shift.standardised = "training" if was_standard else "given"
    return shift


def _finite(values: np.ndarray) -> np.ndarray:
    return values[np.isfinite(values)]


def _has_moved(before: np.ndarray, now: np.ndarray, noise: float) -> bool:
    if len(now) < _FEWEST_ROWS:
        return not len(now)
    distance = _distance(before, now)
    factor = _factor(before, now)
    is_scaled = factor is not None and not 1 / _FACTOR < factor < _FACTOR
    return distance > noise and (distance > _FAR or is_scaled)


def _distance(before: np.ndarray, now: np.ndarray) -> float:
    """Return the largest gap between the cumulative distributions of two sorted columns."""
    if not len(now):
        return 1.0
    points = np.concatenate([values[:: len(values) // _POINTS + 1] for values in (before, now)])
    gaps = np.searchsorted(before, points, "right") / len(before) - np.searchsorted(now, points, "right") / len(now)
    return float(np.abs(gaps).max())


def _width(values: np.ndarray) -> float:
    tenth = len(values) // 10
    return float(values[-1 - tenth] - values[tenth])


def _factor(before: np.ndarray, now: np.ndarray) -> float | None:
    if not len(now) or not _width(before) or not _width(now):
        return None
    return rounded(_width(now) / _width(before))


def _moments(values: np.ndarray) -> tuple[float, float]:
    # The mean of one value would be that value.
    if not len(values) or values[0] == values[-1]:
        return math.nan, 0.0
    return rounded(values.mean()), rounded(values.std())


def _describe(trained: Sample, column: int, before: np.ndarray, now: np.ndarray) -> MovedColumn:
    is_constant = not len(now) or now[0] == now[-1]
    return MovedColumn(
        name=trained.names[column],
        trained=_moments(before),
        given=_moments(now),
        distance=rounded(_distance(before, now)),
        factor=_factor(before, now),
        drifts=_goes_on(before, now) or drifts(trained.cells[:, column]),
        is_blank=bool(is_constant and trained.distinct[column] >= _MANY_VALUES),
    )


def _goes_on(before: np.ndarray, now: np.ndarray) -> bool:
    """Return whether sorted values begin where the earlier ones ended, as the time does after a split by it."""
    if not len(now) or now[0] == now[-1]:
        return False
    return bool(before[-1] <= now[0] and now[-1] - before[-1] <= before[-1] - before[0])


def _are_standardised(columns: list[np.ndarray]) -> bool:
    return sum(map(_is_standardised, columns)) >= _MOST * len(columns)


def _is_standardised(values: np.ndarray) -> bool:
    if not len(values):
        return False
    has_unit_deviation = abs(values.mean()) < _TOLERANCE and abs(values.std() - 1) < _TOLERANCE
    has_unit_range = abs(values[0]) < _TOLERANCE and abs(values[-1] - 1) < _TOLERANCE
    return bool(has_unit_deviation or has_unit_range)
