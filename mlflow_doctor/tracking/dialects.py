"""Where hosted tracking stores differ from MLflow's own: limits, filters and links."""

from __future__ import annotations

from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from mlflow_doctor.tracking import workspaces

LONGEST_TAG = 1000
"""Azure ML cuts a value here, which is the lowest limit of any store."""
LONGEST_HOSTED_DESCRIPTION = 5000


def is_server(tracking_uri: str) -> bool:
    return tracking_uri.startswith(("http:", "https:")) or is_hosted(tracking_uri)


def is_hosted(tracking_uri: str) -> bool:
    return tracking_uri.startswith(("databricks", "azureml:", "arn:"))


def is_azure(tracking_uri: str) -> bool:
    return tracking_uri.startswith("azureml:")


def status_filter(tracking_uri: str, status: str) -> str:
    azure = {"RUNNING": "Running", "FINISHED": "Finished"}
    return f"attributes.status = '{azure[status] if is_azure(tracking_uri) else status}'"


def true_tag_filters(tracking_uri: str, tag: str) -> list[str]:
    """One search for each of these. `set_tag(key, True)` stores "True", and Azure ML has no ILIKE."""
    tests = ["= 'true'", "= 'True'"] if is_azure(tracking_uri) else ["ILIKE 'true'"]
    return [f"tags.`{tag}` {test}" for test in tests]


def page_link(tracking_uri: str, experiment_id: str, path: str = "", **query: str) -> str | None:
    """A page under an experiment, relative to the store's UI. Azure ML has a UI of its own, with other pages."""
    if is_azure(tracking_uri):
        return None
    if (workspace := workspaces.current()) not in (None, workspaces.DEFAULT):
        query["workspace"] = str(workspace)
    root = "/ml" if tracking_uri.startswith("databricks") else "#"
    return f"{root}/experiments/{experiment_id}{path}" + f"?{urlencode(query, quote_via=quote)}" * bool(query)


def run_link(tracking_uri: str, run: Any, artifact: str = "") -> str | None:
    path = f"/runs/{run.info.run_id}" + f"/artifacts/{artifact}" * bool(artifact)
    return page_link(tracking_uri, run.info.experiment_id, path)


def run_url(client: Any, run: Any, ui_url: str | None = None) -> str | None:
    """The run's page, without any credentials of the URI. `ui_url` stands in for a store that is no server."""
    uri = client.tracking_uri
    if ui_url is None and uri.startswith("databricks"):
        ui_url = client._tracking_client.store.get_host_creds().host
    parts, link = urlsplit(ui_url or uri), run_link(uri, run)
    if link is None or parts.scheme not in ("http", "https"):
        return None
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}/{link.lstrip('/')}"
