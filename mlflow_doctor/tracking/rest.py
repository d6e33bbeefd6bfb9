"""A quicker way to a whole history on a tracking server: the endpoint of MLflow's own UI, which skips protobuf."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mlflow import MlflowClient

_ENDPOINT = "/ajax-api/2.0/mlflow/metrics/get-history-bulk"
MOST_POINTS = 25_000
"""The server cuts its answer off here, and does not say so."""

_without_endpoint: set[str] = set()


def read_rows(client: MlflowClient, run_id: str, name: str) -> list[tuple[int, int, float]] | None:
    """Return the timestamp, step and value of each point, or None if the history needs the public API."""
    if not client.tracking_uri.startswith("http") or client.tracking_uri in _without_endpoint:
        return None
    from mlflow.utils.rest_utils import http_request

    credentials = client._tracking_client.store.get_host_creds()
    query = {"run_id": run_id, "metric_key": name, "max_results": MOST_POINTS}
    response = http_request(credentials, _ENDPOINT, "GET", params=query)
    try:
        points = response.json()["metrics"]
        rows = [(int(point["timestamp"]), int(point["step"]), float(point["value"])) for point in points]
    except (ValueError, KeyError, TypeError):  # A gateway may pass on only the public API.
        _without_endpoint.add(client.tracking_uri)
        return None
    if not rows or len(rows) >= MOST_POINTS:
        return None
    return rows
