"""Samples the columns of a dataset that could name a group, such as a customer, to compare them across the split."""

from __future__ import annotations

import numpy as np

from mlflow_doctor.collect.dataset.columns import Plan
from mlflow_doctor.collect.dataset.predictors import Sampler, sortable
from mlflow_doctor.collect.rows.reading import as_numbers
from mlflow_doctor.collect.rows.sample import Sample

_MOST_ROWS = 10_000
_MOST_COLUMNS = 8
_FEWEST_VALUES = 20


def sample_groups(plan: Plan, rows: int, draw: Sampler) -> Sample | None:
    """Return the first rows of the columns that have many values and repeat some, or None if there are none."""
    columns = [
        column
        for column in (*plan.inputs, *plan.ids)
        if _FEWEST_VALUES <= column.distinct < len(column.sample) and not column.is_prose
    ]
    columns = sorted(columns, key=lambda column: -column.distinct)[:_MOST_COLUMNS]
    if plan.label is None or plan.label.is_prose or not columns:
        return None
    drawn = [row[1:] for row in draw([plan.label, *columns], _MOST_ROWS, False) if row[1]]
    if not drawn:
        return None
    labels, *cells = (
        as_numbers(sortable(column, [row[place] for row in drawn]))
        for place, column in enumerate([plan.label, *columns])
    )
    names = [repr(column.name) for column in columns]
    return Sample(max(rows, len(drawn)), len(columns), np.arange(len(drawn)), np.array(cells).T, names, labels=labels)
