"""The overlay of a model registry. A registered model is copied whole, with its versions and aliases."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator
from typing import ClassVar

from mlflow.entities.model_registry import ModelVersion, RegisteredModel
from mlflow.exceptions import MlflowException
from mlflow.utils.search_utils import SearchModelUtils, SearchModelVersionUtils

from mlflow_doctor.tracking.scratch.ledger import Subject
from mlflow_doctor.tracking.scratch.overlay import Arguments, Overlay, Search, page_of
from mlflow_doctor.tracking.scratch.paging import Results
from mlflow_doctor.tracking.scratch.real_store import Store

_PROMPT_TAG = "mlflow.prompt.is_prompt"
_VERSIONS_PAGE_SIZE = 1000


def _registered_model(entity: RegisteredModel | ModelVersion) -> Subject:
    return Subject("registered-model", entity.name)


def _version(version: ModelVersion) -> Subject:
    return Subject("version", f"{version.name}/{version.version}")


def _sort_versions(versions: list[ModelVersion], order_by: list[str] | None) -> list[ModelVersion]:
    """Sort by way of copies, since a server gives a version's number as text and a file store as a number."""
    originals = {}
    copies = []
    for version in versions:
        comparable = copy.copy(version)
        comparable._version = int(version.version)
        originals[id(comparable)] = version
        copies.append(comparable)
    order_by = order_by or ["last_updated_timestamp DESC", "name ASC", "version_number DESC"]
    return [originals[id(each)] for each in SearchModelVersionUtils.sort(copies, order_by)]


class RegistryOverlay(Overlay):
    """Reads from a real model registry, and writes to a scratch one."""

    READS = frozenset(
        {
            "get_registered_model",
            "get_latest_versions",
            "get_model_version",
            "get_model_version_by_alias",
            "get_model_version_download_uri",
            "get_prompt",
            "get_prompt_version",
            "get_prompt_version_by_alias",
            "search_prompts",
            "search_prompt_versions",
        }
    )
    SEARCHES: ClassVar = {
        "search_registered_models": Search(_registered_model, SearchModelUtils.sort),
        "search_model_versions": Search(_registered_model, _sort_versions),
    }
    CREATIONS: ClassVar = {"create_model_version": _version, "copy_model_version": _version}

    def has_new_version(self, name: str, version: str) -> bool:
        """Return whether the script registered this version."""
        return self._ledger.is_new(Subject("version", f"{name}/{version}"))

    def _subjects(self, arguments: Arguments) -> Iterator[Subject]:
        for name in ("name", "new_name", "dst_name"):
            if arguments.get(name):
                yield Subject("registered-model", arguments[name])
        if "src_mv" in arguments:
            yield _registered_model(arguments["src_mv"])
        source = str(arguments.get("source"))
        if source.startswith("models:/") and source.count("/") == 2:
            yield Subject("registered-model", source.split("/")[1])

    def _fetch(self, real: Store, subject: Subject) -> Callable[[], None]:
        try:
            model = real.get_registered_model(subject.key)
        except MlflowException as error:
            if error.error_code in ("RESOURCE_DOES_NOT_EXIST", "NOT_FOUND"):
                return lambda: None
            raise
        condition = f"name = '{model.name}'"
        if "'" in model.name:
            condition = f'name = "{model.name}"'
        if model._tags.get(_PROMPT_TAG) == "true":  # A search finds the versions of a prompt only when asked to.
            condition += f" AND tags.`{_PROMPT_TAG}` = 'true'"
        arguments = {"filter_string": condition, "max_results": _VERSIONS_PAGE_SIZE}
        versions = list(Results(functools.partial(page_of, real, "search_model_versions", arguments)))
        return functools.partial(self._scratch.copy_registered_model, model, versions)
