"""A live run's address in its tracking store."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit


@dataclass(frozen=True, eq=False)
class TrackedRun:
    client: Any
    """An MlflowClient for the run's own store. Use it off the user's thread."""
    run_id: str
    tracking_uri: str
    known: Any = None
    """The run as MLflow returned it, if we saw that. Otherwise the store is asked on first use."""

    @cached_property
    def _info(self) -> Any:
        return (self.known or self.client.get_run(self.run_id)).info

    @property
    def experiment_id(self) -> str:
        return self._info.experiment_id

    @property
    def artifact_uri(self) -> str:
        return self._info.artifact_uri


def run_page(experiment_id: str, run_id: str) -> str:
    """Relative to the MLflow UI."""
    return f"#/experiments/{experiment_id}/runs/{run_id}"


def ui_address(tracking_uri: str) -> str | None:
    """Where a tracking server shows its UI, without any credentials in the URI."""
    parts = urlsplit(tracking_uri)
    if parts.scheme not in ("http", "https"):
        return None
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}/"


def run_url(tracking_uri: str, run: Any) -> str | None:
    address = ui_address(tracking_uri)
    return address and address + run_page(run.info.experiment_id, run.info.run_id)
