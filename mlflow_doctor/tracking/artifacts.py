"""The files in a run's `doctor/` folder.

With credentials that can neither list nor download, we cannot tell a file of the user's from our own.
"""

from __future__ import annotations

import functools
import inspect
import json
import os
import re
import tempfile
import uuid
from collections import deque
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
_JUST_UPLOADED: deque[tuple[str, str]] = deque(maxlen=100)
"""The folder and the name of our latest uploads. A live run need not download these to see that they are ours."""


class DoctorFolder:
    """Reads, writes and removes our files among the artifacts of one run."""

    def __init__(self, tracking_uri: str, artifact_uri: str) -> None:
        self._repository = _open_repository(tracking_uri, artifact_uri)
        self._artifact_uri = artifact_uri
        self._local: Path | None = None
        if isinstance(self._repository, LocalArtifactRepository):
            self._local = Path(self._repository.artifact_dir, FOLDER)

    def names(self) -> set[str]:
        if self._local:  # MLflow's listing fails if another writer renames its partial file meanwhile.
            return {path.name for path in self._local.glob("*")}
        return {entry.path.rpartition("/")[2] for entry in self._repository.list_artifacts(FOLDER)}

    def read(self, name: str) -> bytes | None:
        """Return our newest version of a file, or None if there is none. A store that cannot be reached raises."""
        for _, stored_name in _versions(name, self.names()):
            content = self._content(stored_name)
            if _is_ours(name, content):
                return content
        return None

    def _content(self, stored_name: str) -> bytes:
        if self._local:
            return (self._local / stored_name).read_bytes()
        return self._download(f"{FOLDER}/{stored_name}")

    def _is_users(self, stored_name: str) -> bool:
        """Return whether a file that has one of our names can be seen to be somebody else's."""
        if (self._artifact_uri, stored_name) in _JUST_UPLOADED:
            return False
        with ignoring(Exception):  # Some credentials allow uploads and no downloads.
            return not _is_ours(stored_name, self._content(stored_name))
        return False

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

        Where a file cannot be replaced, or is the user's own, all of them get a new version, such as `report-2.json`.
        """
        try:
            present = self.names()
        except Exception:  # Some credentials allow uploads and no listing.
            reraise_if_from_signal()
            present = set()
        existing = sorted((each for name in files for each in _versions(name, present)), reverse=True)
        is_users = functools.cache(self._is_users)
        version = next((number for number, stored_name in existing if not is_users(stored_name)), 1)
        while any(number == version and is_users(stored_name) for number, stored_name in existing):
            version += 1

        if self._local:
            for name, text in files.items():
                replace_file(self._local / _name_of_version(name, version), text)
            return {name: f"{FOLDER}/{_name_of_version(name, version)}" for name in files}
        try:
            return self._upload(files, version)
        except Exception:
            reraise_if_from_signal()
            if not existing:
                raise
            newest, _ = existing[0]
            return self._upload(files, newest + 1)

    def _upload(self, files: Mapping[str, str], version: int) -> dict[str, str]:
        paths = {}
        with tempfile.TemporaryDirectory() as scratch:
            for name, text in files.items():
                stored_name = _name_of_version(name, version)
                replace_file(Path(scratch, stored_name), text)
                self._repository.log_artifact(os.path.join(scratch, stored_name), FOLDER)
                _JUST_UPLOADED.append((self._artifact_uri, stored_name))
                paths[name] = f"{FOLDER}/{stored_name}"
        return paths

    def remove(self, names: Iterable[str]) -> list[str]:
        """Remove these files, and the folder unless it holds someone else's too. Return the paths that stay."""
        present = self.names()
        ours = {found for name in names for _, found in _versions(name, present) if not self._is_users(found)}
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


def _versions(name: str, present: Iterable[str]) -> list[tuple[int, str]]:
    """Return the number and the name of each version of a file that is present, newest first."""
    stem, _, suffix = name.partition(".")
    matches = (re.fullmatch(rf"{stem}(?:-(\d+))?\.{suffix}", each) for each in present)
    return sorted(((int(found[1] or 1), found[0]) for found in matches if found), reverse=True)


def _is_ours(name: str, content: bytes) -> bool:
    """Return whether we wrote a file. One that is empty, or is ours and was cut short, holds nothing of the user's."""
    if not content.strip():
        return True
    if name.endswith(".html"):
        return b" mlflow-doctor</title>" in content
    try:
        document = json.loads(content)
    except (ValueError, RecursionError):
        return re.match(rb'\s*\{\s*"schema_version"', content) is not None
    if not isinstance(document, dict) or "schema_version" not in document:
        return False
    fields = document.keys() - {"schema_version"}
    return not fields or "diagnoses" in fields or "evidence" in fields


def replace_file(path: Path, text: str) -> None:
    """Write a file whole or not at all, so that a full disk, a kill or a second scan never leaves half of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
