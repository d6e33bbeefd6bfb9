"""Finds the run behind the address of a model."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING
from urllib.parse import unquote

from mlflow_doctor.core.errors import InputError
from mlflow_doctor.engine.run_ids import is_link
from mlflow_doctor.tracking.run_names import NoSuchRun, find_run

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities.model_registry import ModelVersion

_RUN = re.compile(r"runs:/+([^/]+)(?:/.*)?|([0-9a-f]{32})")
_MODEL = re.compile(r"models:/(?P<name>[^/]+?)(?:/(?P<version>[^/]+)|@(?P<alias>[^/@]+))?/?")
_VERSION_PAGE = re.compile(r"(?:#|#mlflow|/ml)/models/([^/?]+)/versions/(\d+)")
_LOGGED_MODEL_PAGE = re.compile(r"/experiments/[^/?]+/models/(m-\w+)")
_FORMS = "models:/NAME/VERSION, models:/NAME@ALIAS, models:/MODEL_ID or runs:/RUN_ID"


@dataclass(frozen=True)
class Origin:
    """Where a model comes from."""

    run_id: str | None
    version: ModelVersion | None = None


def origin_of_typed(client: MlflowClient, typed: str) -> Origin:
    """Return the origin of what a user typed: the address of a model, a link to its page, or any name for a run."""
    if is_link(typed):
        typed = _model_in_link(typed) or typed
    if typed.startswith(("models:", "runs:")) or _RUN.fullmatch(typed):
        return origin_of(client, typed)
    try:
        return Origin(find_run(client, typed).info.run_id)
    except NoSuchRun:
        raise InputError(f"{typed} is neither a run nor the address of a model. Write {_FORMS}.") from None


def _model_in_link(link: str) -> str | None:
    version = _VERSION_PAGE.search(link)
    if version:
        return f"models:/{unquote(version[1])}/{version[2]}"
    logged = _LOGGED_MODEL_PAGE.search(link)
    if logged:
        return f"models:/{logged[1]}"
    return None


def origin_of(client: MlflowClient, uri: str) -> Origin:
    """Return the run and the version that a URI means. MLflow raises if it names a model that does not exist."""
    run = _RUN.fullmatch(uri)
    if run:
        return Origin(client.get_run(run[1] or run[2]).info.run_id)
    model = _MODEL.fullmatch(uri)
    if model is None:
        raise InputError(f"{uri} is not the address of a model. Write {_FORMS}.")
    if not model["version"] and not model["alias"]:
        return Origin(_run_of_logged_model(client, model["name"]))
    version = _version(client, model["name"], model["version"], model["alias"])
    model_id = getattr(version, "model_id", None)
    if not version.run_id and model_id:
        return Origin(_run_of_logged_model(client, model_id), version)
    source = _RUN.fullmatch(version.source or "")
    if not version.run_id and source:
        return Origin(source[1], version)
    return Origin(version.run_id or None, version)


def run_behind(client: MlflowClient, source: str, model_id: str | None) -> str | None:
    """Return the run of a version that is about to be made from this source."""
    if model_id:
        return _run_of_logged_model(client, model_id)
    return origin_of(client, source).run_id


def _run_of_logged_model(client: MlflowClient, model_id: str) -> str | None:
    if not model_id.startswith("m-") or not hasattr(client, "get_logged_model"):
        raise InputError(f"models:/{model_id} names no version. Write {_FORMS}.")
    return client.get_logged_model(model_id).source_run_id or None


def _version(client: MlflowClient, name: str, version: str | None, alias: str | None) -> ModelVersion:
    if version is None:
        return client.get_model_version_by_alias(name, alias)
    if version.isdecimal():
        return client.get_model_version(name, version)
    newest = client.get_registered_model(name).latest_versions  # It has one version for each stage.
    matching = [each for each in newest if version.lower() in ("latest", each.current_stage.lower())]
    if not matching:
        raise InputError(f"The model {name!r} has no version {version!r}.")
    return client.get_model_version(name, max(matching, key=lambda each: int(each.version)).version)
