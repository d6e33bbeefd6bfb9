"""Finds the runs that were going on at some time since a given moment."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from mlflow_doctor.tracking.connect import find_runs
from mlflow_doctor.tracking.dialects import is_azure
from mlflow_doctor.tracking.reading import latest_metrics

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run as MlflowRun

_SILENT_MILLISECONDS = 86_400_000
"""A RUNNING run counts for this long after its last point, so that one which died just before a scan is in the next."""


def find_recent_runs(
    client: MlflowClient, experiment_ids: Sequence[str], filter_string: str, since: float
) -> Iterator[MlflowRun]:
    """Yield the matching runs that began, ended or were still running since then, in seconds since the epoch."""
    moment = round(since * 1000)
    # MLflow's filters have no OR, so each way of being recent takes a search.
    searches = [
        f"attributes.start_time >= {moment}",
        f"attributes.start_time < {moment} AND attributes.end_time >= {moment}",
        f"attributes.start_time < {moment} AND attributes.status = 'RUNNING'",
    ]
    if is_azure(client.tracking_uri):  # It cannot search by time.
        searches = [""]
    seen: set[str] = set()
    for search in searches:
        for run in find_runs(client, experiment_ids, " AND ".join(filter(None, (filter_string, search)))):
            if run.info.run_id not in seen and _last_active(run) >= moment:
                seen.add(run.info.run_id)
                yield run


def _last_active(run: MlflowRun) -> int:
    """Return the last time at which a run counts as going on, in milliseconds."""
    times: list[int] = [run.info.start_time or 0, run.info.end_time or 0]
    if run.info.status != "RUNNING":
        return max(times)
    times += [timestamp for timestamp, _, _ in latest_metrics(run).values()]
    return max(times) + _SILENT_MILLISECONDS
