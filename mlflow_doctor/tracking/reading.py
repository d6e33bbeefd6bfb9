"""Reads whole metric histories from a store. Never the sampling endpoint, which drops NaNs and spikes."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from mlflow_doctor.core.series import Series
from mlflow_doctor.core.summary import Summary
from mlflow_doctor.tracking import rest, sql

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run as MlflowRun

Row = tuple[int, int, float]
"""Timestamp in milliseconds, step and value."""

_LATE_MILLISECONDS = 60_000
"""Points of an asynchronous logger may arrive late, so a refresh reads this much of the history again."""


def read_series(client: MlflowClient, run_id: str, name: str, since: int | None = None) -> Series:
    """Return a metric in the order it was logged. With `since`, in milliseconds, only later points are returned."""
    rows = sql.read_rows(client, run_id, name, since)
    if rows is not None:
        return _series(name, rows)
    rows = rest.read_rows(client, run_id, name)
    if not rows:
        rows = [(metric.timestamp, metric.step, metric.value) for metric in client.get_metric_history(run_id, name)]
    if since is not None:
        rows = [row for row in rows if row[0] > since]
    return _series(name, rows)


def refresh(client: MlflowClient, run_id: str, name: str, latest: Row, known: Series | None) -> Series:
    """Return `known` with whatever has been logged since. A SQL store sends only the new points; a server cannot."""
    if not known or known.times is None:
        return read_series(client, run_id, name)
    timestamp, step, _ = latest
    ends_at_highest_step = known.steps[-1] == known.steps.max()
    has_latest_point = step == known.steps[-1] and timestamp / 1000 <= known.times[-1]
    if not sql.can_read(client) and ends_at_highest_step and has_latest_point:
        return known
    since = round(known.times[-1] * 1000) - _LATE_MILLISECONDS
    old = known[known.times <= since / 1000]
    new = read_series(client, run_id, name, since)
    parts = zip((old.steps, old.values, old.times), (new.steps, new.values, new.times), strict=True)
    return Series(name, *(np.concatenate(pair) for pair in parts))  # type: ignore[arg-type]


def _series(name: str, rows: Sequence[Row]) -> Series:
    points = np.array(rows, dtype=[("time", np.int64), ("step", np.int64), ("value", np.float64)])
    points = points[np.lexsort((points["value"], points["step"], points["time"]))]
    values = points["value"].copy()
    clipped = np.abs(values) == sys.float_info.max  # SQL stores keep infinity as the largest float.
    values[clipped] = np.copysign(np.inf, values[clipped])
    return Series(name, points["step"].copy(), values, points["time"] / 1000)


def latest_metrics(run: MlflowRun) -> dict[str, Row]:
    """Return the point at the highest step of each metric, which comes with the run at no further cost."""
    return {metric.key: (metric.timestamp, metric.step, metric.value) for metric in run.data.to_proto().metrics}


def worth_reading(wants: Callable[[str], bool], latest: Mapping[str, Row]) -> list[str]:
    """Return the metrics that a rule asks for, and any other that ends on a value that is not finite."""
    return [name for name, (_, _, value) in latest.items() if wants(name) or not _was_finite(value)]


def _was_finite(stored_value: float) -> bool:
    return abs(stored_value) < sys.float_info.max


def summaries_of_unread(
    latest: Mapping[str, Row], read: Iterable[str], earlier: Mapping[str, Summary]
) -> dict[str, Summary]:
    """Return a summary of each metric that was not read.

    It is what the live process knew, if nothing was logged since. Otherwise it holds just the last value.
    """
    summaries = {}
    for name in sorted(latest.keys() - set(read)):
        _, _, last = latest[name]
        known = earlier.get(name)
        if known and math.isclose(known.last, last):
            summaries[name] = known
        else:
            summaries[name] = Summary(last=last, only_last=True)
    return summaries
