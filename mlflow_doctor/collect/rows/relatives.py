"""Finds evaluated rows that are no copies of training rows, yet are tied to some: by a group, by time or by distance.

Each measure comes with a control, since similar rows have similar labels in any data that can be learned.
"""

from __future__ import annotations

import numpy as np

from mlflow_doctor.collect.rows.sample import Sample, positions_among, rounded
from mlflow_doctor.core.evidence.rows import MeanOfLabel, Relatives

_FEWEST_ROWS = 30
MANY_VALUES = 20
"""A column with fewer values is a category, and names no group and no place."""
_MOST_GROUPINGS = 12
_MOST_GROUPED = 2000
_MOST_KEPT = 3
_WIDEST_COUNTER = 1.5
"""A column counts the rows if its whole numbers span at most this many times as many as there are rows."""
_RANKS = (0, 29, 119)
"""The nearest training row, and two further ones, which tell how fast distances grow where no row is related."""
_FEWEST_FOR_DISTANCES = 300
_FEWEST_DIMENSIONS = 4
_MOST_DIMENSIONS = 48
_MOST_MEASURED = 150
_MOST_CANDIDATES = 4000
_NEAR = 0.5
"""A near copy is at most this share as far away as the thirtieth row."""
_FEWEST_MEANS = 5
_LEAST_SHARE_OF_MEANS = 0.95


class _Labels:
    """The labels of both sides, and the error of taking a training row's for an evaluated row's."""

    def __init__(self, trained: np.ndarray, given: np.ndarray, are_classes: bool) -> None:
        self._trained = trained
        self._given = given
        self.are_classes = are_classes
        strangers = np.random.default_rng(0).integers(len(trained), size=len(given))
        self.blind_error = self._error(np.arange(len(given)), strangers)

    def _error(self, rows: np.ndarray, relatives: np.ndarray) -> float:
        gaps = self._given[rows] - self._trained[relatives]
        if self.are_classes:
            return float((gaps != 0).mean())
        return float((gaps**2).mean())

    def error(self, rows: np.ndarray, relatives: np.ndarray) -> float:
        return rounded(self._error(rows, relatives) / self.blind_error)

    def are_sorted_by_class(self, order: np.ndarray) -> bool:
        """Return whether each class of the training rows is one stretch in this order."""
        changes = int(np.count_nonzero(np.diff(self._trained[order])))
        return self.are_classes and changes < len(np.unique(self._trained))


def find_relatives(trained: Sample, given: Sample, are_classes: bool) -> list[Relatives]:
    labels = _labels(trained, given, are_classes)
    if labels is None:
        return []
    times = [_by_time(name, known, new, labels) for name, known, new in _clocks(trained, given)[:_MOST_KEPT]]
    return [*_groups(trained, given, labels), *filter(None, [*times, _by_distance(trained, given, labels)])]


def _groups(trained: Sample, given: Sample, labels: _Labels) -> list[Relatives]:
    """Return the columns whose values recur on both sides, those that tell most of the label first."""
    groups = [_by_group(trained, given, column, labels) for column in _groupings(trained, MANY_VALUES)]
    return sorted(filter(None, groups), key=lambda each: each.error - each.control_error)[:_MOST_KEPT]


def _labels(trained: Sample, given: Sample, are_classes: bool) -> _Labels | None:
    if trained.labels is None or given.labels is None or min(len(trained), len(given)) < _FEWEST_ROWS:
        return None
    labels = _Labels(trained.labels, given.labels, are_classes)
    if not labels.blind_error > 0:
        return None
    return labels


def _groupings(sample: Sample, fewest: int) -> list[int]:
    """Return the columns that have so many values and repeat some, those with most values first."""
    repeats = (np.diff(sample.sorted_columns, axis=1) == 0).any(axis=1)
    columns = np.flatnonzero(repeats & (sample.distinct >= fewest)).tolist()
    return sorted(columns, key=lambda column: -sample.distinct[column])[:_MOST_GROUPINGS]


def _by_group(trained: Sample, given: Sample, column: int, labels: _Labels) -> Relatives | None:
    """Measure the rows that share a value. The control has the next value, which is as telling in a measurement."""
    order = np.argsort(trained.cells[:, column])
    known = trained.cells[order, column]
    asked = positions_among(len(given), _MOST_GROUPED)
    values = given.cells[asked, column]
    first = np.searchsorted(known, values, "left")
    after = np.searchsorted(known, values, "right")
    has_group = (after > first) & ~np.isnan(values)
    if len(np.unique(values[has_group])) < MANY_VALUES:
        return None
    rows = asked[has_group]
    first = first[has_group]
    after = after[has_group]
    neighbours = np.where(after < len(known), after, first - 1)
    return Relatives(
        by="group",
        share=rounded(min(1.0, has_group.mean() / trained.coverage)),
        error=labels.error(rows, order[first]),
        control_error=labels.error(rows, order[neighbours]),
        column=trained.names[column],
        group_size=rounded((after - first).mean() / trained.coverage),
        of_classes=labels.are_classes,
    )


