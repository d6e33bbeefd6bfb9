"""Copies the verdict of a run to the models that it logged, and to each version that was made from them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

from mlflow_doctor.core.errors import describe
from mlflow_doctor.core.report import without_time
from mlflow_doctor.core.signals import ignoring, reraise_if_from_signal
from mlflow_doctor.engine.notices import say_once
from mlflow_doctor.tracking import tags
from mlflow_doctor.tracking.artifacts import FOLDER
from mlflow_doctor.tracking.dialects import run_url

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import LoggedModel
    from mlflow.entities import Run as MlflowRun
    from mlflow.entities.model_registry import ModelVersion

_OURS = (tags.RULES, tags.SUMMARY, tags.REPORT, tags.STATUS)
_LOGGED_BY_MLFLOW_2 = "mlflow.log-model.history"


def has_models(run: MlflowRun) -> bool:
    """Return whether the run shows that it has logged a model, or that one of its files was registered."""
    return bool(_outputs(run)) or _LOGGED_BY_MLFLOW_2 in run.data.tags or tags.REGISTERED in run.data.tags


def _outputs(run: MlflowRun) -> list[object]:
    return getattr(getattr(run, "outputs", None), "model_outputs", None) or []


def for_models(client: MlflowClient, run: MlflowRun, verdict: Mapping[str, str]) -> dict[str, str]:
    """Return the tags of a model whose run has the tags `verdict`. There are none if it has never been looked at."""
    if tags.STATUS not in verdict:
        return {}
    page = verdict.get(tags.REPORT, f"{FOLDER}/report.json").removesuffix(".json") + ".html"
    return {
        tags.STATUS: verdict[tags.STATUS],
        tags.RULES: verdict.get(tags.RULES) or "none",  # Some registries refuse an empty value.
        # With its time, a live summary would have to be written to every checkpoint again and again.
        tags.SUMMARY: without_time(verdict.get(tags.SUMMARY, "")) or "none",
        tags.REPORT: run_url(client, run, artifact=page) or f"runs:/{run.info.run_id}/{page}",
    }


def mark_all(client: MlflowClient, run: MlflowRun, verdict: Mapping[str, str]) -> None:
    """Bring the tags of the run's logged models and versions up to date."""
    if not has_models(run):
        return
    wanted = for_models(client, run, verdict)
    with _saying_refusal():
        for model in _logged_models(client, run):
            mark_logged_model(client, model, wanted)
    for version in _versions(client, run):
        mark_version(client, version, wanted)


def mark_logged_model(client: MlflowClient, model: LoggedModel, wanted: Mapping[str, str]) -> None:
    changes = _changes(model.tags, wanted)
    if changes:
        with _saying_refusal():
            client.set_logged_model_tags(model.model_id, changes)


def mark_version(client: MlflowClient, version: ModelVersion, wanted: Mapping[str, str]) -> None:
    with _saying_refusal():
        for key, value in _changes(version.tags, wanted).items():
            client.set_model_version_tag(version.name, version.version, key, value)


def clear(client: MlflowClient, run: MlflowRun) -> None:
    if not has_models(run):
        return
    for model in _logged_models(client, run):
        for key in filter(model.tags.__contains__, _OURS):
            client.delete_logged_model_tag(model.model_id, key)
    for version in _versions(client, run):
        for key in filter(version.tags.__contains__, _OURS):
            client.delete_model_version_tag(version.name, version.version, key)


def _changes(present: Mapping[str, str], wanted: Mapping[str, str]) -> dict[str, str]:
    return {key: value for key, value in wanted.items() if present.get(key) != value}


def _logged_models(client: MlflowClient, run: MlflowRun) -> Iterator[LoggedModel]:
    if not _outputs(run):
        return
    token = None
    while True:
        of_run = f"source_run_id = '{run.info.run_id}'"
        page = client.search_logged_models([run.info.experiment_id], filter_string=of_run, page_token=token)
        yield from page
        token = page.token
        if not token:
            return


def _versions(client: MlflowClient, run: MlflowRun) -> list[ModelVersion]:
    """Return the versions that name the run, or that have only a source in it."""
    run_id = run.info.run_id
    found: list[ModelVersion] = []
    with ignoring(Exception):  # The store may have no registry at all, or not know the second filter.
        found += client.search_model_versions(f"run_id = '{run_id}'")
        by_source = client.search_model_versions(f"source_path LIKE 'runs:/{run_id}/%'")
        found += [version for version in by_source if not version.run_id]
    return found


@contextmanager
def _saying_refusal() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        reraise_if_from_signal()
        say_once(f"the verdict could not be put on a model, and is on its run alone: {describe(error)}", "model tags")
