"""Moves the files of local stores under a prefix, through which a dry run reaches the real file system.

Links are resolved before the prefix is added, because an absolute link would lead out of it again.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository
from mlflow.tracking._model_registry.utils import _get_store_registry
from mlflow.tracking._tracking_service.utils import _tracking_store_registry

from mlflow_doctor.tracking.scratch.locations import local_path, sqlite_file, under, with_sqlite_file
from mlflow_doctor.tracking.scratch.real_store import Store

_ARTIFACT_FOLDER = re.compile(r"[0-9a-f]{32}/artifacts(/|$)")
"""Each store keeps the artifacts of a run, a logged model or a trace in a folder like this, named after its id."""


def install(real_root: Path) -> None:
    for stores in (_tracking_store_registry, _get_store_registry()):
        stores.register("sqlite", _moving_database(stores.get_store_builder("sqlite://"), real_root))
    for scheme in ("", "file"):
        _tracking_store_registry.register(scheme, functools.partial(_open_tracking_folder, real_root))
        _get_store_registry().register(scheme, functools.partial(_open_registry_folder, real_root))
    _move_artifacts(real_root)


def _moving_database(build: Callable[..., Store], real_root: Path) -> Callable[..., Store]:
    @functools.wraps(build)
    def build_moved(store_uri: str, **options: Any) -> Store:
        file = sqlite_file(store_uri)
        if file is not None:
            moved = under(real_root, file)
            moved.parent.mkdir(parents=True, exist_ok=True)
            store_uri = with_sqlite_file(store_uri, moved)
        return build(store_uri=store_uri, **options)

    return build_moved


def _open_tracking_folder(real_root: Path, store_uri: str, **options: object) -> Store:
    from mlflow.store.tracking.file_store import FileStore

    return FileStore(_moved_folder(real_root, store_uri).as_uri(), artifact_root_uri=store_uri)


def _open_registry_folder(real_root: Path, store_uri: str) -> Store:
    from mlflow.store.model_registry.file_store import FileStore

    return FileStore(_moved_folder(real_root, store_uri).as_uri())


def _moved_folder(real_root: Path, uri: str) -> Path:
    folder = local_path(uri)
    assert folder is not None
    return under(real_root, folder)


def _move_artifacts(real_root: Path) -> None:
    """Move the repositories of stores. MLflow reads any local path through one, and the script's own files stay."""
    initialize = LocalArtifactRepository.__init__
    download = LocalArtifactRepository.download_artifacts

    @functools.wraps(initialize)
    def initialize_moved(repository: LocalArtifactRepository, *args: Any, **kwargs: Any) -> None:
        initialize(repository, *args, **kwargs)
        folder = Path(repository.artifact_dir).absolute()
        moved = under(real_root, folder.resolve())
        # To download a whole folder of artifacts, MLflow opens the folder above it.
        is_just_above = _is_in_artifact_folder(folder / "artifacts") and (moved / "artifacts").is_dir()
        if _is_in_artifact_folder(folder) or is_just_above:
            repository._artifact_dir = str(moved)

    @functools.wraps(download)
    def download_copy(repository: LocalArtifactRepository, artifact_path: str, dst_path: str | None = None) -> str:
        if Path(repository.artifact_dir).is_relative_to(real_root):  # MLflow would return the path with the prefix.
            return ArtifactRepository.download_artifacts(repository, artifact_path, dst_path)
        return download(repository, artifact_path, dst_path)

    LocalArtifactRepository.__init__ = initialize_moved
    LocalArtifactRepository.download_artifacts = download_copy


def _is_in_artifact_folder(path: Path) -> bool:
    return _ARTIFACT_FOLDER.search(path.as_posix()) is not None
