"""Finds a loss whose cells turn empty while the rest of its table goes on, which is how pandas saves NaN."""

from __future__ import annotations

import numpy as np

from mlflow_doctor.collect.logs.table import Table
from mlflow_doctor.core.roles import recognise

_FEWEST_ROWS = 3
"""A closing evaluation or summary may take a row or two."""
_LONGEST_GAPS = 3
"""A loss that is logged now and then has stopped once this many of its longest gaps have passed."""


def loss_that_stops(table: Table) -> str | None:
    """Return a sentence if the training loss stops early, or else if the validation loss does."""
    roles = {name: recognise(name, {}).role for name in table.columns}
    first_rows = [column.rows[0] for column in table.columns.values() if column.rows]
    for role in ("loss", "eval_loss"):
        names = [name for name in table.columns if roles[name] == role]
        if not any(name in table.may_hide_nan for name in names):
            continue
        rows = np.unique(np.concatenate([table.columns[name].arrays()[0] for name in names]))
        if role == "loss" and not len(rows) and table.length >= _FEWEST_ROWS:
            return f"{names[0]} has no number in any row, and NaN is often saved so"
        if len(rows) < _FEWEST_ROWS:
            continue
        empty_rows = table.length - 1 - rows[-1]
        # A test pass or a second stage logs metrics of its own in place of this one. A closing row does not count.
        is_replaced = any(rows[-1] < first < rows[-1] + 1 + empty_rows / 2 for first in first_rows)
        if empty_rows >= _LONGEST_GAPS * np.diff(rows).max() and not is_replaced:
            return f"{names[0]} has no number after row {rows[-1] + 1:,} of {table.length:,}, and NaN is often saved so"
    return None
