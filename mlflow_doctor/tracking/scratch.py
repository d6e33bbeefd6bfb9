"""MLflow in the process of a script that `check` runs."""

from __future__ import annotations

import functools
import os
from typing import Any


def use_only(uri: str) -> None:
    """Send whatever is logged or registered to the file store at `uri`, whichever store the script names."""
    import mlflow
    from mlflow.store.tracking.file_store import FileStore
    from mlflow.tracking._model_registry.utils import _get_store_registry
    from mlflow.tracking._tracking_service.utils import _tracking_store_registry

    def redirect(stores: Any) -> None:
        get_store = stores.get_store
        stores.get_store = lambda *args, **kwargs: get_store(uri)

    create_experiment = FileStore.create_experiment

    @functools.wraps(create_experiment)
    def with_local_artifacts(store: Any, name: str, artifact_location: Any = None, tags: Any = None) -> Any:
        return create_experiment(store, name, None, tags)

    os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"  # A database would take seconds to create.
    redirect(_tracking_store_registry)
    redirect(_get_store_registry())
    FileStore.create_experiment = with_local_artifacts
    mlflow.set_tracking_uri(uri)
    mlflow.set_tracking_uri = lambda uri: None  # MLflow contacts a Databricks address before it asks for a store.


def end_runs() -> dict[str, str]:
    """End the script's open runs, since its own code will not. Returns their params."""
    import mlflow

    params: dict[str, str] = {}
    while run := mlflow.active_run():
        params = {**mlflow.get_run(run.info.run_id).data.params, **params}
        mlflow.end_run("KILLED")
    return params
