"""Tables that hold several runs, as the charts of MLflow's and W&B's UIs are exported.

MLflow's is split by `Run ID`. W&B's is split by the run's name before ` - `, and its `__MIN` and `__MAX` columns are
left out.
"""

from __future__ import annotations

from array import array
from collections.abc import Sequence

import numpy as np

from mlflow_doctor.collect.logs import names
from mlflow_doctor.collect.logs.limits import check_runs
from mlflow_doctor.collect.logs.table import Table
from mlflow_doctor.core.errors import InputError

_RANGES = ("__MIN", "__MAX")


def runs_of(table: Table) -> list[tuple[str, Table]]:
    """Return the name and the table of each run."""
    return _by_run_id(table) or _by_column_name(table) or [("", table)]


def _by_run_id(table: Table) -> list[tuple[str, Table]]:
    """Split a table in which a column says whose each row is, as MLflow's does."""
    ids = _rows_by_label(table, names.RUN_IDS)
    if len(ids) < 2:
        return []
    check_runs(table.path, len(ids))
    if len(ids) == table.length:
        raise InputError(f"{table.path} has one row for each run, and so no curve. Export a chart, or use `scan`.")
    titles = _rows_by_label(table, names.RUN_NAMES)
    title_of = {row: title for title, rows in titles.items() for row in rows}
    every_column = {name: name for name in table.columns}
    runs = []
    for run_id, rows in ids.items():
        title = title_of.get(rows[0], run_id)
        runs.append((title, table.part(np.asarray(rows), every_column)))
    return runs


def _rows_by_label(table: Table, kinds: Sequence[str]) -> dict[str, array[int]]:
    """Return the rows that hold each text, in the column of the first of these kinds that the table has."""
    by_kind = {names.plain(name): labels for name, labels in table.labels.items()}
    for kind in kinds:
        if kind in by_kind:
            return by_kind[kind]
    return {}


def _by_column_name(table: Table) -> list[tuple[str, Table]]:
    """Split a table whose columns are named `<run> - <metric>`, as W&B's are."""
    named = [name for name in table.columns if " - " in name]
    is_export = any(name.endswith(_RANGES) for name in named) or table.path.name.startswith("wandb_export")
    if not is_export:
        return []
    shared = {name: name for name in table.columns if " - " not in name}
    columns_by_run: dict[str, dict[str, str]] = {}
    for name in named:
        run, _, metric = name.rpartition(" - ")
        if not metric.endswith(_RANGES) and table.columns[name].rows:
            columns_by_run.setdefault(run, {})[name] = metric
    check_runs(table.path, len(columns_by_run))
    runs = []
    for run, own in columns_by_run.items():
        rows = np.unique(np.concatenate([table.columns[name].rows for name in own]))
        runs.append((run, table.part(rows, shared | own)))
    return runs
