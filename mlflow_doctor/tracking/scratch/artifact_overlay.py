"""The overlay of an artifact repository: files that the script logs lie in a local folder, over the real ones."""

from __future__ import annotations

import functools
import json
import posixpath
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from mlflow.entities import FileInfo
from mlflow.exceptions import MlflowException
from mlflow.protos.databricks_pb2 import RESOURCE_DOES_NOT_EXIST
from mlflow.store.artifact.artifact_repo import ArtifactRepository, verify_artifact_path
from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository

from mlflow_doctor.tracking.scratch.ledger import file_name
from mlflow_doctor.tracking.scratch.locations import local_path, under


class ArtifactOverlay(ArtifactRepository):
    """Lists and downloads from a real repository, which is asked for nothing else.

    Logged files lie under `folder/logged`. Deleted paths are listed in `folder/deleted`, and hide what is real.
    """

    def __init__(self, artifact_uri: str, open_real: Callable[[], ArtifactRepository], folder: Path) -> None:
        super().__init__(artifact_uri)
        self.gives_copies = False
        """Whether to copy a local artifact that is downloaded. MLflow would return the path of the original."""
        self._real = functools.cache(open_real)
        self._place = _place_of(artifact_uri)
        self._logged_folder = folder / "logged" / self._place
        self._deletions = folder / "deleted"
        self._logged = LocalArtifactRepository(self._logged_folder.as_uri())

    def log_artifact(self, local_file: str, artifact_path: str | None = None) -> None:
        self._logged.log_artifact(local_file, artifact_path)

    def log_artifacts(self, local_dir: str, artifact_path: str | None = None) -> None:
        self._logged.log_artifacts(local_dir, artifact_path)

    def delete_artifacts(self, artifact_path: str | None = None) -> None:
        verify_artifact_path(artifact_path)
        self._logged.delete_artifacts(artifact_path)
        self._deletions.parent.mkdir(parents=True, exist_ok=True)
        with self._deletions.open("a") as deletions:
            deletions.write(json.dumps(str(self._place / (artifact_path or ""))) + "\n")

    def list_artifacts(self, path: str | None = None) -> list[FileInfo]:
        logged = self._logged_folder / (path or "")
        if logged.is_file():
            return []
        try:
            real = self._real().list_artifacts(path)
        except Exception:
            if not logged.exists():
                raise
            real = []  # The script gets back what it logged even if it has no access to the real repository.
        files = {each.path: each for each in real if not self._is_deleted(each.path)}
        files.update({each.path: each for each in self._logged.list_artifacts(path)})
        return [files[name] for name in sorted(files)]

    def download_artifacts(self, artifact_path: str, dst_path: str | None = None) -> str:
        if self._is_changed(artifact_path or ""):
            return super().download_artifacts(artifact_path, dst_path)
        if dst_path is None and self.gives_copies and isinstance(self._real(), LocalArtifactRepository):
            return super().download_artifacts(artifact_path)
        return self._real().download_artifacts(artifact_path, dst_path)

    def download_trace_data(self) -> dict[str, Any]:
        return self._real().download_trace_data()

    def _download_file(self, remote_file_path: str, local_path: str) -> None:
        logged = self._logged_folder / remote_file_path
        if logged.is_file():
            shutil.copy2(logged, local_path)
        elif self._is_deleted(remote_file_path):
            raise MlflowException(f"No such artifact: '{remote_file_path}'", RESOURCE_DOES_NOT_EXIST)
        else:
            self._real()._download_file(remote_file_path, local_path)

    def _deleted_places(self) -> list[Path]:
        if not self._deletions.exists():
            return []
        return [Path(json.loads(line)) for line in self._deletions.read_text().splitlines()]

    def _is_deleted(self, path: str) -> bool:
        return any((self._place / path).is_relative_to(each) for each in self._deleted_places())

    def _is_changed(self, path: str) -> bool:
        """Return whether the script logged or deleted anything at `path`."""
        if (self._logged_folder / path).exists() or self._is_deleted(path):
            return True
        return any(each.is_relative_to(self._place / path) for each in self._deleted_places())


def _place_of(artifact_uri: str) -> Path:
    """Return a relative path for the URI, so that a repository and one for a folder inside it share their files."""
    path = local_path(artifact_uri)
    if path is not None:
        return under(Path("file"), path)
    parts = urlsplit(artifact_uri)
    host = parts.netloc
    if parts.scheme == "dbfs":  # Here it is a profile, which MLflow adds to some of the URIs of one place.
        host = ""
    return Path(parts.scheme, file_name(host), posixpath.normpath(f"/{parts.path}").lstrip("/"))
