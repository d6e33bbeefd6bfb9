"""Puts an overlay in the place of each store and each artifact repository that MLflow would open."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlflow
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.artifact_repository_registry import _artifact_repository_registry, get_artifact_repository
from mlflow.store.artifact.utils.models import get_model_name_and_version
from mlflow.tracking._model_registry.utils import _get_store_registry, _resolve_registry_uri
from mlflow.tracking._tracking_service.utils import _resolve_tracking_uri, _tracking_store_registry
from mlflow.utils.uri import get_databricks_profile_uri_from_artifact_uri, get_uri_scheme

from mlflow_doctor.tracking import workspaces
from mlflow_doctor.tracking.scratch.artifact_overlay import ArtifactOverlay
from mlflow_doctor.tracking.scratch.ledger import Ledger, file_name
from mlflow_doctor.tracking.scratch.locations import local_path, store_path
from mlflow_doctor.tracking.scratch.real_store import RealStore, Store
from mlflow_doctor.tracking.scratch.registry_overlay import RegistryOverlay
from mlflow_doctor.tracking.scratch.registry_store import ScratchRegistryStore, read_registry_folder
from mlflow_doctor.tracking.scratch.tracking_overlay import TrackingOverlay
from mlflow_doctor.tracking.scratch.tracking_store import ScratchTrackingStore, read_tracking_folder


def install(folder: Path) -> None:
    os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
    overlays = _Overlays(Path(os.path.realpath(folder)), _artifact_repository_registry.get_artifact_repository)
    _tracking_store_registry.get_store = overlays.tracking_store
    _get_store_registry().get_store = overlays.registry_store
    _artifact_repository_registry.get_artifact_repository = overlays.artifact_repository
    # To register a model in another Databricks workspace, MLflow uploads it there by a repository of its own making.
    mlflow.tracking.client._upload_artifacts_to_databricks = lambda source, *args, **kwargs: source
    if hasattr(mlflow, "create_workspace"):
        from mlflow.tracking._workspace.registry import _get_workspace_store_registry

        _get_workspace_store_registry().get_store = functools.cache(overlays.workspace_store)


class _ReadOnlyWorkspaces:
    """Stands in for the store of workspaces, of which MLflow has no kind that could serve as a scratch store."""

    def __init__(self, real: Store | None) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        if name not in ("get_workspace", "list_workspaces"):
            raise MlflowException("mlflow-doctor: a dry run cannot create, change or delete a workspace.")
        if self._real is None:
            raise MlflowException("mlflow-doctor: this dry run cannot read the store's workspaces.")
        return getattr(self._real, name)


class _Overlays:
    """Makes the overlays of one process. Each real store has a scratch store of its own, as their ids may clash."""

    def __init__(self, folder: Path, get_real_repository: Callable[..., ArtifactRepository]) -> None:
        self._folder = folder
        self._get_real_repository = get_real_repository
        self._tracking: dict[tuple[str, str | None], TrackingOverlay] = {}
        self._registries: dict[tuple[str, str | None], RegistryOverlay] = {}

    def tracking_store(self, store_uri: str | None = None, *args: object, **kwargs: object) -> TrackingOverlay:
        uri = str(_resolve_tracking_uri(store_uri))
        key = (uri, workspaces.current())
        if key not in self._tracking:
            self._tracking[key] = self._new_tracking_overlay(uri)
        return self._tracking[key]

    def registry_store(self, store_uri: str | None = None, tracking_uri: str | None = None) -> RegistryOverlay:
        uri = str(_resolve_registry_uri(store_uri))
        key = (uri, workspaces.current())
        if key not in self._registries:
            self._registries[key] = self._new_registry_overlay(uri, _resolve_tracking_uri(tracking_uri))
        return self._registries[key]

    def workspace_store(self, workspace_uri: str) -> _ReadOnlyWorkspaces:
        from mlflow.tracking._workspace.registry import _get_workspace_store_registry

        real = self._real_store(workspace_uri).open(
            build=lambda uri: _get_workspace_store_registry().get_store_builder(uri)(workspace_uri=uri),
            read_folder=lambda real_folder: None,
            greet=lambda store: store.list_workspaces(),
        )
        return _ReadOnlyWorkspaces(real)

    def artifact_repository(self, artifact_uri: str, *args: Any, **kwargs: Any) -> ArtifactRepository:
        open_real = functools.partial(self._get_real_repository, artifact_uri, *args, **kwargs)
        scheme = get_uri_scheme(artifact_uri)
        if scheme == "runs":  # It looks up the run, and comes back here with the run's location.
            return open_real()
        if scheme == "models":
            return self._model_repository(artifact_uri, open_real)
        path = local_path(artifact_uri)
        if path is not None and path.is_relative_to(self._folder):
            return open_real()
        return ArtifactOverlay(artifact_uri, open_real, self._folder / "files")

    def _model_repository(self, uri: str, open_real: Callable[[], ArtifactRepository]) -> ArtifactRepository:
        registry_uri = get_databricks_profile_uri_from_artifact_uri(uri) or mlflow.get_registry_uri()
        if registry_uri.startswith(("databricks", "uc:")):  # MLflow would ask these for the files of any version.
            registry = self.registry_store(registry_uri)
            version = get_model_name_and_version(mlflow.MlflowClient(registry_uri=registry_uri), uri)
            is_registered = len(version) == 2  # A logged model has only an id.
            if is_registered and registry.has_new_version(*version):
                return get_artifact_repository(registry.get_model_version_download_uri(*version))
        repository = open_real()
        if isinstance(repository.repo, ArtifactOverlay):
            repository.repo.gives_copies = True  # MLflow 2 adds a file to a registered model that it has downloaded.
        return repository

    def _new_tracking_overlay(self, uri: str) -> TrackingOverlay:
        folder = self._folder_for(uri)
        ledger = Ledger(folder / "ledger")
        with ledger.locked():
            scratch = ScratchTrackingStore((folder / "tracking").as_uri())

        def build(uri: str) -> Store:
            # MLflow 2 makes the folder for artifacts when it opens a database.
            return _tracking_store_registry.get_store_builder(uri)(store_uri=uri, artifact_uri=str(folder))

        def read_folder(real_folder: Path) -> Store | None:
            with ledger.locked():
                return read_tracking_folder(real_folder, folder / "blank-tracking")

        open_real = functools.partial(
            self._real_store(uri).open,
            build=build,
            read_folder=read_folder,
            greet=lambda store: store.search_experiments(max_results=1),
        )
        return TrackingOverlay(scratch, ledger, open_real)

    def _new_registry_overlay(self, uri: str, tracking_uri: str) -> RegistryOverlay:
        folder = self._folder_for(uri)
        ledger = Ledger(folder / "ledger")
        with ledger.locked():
            scratch = ScratchRegistryStore((folder / "registry").as_uri())

        def build(uri: str) -> Store:
            builder = _get_store_registry().get_store_builder(uri)
            if "tracking_uri" in inspect.signature(builder).parameters:
                return builder(store_uri=uri, tracking_uri=tracking_uri)
            return builder(store_uri=uri)

        open_real = functools.partial(
            self._real_store(uri).open,
            build=build,
            read_folder=lambda real_folder: read_registry_folder(real_folder, folder / "registry"),
            greet=lambda store: store.search_registered_models(max_results=1),
        )
        return RegistryOverlay(scratch, ledger, open_real)

    def _real_store(self, uri: str) -> RealStore:
        host_uri = uri.replace("databricks-uc", "databricks")  # One host serves both, so it is waited for once.
        return RealStore(uri, silence_mark=self._folder_for(host_uri) / "silent")

    def _folder_for(self, uri: str) -> Path:
        place = store_path(uri) or uri.rstrip("/")
        folder = self._folder / file_name(f"{place} {workspaces.current() or workspaces.DEFAULT}")
        folder.mkdir(parents=True, exist_ok=True)
        return folder
