"""The scratch store for the model registry."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from pathlib import Path

from mlflow.entities.model_registry import ModelVersion, RegisteredModel
from mlflow.entities.model_registry.model_version_stages import STAGE_NONE
from mlflow.store.model_registry.file_store import FileModelVersion, FileStore

_VERSION_FIELDS = (
    "name",
    "creation_timestamp",
    "last_updated_timestamp",
    "description",
    "user_id",
    "source",
    "run_id",
    "run_link",
    "model_id",
)


def read_registry_folder(folder: Path, scratch: Path) -> FileStore | None:
    """Open a real file store. It is first opened on `scratch`, since MLflow makes the folders that it misses."""
    if not (folder / FileStore.MODELS_FOLDER_NAME).is_dir():
        return None
    store = FileStore(scratch.as_uri())
    store.root_directory = str(folder)
    return store


class ScratchRegistryStore(FileStore):
    """A file store that takes copies of a real registry's models, with their versions under their own numbers."""

    def copy_registered_model(self, model: RegisteredModel, versions: list[ModelVersion]) -> None:
        folder = Path(self._get_registered_model_path(model.name))
        folder.mkdir(exist_ok=True)
        bare = RegisteredModel(model.name, model.creation_timestamp, model.last_updated_timestamp, model.description)
        self._save_registered_model_as_meta_file(bare, overwrite=False)
        _write_files(folder / self.TAGS_FOLDER_NAME, model._tags)  # `tags` leaves out the one that marks a prompt.
        _write_files(folder / self.REGISTERED_MODELS_ALIASES_FOLDER_NAME, model.aliases)
        fields = [name for name in _VERSION_FIELDS if name in inspect.signature(ModelVersion).parameters]
        for version in versions:
            copy = FileModelVersion(
                version=int(version.version),
                current_stage=version.current_stage or STAGE_NONE,
                **{name: getattr(version, name) for name in fields},
            )
            version_folder = Path(self._get_model_version_dir(model.name, copy.version))
            version_folder.mkdir()
            self._save_model_version_as_meta_file(copy, overwrite=False)
            _write_files(version_folder / self.TAGS_FOLDER_NAME, version.tags)

    def _list_file_model_versions_under_path(self, path: str) -> list[FileModelVersion]:
        """List a model's versions. MLflow's method, which most calls use, asks the tracking store about each one."""
        versions = []
        for folder in Path(path).glob("version-*"):
            fields = self._read_yaml(str(folder), self.META_DATA_FILE_NAME)
            fields["tags"] = self._get_model_version_tags_from_dir(str(folder))
            fields["aliases"] = self._get_model_version_aliases(str(folder))
            versions.append(FileModelVersion.from_dictionary(fields))
        return versions


def _write_files(folder: Path, values: Mapping[str, object]) -> None:
    for name, value in values.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(str(value), encoding="utf-8")
