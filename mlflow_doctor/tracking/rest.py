"""A quicker way to a whole history on a tracking server: the endpoint of MLflow's own UI, which skips protobuf."""

from __future__ import annotations

from typing import Any

_ENDPOINT = "/ajax-api/2.0/mlflow/metrics/get-history-bulk"
MOST_POINTS = 25_000
"""The server cuts its answer off here, and does not say so."""

_without_endpoint: set[str] = set()


def read_rows(client: Any, run_id: str, name: str) -> list[tuple[int, int, float]] | None:
    """Timestamp, step and value of each point, or None if this history must be read through the public API."""
    if not client.tracking_uri.startswith("http") or client.tracking_uri in _without_endpoint:
        return None
    from mlflow.utils.rest_utils import http_request

    credentials = client._tracking_client.store.get_host_creds()
    query = {"run_id": run_id, "metric_key": name, "max_results": MOST_POINTS}
    response = http_request(credentials, _ENDPOINT, "GET", params=query)
    try:
        rows = [(int(m["timestamp"]), int(m["step"]), float(m["value"])) for m in response.json()["metrics"]]
    except (ValueError, KeyError, TypeError):  # A gateway may pass on only the public API.
        _without_endpoint.add(client.tracking_uri)
        return None
    return rows if 0 < len(rows) < MOST_POINTS else None
