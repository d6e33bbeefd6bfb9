"""The files in a run's `doctor/` folder."""

from __future__ import annotations

import inspect
import os
import tempfile
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository
from mlflow.store.artifact.mlflow_artifacts_repo import MlflowArtifactsRepository
from mlflow.utils.uri import add_databricks_profile_info_to_artifact_uri

FOLDER = "doctor"
_TAKES_TRACKING_URI = "tracking_uri" in inspect.signature(get_artifact_repository).parameters


class DoctorFolder:
    def __init__(self, tracking_uri: str, artifact_uri: str) -> None:
        uri = add_databricks_profile_info_to_artifact_uri(artifact_uri, tracking_uri)
        if _TAKES_TRACKING_URI:
            self._repository: Any = get_artifact_repository(uri, tracking_uri=tracking_uri)
        else:  # MLflow 2 would resolve a proxied URI against the global tracking URI, which may be another store's
            proxied = uri.startswith("mlflow-artifacts:")
            uri = MlflowArtifactsRepository.resolve_uri(uri, tracking_uri) if proxied else uri
            self._repository = get_artifact_repository(uri)
        is_local = isinstance(self._repository, LocalArtifactRepository)
        self._local = Path(self._repository.artifact_dir, FOLDER) if is_local else None

    def names(self) -> set[str]:
        return {entry.path.rpartition("/")[2] for entry in self._repository.list_artifacts(FOLDER)}

    def read(self, name: str) -> bytes | None:
        """None if there is no such file. A store that cannot be reached raises."""
        if self._local:
            return (self._local / name).read_bytes() if (self._local / name).exists() else None
        if name not in self.names():
            return None
        with tempfile.TemporaryDirectory() as scratch:
            # The public `download_artifacts` needs a thread pool, which refuses work at exit, and draws a progress bar.
            self._repository._download_file(f"{FOLDER}/{name}", os.path.join(scratch, name))
            return Path(scratch, name).read_bytes()

    def write(self, files: Mapping[str, str]) -> None:
        if self._local:
            for name, text in files.items():
                replace_file(self._local / name, text)
            return
        with tempfile.TemporaryDirectory() as scratch:
            for name, text in files.items():
                replace_file(Path(scratch, name), text)
                self._repository.log_artifact(os.path.join(scratch, name), FOLDER)

    def remove(self, names: Iterable[str]) -> None:
        """Remove these files, and the folder with them unless it holds someone else's too."""
        present = self.names()
        ours = present.intersection(names)
        for path in [FOLDER] if ours and ours == present else [f"{FOLDER}/{name}" for name in ours]:
            self._repository.delete_artifacts(path)


def replace_file(path: Path, text: str) -> None:
    """All or nothing, so that a full disk, a kill or a second scan never leaves half a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
