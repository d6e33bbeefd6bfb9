"""Where hosted tracking stores differ from MLflow's own: limits, filters and links."""

from __future__ import annotations

from typing import TYPE_CHECKING
from urllib.parse import quote, urlencode, urlsplit

from mlflow_doctor.tracking import workspaces

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run as MlflowRun

LONGEST_TAG = 1000
"""Azure ML cuts a value here, which is the lowest limit of any store."""
LONGEST_HOSTED_DESCRIPTION = 5000
_AZURE_STATUSES = {"RUNNING": "Running", "FINISHED": "Finished"}


def is_server(tracking_uri: str) -> bool:
    return tracking_uri.startswith(("http:", "https:")) or is_hosted(tracking_uri)


def is_hosted(tracking_uri: str) -> bool:
    return tracking_uri.startswith(("databricks", "azureml:", "arn:"))


def is_azure(tracking_uri: str) -> bool:
    return tracking_uri.startswith("azureml:")


def status_filter(tracking_uri: str, status: str) -> str:
    """Return the filter that finds runs with this status, as the store spells it."""
    if is_azure(tracking_uri):
        status = _AZURE_STATUSES[status]
    return f"attributes.status = '{status}'"


def true_tag_filters(tracking_uri: str, tag: str) -> list[str]:
    """Return the filters that find runs whose tag is true. Each takes a search of its own.

    `set_tag(key, True)` stores "True", and Azure ML has no ILIKE.
    """
    if is_azure(tracking_uri):
        return [f"tags.`{tag}` = 'true'", f"tags.`{tag}` = 'True'"]
    return [f"tags.`{tag}` ILIKE 'true'"]


def page_link(tracking_uri: str, experiment_id: str, path: str = "", **query: str) -> str | None:
    """Return the link to a page under an experiment, relative to the store's UI.

    There is none for Azure ML, which has a UI of its own, with other pages.
    """
    if is_azure(tracking_uri):
        return None
    workspace = workspaces.current()
    if workspace not in (None, workspaces.DEFAULT):
        query["workspace"] = str(workspace)
    root = "/ml" if tracking_uri.startswith("databricks") else "#"
    link = f"{root}/experiments/{experiment_id}{path}"
    if query:
        link += f"?{urlencode(query, quote_via=quote)}"
    return link


def run_link(tracking_uri: str, run: MlflowRun, artifact: str = "") -> str | None:
    """Return the link to a run's page, or to one of its artifacts, relative to the store's UI."""
    path = f"/runs/{run.info.run_id}"
    if artifact:
        path += f"/artifacts/{artifact}"
    return page_link(tracking_uri, run.info.experiment_id, path)


def run_url(client: MlflowClient, run: MlflowRun, ui_url: str | None = None, artifact: str = "") -> str | None:
    """Return the address of a run's page, without credentials. `ui_url` stands in for a store that is no server."""
    uri = client.tracking_uri
    if ui_url is None and uri.startswith("databricks"):
        ui_url = client._tracking_client.store.get_host_creds().host
    parts = urlsplit(ui_url or uri)
    link = run_link(uri, run, artifact)
    if link is None or parts.scheme not in ("http", "https"):
        return None
    host = parts.netloc.rpartition("@")[2]
    return f"{parts.scheme}://{host}{parts.path.rstrip('/')}/{link.lstrip('/')}"
