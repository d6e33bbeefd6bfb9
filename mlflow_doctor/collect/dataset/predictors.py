"""How much of the label each input column accounts for by itself, in a sample of rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mlflow_doctor.collect.dataset.columns import Column, Plan
from mlflow_doctor.collect.rows.predictors import share_of_label

Sampler = Callable[[Sequence[Column], int, bool], list[tuple[Any, ...]]]
"""Given columns, a number of rows and whether to draw from the whole dataset: each row's hash, and its cells."""

_MOST_CELLS = 200_000
_MOST_ROWS = 5000
_MOST_COLUMNS = 1000
_WORTH_A_PASS = 0.9
"""Columns that account for less than this in the first rows are cleared, which spares most files a second reading."""
_MOST_KEPT = 5


def predictors(plan: Plan, sample: Sampler) -> dict[str, float] | None:
    """Return the columns that account for most of the label, best first, each with its share.

    Return None if there were too many columns to try them all, and none was found.
    """
    columns = [column for column in plan.inputs if not column.is_prose]
    label = plan.label
    if label is None or label.is_prose or len(plan.inputs) < 2:
        return {}
    suspects = list(_uncleared(label, columns[:_MOST_COLUMNS], sample, whole=False))
    shares = _uncleared(label, suspects, sample, whole=True)
    known = [column for column, share in shares.items() if not math.isnan(share)]
    if not known and len(columns) > _MOST_COLUMNS:
        return None
    known.sort(key=lambda column: -shares[column])
    return {column.name: round(shares[column], 4) for column in known[:_MOST_KEPT]}


def _uncleared(label: Column, columns: Sequence[Column], sample: Sampler, whole: bool) -> dict[Column, float]:
    """Return the share of each column that a sample does not clear. It is NaN where the sample cannot tell."""
    if not columns:
        return {}
    count = min(_MOST_ROWS, _MOST_CELLS // len(columns))
    rows = _shuffled_cells(sample([label, *columns], count, whole))
    labels = sortable(label, [row[0] for row in rows])
    shares = {}
    for position, column in enumerate(columns, 1):
        values = sortable(column, [row[position] for row in rows])
        share = share_of_label(values, labels, may_be_classes=label.can_be_classes)
        if math.isnan(share) or share >= _WORTH_A_PASS:
            shares[column] = share
    return shares


def _shuffled_cells(drawn: list[tuple[Any, ...]]) -> list[tuple[str | None, ...]]:
    """Return the cells of the rows that have a label, in a fixed random order.

    Each row is taken once, since its copies agree in every column.
    """
    cells_by_hash = {row[0]: row[1:] for row in drawn}
    labelled = [cells for cells in cells_by_hash.values() if cells[0]]
    order = np.random.default_rng(0).permutation(len(labelled))
    return [labelled[position] for position in order]


def sortable(column: Column, cells: list[str | None]) -> np.ndarray:
    """Return cells as values that can be sorted. A missing cell comes first, since that can give a label away too."""
    if not column.is_number:
        return np.array([(cell or "").lower() for cell in cells], str)
    numbers = np.array([_number(cell) for cell in cells], float)
    return np.where(np.isfinite(numbers), numbers, -np.inf)


def _number(cell: str | None) -> float:
    try:
        return float((cell or "").replace(",", "."))
    except ValueError:
        return math.nan