def _clocks(trained: Sample, given: Sample) -> list[tuple[str, np.ndarray, np.ndarray]]:
    """Return each column or index of dates, and each column that counts the rows, with its values on both sides."""
    clocks = [(name, times, given.times[name]) for name, times in trained.times.items() if name in given.times]
    if trained.width == 1:  # The model is a curve through that one column, and is meant to interpolate.
        return clocks
    for column in trained.numeric:
        values = trained.sorted_columns[column]
        is_dense = values[-1] - values[0] <= _WIDEST_COUNTER * (trained.rows + given.rows)
        if trained.distinct[column] == len(values) and is_dense and not (values % 1).any():
            clocks.append((trained.names[column], trained.cells[:, column], given.cells[:, column]))
    return clocks


def _by_time(name: str, known: np.ndarray, new: np.ndarray, labels: _Labels) -> Relatives | None:
    """Measure the rows that lie between two training rows, against the one that comes just after them."""
    order = np.argsort(known)
    after = np.searchsorted(known[order], new, "right")
    rows = np.flatnonzero((after > 0) & (after < np.isfinite(known).sum()))
    if len(rows) < _FEWEST_ROWS:
        return None
    # Rows of one block of time all have the same training row after them, and that is a sound split.
    gaps = len(np.unique(after[rows]))
    if gaps < _FEWEST_ROWS:
        return None
    if labels.are_sorted_by_class(order):  # The rows were numbered class by class, and are no series.
        return None
    return Relatives("time", rounded(len(rows) / len(new)), labels.error(rows, order[after[rows]]), column=name)


def _by_distance(trained: Sample, given: Sample, labels: _Labels) -> Relatives | None:
    """Measure the rows whose nearest training row is far nearer than the density around them accounts for."""
    columns = [column for column in trained.numeric if trained.distinct[column] >= MANY_VALUES][:_MOST_DIMENSIONS]
    if len(columns) < _FEWEST_DIMENSIONS or len(trained) < _FEWEST_FOR_DISTANCES:
        return None
    candidates = positions_among(len(trained), _MOST_CANDIDATES)
    measured = positions_among(len(given), _MOST_MEASURED)
    known = np.nan_to_num(trained.cells[:, columns][candidates], posinf=0, neginf=0)
    new = np.nan_to_num(given.cells[:, columns][measured], posinf=0, neginf=0)
    centre = known.mean(axis=0)
    scale = known.std(axis=0) + np.finfo(float).tiny
    known = (known - centre) / scale
    new = (new - centre) / scale
    squares = (new**2).sum(axis=1)[:, None] + (known**2).sum(axis=1) - 2 * new @ known.T
    closest = np.argpartition(squares, _RANKS[-1], axis=1)[:, : _RANKS[-1] + 1]
    in_order = np.argsort(np.take_along_axis(squares, closest, axis=1), axis=1)
    ranked = np.take_along_axis(closest, in_order[:, _RANKS], axis=1)
    nearest, further, furthest = np.sqrt(np.maximum(np.take_along_axis(squares, ranked, axis=1), 0)).T
    # Among unrelated rows, the distance grows as a power of the rank, whatever the dimension.
    power = np.log(_RANKS[1] + 1) / np.log((_RANKS[2] + 1) / (_RANKS[1] + 1))
    expected = (further / furthest) ** power
    is_near = nearest / further < np.minimum(_NEAR, expected**2)
    if is_near.sum() < _FEWEST_ROWS / 2:
        return None
    rows = measured[is_near]
    return Relatives(
        by="distance",
        share=rounded(is_near.mean()),
        error=labels.error(rows, candidates[ranked[is_near, 0]]),
        control_error=labels.error(rows, candidates[ranked[is_near, 2]]),
    )


def find_means_of_label(trained: Sample, given: Sample) -> list[MeanOfLabel]:
    """Return the columns that were made by averaging the label over both sides. That needs all the rows."""
    if trained.labels is None or given.labels is None or trained.coverage < 1 or given.coverage < 1:
        return []
    labels = np.concatenate([trained.labels, given.labels])
    found = []
    for column in _groupings(trained, _FEWEST_MEANS):
        values = np.concatenate([trained.cells[:, column], given.cells[:, column]])
        if not labels.min() <= values.min() <= values.max() <= labels.max() or np.allclose(values, labels):
            continue
        means, groups, sizes = np.unique(values, return_inverse=True, return_counts=True)
        is_mean = np.isclose(np.bincount(groups, labels) / sizes, means, rtol=1e-6)
        holds_given = np.bincount(groups[len(trained) :], minlength=len(means)) > 0
        if is_mean[holds_given].mean() >= _LEAST_SHARE_OF_MEANS:
            found.append(MeanOfLabel(trained.names[column], rounded(len(labels) / len(means))))
    return found[:_MOST_KEPT]
