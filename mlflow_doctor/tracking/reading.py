"""Reads whole metric histories from a store. Never the sampling endpoint, which drops NaNs and spikes."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from mlflow_doctor.core.series import Series
from mlflow_doctor.core.summary import Summary
from mlflow_doctor.tracking import rest, sql

Row = tuple[int, int, float]
"""Timestamp in milliseconds, step and value."""


def read_series(client: Any, run_id: str, name: str, since: int | None = None) -> Series:
    """A metric in the order it was logged. With `since`, only what has a later timestamp, in milliseconds."""
    rows = sql.read_rows(client, run_id, name, since)
    if rows is None:
        rows = rest.read_rows(client, run_id, name)
        rows = rows or [(m.timestamp, m.step, m.value) for m in client.get_metric_history(run_id, name)]
        rows = rows if since is None else [row for row in rows if row[0] > since]
    return _series(name, rows)


def refresh(client: Any, run_id: str, name: str, latest: Row, known: Series | None) -> Series:
    """`known` with whatever has been logged since. A SQL store sends only the new points; a server cannot."""
    if not known or known.times is None:
        return read_series(client, run_id, name)
    highest = int(known.steps.max())
    if not sql.can_read(client) and latest[1] == highest == known.steps[-1] and latest[0] / 1000 <= known.times[-1]:
        return known
    # Points of an asynchronous logger may arrive late, so the last minute is read again.
    since = round(known.times[-1] * 1000) - 60_000
    old, new = known[known.times <= since / 1000], read_series(client, run_id, name, since)
    parts = zip((old.steps, old.values, old.times), (new.steps, new.values, new.times), strict=True)
    return Series(name, *(np.concatenate(pair) for pair in parts))  # type: ignore[arg-type]


def _series(name: str, rows: Sequence[Row]) -> Series:
    points = np.array(rows, dtype=[("time", np.int64), ("step", np.int64), ("value", np.float64)])
    points = points[np.lexsort((points["value"], points["step"], points["time"]))]
    values = points["value"].copy()
    clipped = np.abs(values) == sys.float_info.max  # SQL stores keep infinity as the largest float.
    values[clipped] = np.copysign(np.inf, values[clipped])
    return Series(name, points["step"].copy(), values, points["time"] / 1000)


def latest_metrics(run: Any) -> dict[str, Row]:
    """The point at the highest step of each metric, which comes with the run at no further cost."""
    return {metric.key: (metric.timestamp, metric.step, metric.value) for metric in run.data.to_proto().metrics}


def worth_reading(wants: Callable[[str], bool], latest: Mapping[str, Row]) -> list[str]:
    """The metrics that a rule asks for, and any other that ends on a value that is not finite."""
    return [name for name, row in latest.items() if wants(name) or not abs(row[2]) < sys.float_info.max]


def summaries_of_unread(
    latest: Mapping[str, Row], read: Iterable[str], earlier: Mapping[str, Summary]
) -> dict[str, Summary]:
    """What the live process knew of each, if nothing was logged since. Otherwise just the last value."""
    summaries = {}
    for name in latest.keys() - set(read):
        last, known = latest[name][2], earlier.get(name)
        unchanged = known is not None and math.isclose(known.last, last)
        summaries[name] = known if known and unchanged else Summary(last=last, only_last=True)
    return dict(sorted(summaries.items()))
