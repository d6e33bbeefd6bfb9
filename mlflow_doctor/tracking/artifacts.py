"""The files in a run's `doctor/` folder."""

from __future__ import annotations

import inspect
import os
import re
import tempfile
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository
from mlflow.store.artifact.mlflow_artifacts_repo import MlflowArtifactsRepository
from mlflow.utils.uri import add_databricks_profile_info_to_artifact_uri

from mlflow_doctor.core.signals import ignoring, reraise_if_from_signal

if TYPE_CHECKING:
    from mlflow.store.artifact.artifact_repo import ArtifactRepository

FOLDER = "doctor"
_LARGEST_OTHER_FILE = 16 << 20
_TAKES_TRACKING_URI = "tracking_uri" in inspect.signature(get_artifact_repository).parameters


class DoctorFolder:
    """Reads, writes and removes our files among the artifacts of one run."""

    def __init__(self, tracking_uri: str, artifact_uri: str) -> None:
        self._repository = _open_repository(tracking_uri, artifact_uri)
        self._local: Path | None = None
        if isinstance(self._repository, LocalArtifactRepository):
            self._local = Path(self._repository.artifact_dir, FOLDER)

    def names(self) -> set[str]:
        return {entry.path.rpartition("/")[2] for entry in self._repository.list_artifacts(FOLDER)}

    def read(self, name: str) -> bytes | None:
        """Return the newest version of a file, or None if there is none. A store that cannot be reached raises."""
        if self._local:
            path = self._local / name
            if not path.exists():
                return None
            return path.read_bytes()
        versions = _versions(name, self.names())
        if not versions:
            return None
        return self._download(f"{FOLDER}/{versions[max(versions)]}")

    def read_beside(self, name: str) -> bytes | None:
        """Return a small file from the run's top folder, or None."""
        sizes = {entry.path: entry.file_size or 0 for entry in self._repository.list_artifacts()}
        if name not in sizes or sizes[name] > _LARGEST_OTHER_FILE:
            return None
        return self._download(name)

    def _download(self, path: str) -> bytes:
        with tempfile.TemporaryDirectory() as scratch:
            # The public `download_artifacts` needs a thread pool, which refuses work at exit, and draws a progress bar.
            self._repository._download_file(path, os.path.join(scratch, "file"))
            return Path(scratch, "file").read_bytes()

    def write(self, files: Mapping[str, str]) -> dict[str, str]:
        """Write the files, and return the path of each.

        Where a file cannot be replaced, all of them get a new version, such as `report-2.json`.
        """
        if self._local:
            for name, text in files.items():
                replace_file(self._local / name, text)
            return {name: f"{FOLDER}/{name}" for name in files}
        try:
            present = self.names()
        except Exception:  # Some credentials allow uploads and no listing.
            reraise_if_from_signal()
            present = set()
        newest = max((version for name in files for version in _versions(name, present)), default=0)
        try:
            return self._upload(files, newest or 1)
        except Exception:
            reraise_if_from_signal()
            if not newest:
                raise
            return self._upload(files, newest + 1)

    def _upload(self, files: Mapping[str, str], version: int) -> dict[str, str]:
        paths = {}
        with tempfile.TemporaryDirectory() as scratch:
            for name, text in files.items():
                stored_name = _name_of_version(name, version)
                replace_file(Path(scratch, stored_name), text)
                self._repository.log_artifact(os.path.join(scratch, stored_name), FOLDER)
                paths[name] = f"{FOLDER}/{stored_name}"
        return paths

    def remove(self, names: Iterable[str]) -> list[str]:
        """Remove these files, and the folder unless it holds someone else's too. Return the paths that stay."""
        present = self.names()
        ours = {found for name in names for found in _versions(name, present).values()}
        if ours and ours == present:
            paths = [FOLDER]
        else:
            paths = [f"{FOLDER}/{name}" for name in ours]
        for path in paths:
            with ignoring(Exception):  # Some stores raise, and others silently do nothing.
                self._repository.delete_artifacts(path)
        return sorted(f"{FOLDER}/{name}" for name in ours & self.names())


def _open_repository(tracking_uri: str, artifact_uri: str) -> ArtifactRepository:
    uri = add_databricks_profile_info_to_artifact_uri(artifact_uri, tracking_uri)
    if _TAKES_TRACKING_URI:
        return get_artifact_repository(uri, tracking_uri=tracking_uri)
    # MLflow 2 would resolve a proxied URI against the global tracking URI, which may be another store's.
    if uri.startswith("mlflow-artifacts:"):
        uri = MlflowArtifactsRepository.resolve_uri(uri, tracking_uri)
    return get_artifact_repository(uri)


def _name_of_version(name: str, version: int) -> str:
    if version == 1:
        return name
    return name.replace(".", f"-{version}.")


def _versions(name: str, present: Iterable[str]) -> dict[int, str]:
    """Return the name of each version of a file that is present, by its number."""
    stem, _, suffix = name.partition(".")
    matches = (re.fullmatch(rf"{stem}(?:-(\d+))?\.{suffix}", each) for each in present)
    return {int(found[1] or 1): found[0] for found in matches if found}


def replace_file(path: Path, text: str) -> None:
    """Write a file whole or not at all, so that a full disk, a kill or a second scan never leaves half of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
