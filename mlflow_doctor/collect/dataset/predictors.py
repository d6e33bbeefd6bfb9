"""How much of the label each input column accounts for by itself, in a sample of rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mlflow_doctor.collect.dataset.columns import Column, Plan

Sampler = Callable[[Sequence[Column], int, bool], list[tuple[Any, ...]]]
"""Given columns, a number of rows and whether to draw from the whole dataset: each row's hash, and its cells."""

_MOST_CELLS, _FEWEST_ROWS, _MOST_ROWS = 200_000, 100, 5000
_MOST_COLUMNS = 1000
_WORTH_A_PASS = 0.9
"""Columns that account for less than this in the first rows are cleared, which spares most files a second reading."""
_FEWEST_CHANGES = 30
"""With fewer changes of label than this to be expected, a column can fit them all by luck."""
_FEW_VALUES = 20
_MOST_KEPT = 5


def predictors(plan: Plan, sample: Sampler) -> dict[str, float]:
    """The columns that account for most of the label, best first."""
    columns = [column for column in plan.inputs if not column.is_prose][:_MOST_COLUMNS]
    label = plan.label
    if label is None or label.is_prose or len(plan.inputs) < 2:
        return {}
    shares: dict[Column, float] = {}
    for whole in (False, True):
        if not columns:
            return {}
        rows = sample([label, *columns], min(_MOST_ROWS, _MOST_CELLS // len(columns)), whole)
        # Copies of a row agree in every column.
        rows = [row for row in {row[0]: row for row in rows}.values() if row[1]]
        rows = [rows[at] for at in np.random.default_rng(0).permutation(len(rows))]
        labels = _values(label, [row[1] for row in rows])
        shares = {
            column: _share(_values(column, [row[at] for row in rows]), labels, label.can_be_classes)
            for at, column in enumerate(columns, 2)
        }
        columns = [column for column in columns if not shares[column] < _WORTH_A_PASS]
    best = sorted((column for column in columns if not math.isnan(shares[column])), key=lambda each: -shares[each])
    return {column.name: round(shares[column], 4) for column in best[:_MOST_KEPT]}


def _values(column: Column, cells: list[str | None]) -> np.ndarray:
    """A missing cell sorts first, since being missing can give a label away too."""
    if not column.is_number:
        return np.array([(cell or "").lower() for cell in cells], str)
    numbers = np.array([_number(cell) for cell in cells], float)
    return np.where(np.isfinite(numbers), numbers, -np.inf)


def _number(cell: str | None) -> float:
    try:
        return float((cell or "").replace(",", "."))
    except ValueError:
        return math.nan


def _share(values: np.ndarray, labels: np.ndarray, may_be_classes: bool) -> float:
    """NaN if the sample cannot tell."""
    if len(labels) < _FEWEST_ROWS:
        return math.nan
    classes, counts = np.unique(labels, return_inverse=True)[1], np.unique(labels, return_counts=True)[1]
    if not may_be_classes or len(counts) > len(labels) / 5:
        return _squared_correlation(values, labels)
    # In the order of a column that gives the label away, the label almost never changes from one row to the next.
    order = np.argsort(values, kind="stable")
    changes, same_value = np.diff(classes[order]) != 0, values[order][1:] == values[order][:-1]
    expected = (len(labels) - 1) * (1 - ((counts / len(labels)) ** 2).sum())
    if expected < _FEWEST_CHANGES:
        return math.nan
    has_few_values = (~same_value).sum() < max(_FEW_VALUES, len(counts))
    return float(1 - ((changes & same_value).sum() if has_few_values else changes.sum() - len(counts) + 1) / expected)


def _squared_correlation(values: np.ndarray, labels: np.ndarray) -> float:
    if values.dtype.kind != "f" or labels.dtype.kind != "f":
        return 0.0
    known = np.isfinite(values) & np.isfinite(labels)
    if known.sum() < len(labels) / 2 or not np.ptp(values[known]) or not np.ptp(labels[known]):
        return 0.0
    with np.errstate(all="ignore"):
        return float(np.corrcoef(values[known], labels[known])[0, 1] ** 2)
