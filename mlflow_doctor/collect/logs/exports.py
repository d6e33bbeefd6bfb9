"""Tables that hold several runs, as the charts of MLflow's and W&B's UIs are exported."""

from __future__ import annotations

import numpy as np

from mlflow_doctor.collect.logs import names
from mlflow_doctor.collect.logs.limits import check_runs
from mlflow_doctor.collect.logs.table import Table
from mlflow_doctor.core.errors import InputError

_RANGES = ("__MIN", "__MAX")


def runs_of(table: Table) -> list[tuple[str, Table]]:
    """The name and the table of each run."""
    return _by_run_id(table) or _by_column_name(table) or [("", table)]


def _by_run_id(table: Table) -> list[tuple[str, Table]]:
    by_kind = {names.plain(name): labels for name, labels in table.labels.items()}
    ids = next((by_kind[kind] for kind in names.RUN_IDS if kind in by_kind), {})
    if len(ids) < 2:
        return []
    check_runs(table.path, len(ids))
    if len(ids) == table.length:
        raise InputError(f"{table.path} has one row for each run, and so no curve. Export a chart, or use `scan`.")
    titles = next((by_kind[kind] for kind in names.RUN_NAMES if kind in by_kind), {})
    title_of = {row: title for title, rows in titles.items() for row in rows}
    whole = {name: name for name in table.columns}
    return [(title_of.get(rows[0], run_id), table.part(np.asarray(rows), whole)) for run_id, rows in ids.items()]


def _by_column_name(table: Table) -> list[tuple[str, Table]]:
    """W&B names a column `<run> - <metric>`."""
    named = [name for name in table.columns if " - " in name]
    if not any(name.endswith(_RANGES) for name in named) and not table.path.name.startswith("wandb_export"):
        return []
    shared = {name: name for name in table.columns if " - " not in name}
    runs: dict[str, dict[str, str]] = {}
    for name in named:
        run, _, metric = name.rpartition(" - ")
        if not metric.endswith(_RANGES) and table.columns[name].rows:
            runs.setdefault(run, {})[name] = metric
    check_runs(table.path, len(runs))
    rows = {run: np.unique(np.concatenate([table.columns[name].rows for name in own])) for run, own in runs.items()}
    return [(run, table.part(rows[run], shared | own)) for run, own in runs.items()]
