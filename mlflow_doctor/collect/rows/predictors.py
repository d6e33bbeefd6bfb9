"""How much of the label one column accounts for by itself."""

from __future__ import annotations

import math

import numpy as np

from mlflow_doctor.collect.rows.sample import Sample, rounded
from mlflow_doctor.core.evidence.rows import Predictor

_FEWEST_ROWS = 100
_FEWEST_CHANGES = 30
"""With fewer changes of label than this to be expected, a column can fit them all by luck."""
_FEW_VALUES = 20
_FEWEST_ROWS_PER_CLASS = 5
_ROWS_OF_FIRST_LOOK = 400
_MOST_CELLS = 60_000
_WORTH_A_SECOND_LOOK = 0.3
_MOST_KEPT = 5


def find_predictors(sample: Sample, are_classes: bool, most_cells: int = _MOST_CELLS) -> list[Predictor]:
    """Return the columns that account for much of the label, best first. A few rows clear most columns."""
    if sample.labels is None or sample.log_chances is not None:
        return []
    # Copies of a row agree in each column, and a table may be sorted by its label.
    _, rows = np.unique(sample.hashes, return_index=True)
    rows = np.random.default_rng(0).permutation(np.sort(rows))
    columns = list(range(sample.cells.shape[1]))
    first_look = _ROWS_OF_FIRST_LOOK
    if are_classes:  # Each of many classes needs a few rows.
        wanted = 2 * _FEWEST_ROWS_PER_CLASS * len(np.unique(sample.labels))
        first_look = max(first_look, min(wanted, most_cells // len(columns)))
    shares = _shares(sample, sample.labels, rows[:first_look], columns, are_classes)
    suspects = [column for column in columns if not shares[column] < _WORTH_A_SECOND_LOOK]
    if not suspects:
        return []
    rows = rows[: max(first_look, most_cells // len(suspects))]
    shares = _shares(sample, sample.labels, rows, suspects, are_classes)
    best = sorted((column for column in suspects if shares[column] >= _WORTH_A_SECOND_LOOK), key=lambda c: -shares[c])
    return [
        Predictor(sample.names[column], rounded(shares[column]), bool(sample.distinct[column] < _FEW_VALUES))
        for column in best[:_MOST_KEPT]
    ]


def _shares(
    sample: Sample, labels: np.ndarray, rows: np.ndarray, columns: list[int], are_classes: bool
) -> dict[int, float]:
    cells = sample.cells[rows]
    cells[np.isnan(cells)] = -np.inf  # That a cell is missing can give the label away too.
    labels = labels[rows]
    return {column: _share_of_label(cells[:, column], labels, are_classes) for column in columns}


def _share_of_label(values: np.ndarray, labels: np.ndarray, may_be_classes: bool) -> float:
    """Return the share of the labels that the values account for, or NaN if the sample cannot tell."""
    if len(labels) < _FEWEST_ROWS:
        return math.nan
    _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    if not may_be_classes or len(counts) > len(labels) / _FEWEST_ROWS_PER_CLASS:
        return _squared_correlation(values, labels)
    return _share_of_classes(values, classes, counts)


def _share_of_classes(values: np.ndarray, classes: np.ndarray, counts: np.ndarray) -> float:
    """Return the share of the changes of class, from one row to the next, that sorting by the values removes.

    In the order of a column that gives the label away, the label almost never changes from one row to the next.
    """
    chance_of_change = 1 - ((counts / len(classes)) ** 2).sum()
    expected = (len(classes) - 1) * chance_of_change
    if expected < _FEWEST_CHANGES:
        return math.nan
    order = np.argsort(values, kind="stable")
    in_order = values[order]
    changes = np.diff(classes[order]) != 0
    same_value = in_order[1:] == in_order[:-1]
    has_few_values = (~same_value).sum() < max(_FEW_VALUES, len(counts))
    if has_few_values:
        unexplained = (changes & same_value).sum()
    else:
        unexplained = changes.sum() - (len(counts) - 1)
    return float(1 - unexplained / expected)


def _squared_correlation(values: np.ndarray, labels: np.ndarray) -> float:
    known = np.isfinite(values) & np.isfinite(labels)
    if known.sum() < len(labels) / 2:
        return 0.0
    is_constant = not np.ptp(values[known]) or not np.ptp(labels[known])
    if is_constant:
        return 0.0
    with np.errstate(all="ignore"):
        return float(np.corrcoef(values[known], labels[known])[0, 1] ** 2)
