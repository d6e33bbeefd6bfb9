"""What happens as a model is logged or registered in this process: a verdict on its run, a stop, and tags."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from mlflow import MlflowClient

from mlflow_doctor.core.diagnosis import Diagnosis
from mlflow_doctor.core.errors import TrainingStopped
from mlflow_doctor.core.report import Report
from mlflow_doctor.core.signals import ignoring
from mlflow_doctor.engine import stopping
from mlflow_doctor.engine.accepting import acceptances, mark_accepted
from mlflow_doctor.engine.notices import harmless
from mlflow_doctor.engine.ruleset import rules_in_force
from mlflow_doctor.tracking import autolog, model_tags, open_runs, stored, tags
from mlflow_doctor.tracking.model_uris import run_behind

if TYPE_CHECKING:
    from mlflow.entities import LoggedModel
    from mlflow.entities import Run as MlflowRun
    from mlflow.entities.model_registry import ModelVersion


def before_version(
    tracking_uri: str, registry_uri: str, source: str, run_id: str | None, model_id: str | None
) -> Callable[[ModelVersion], None] | None:
    """Judge the run that a new version comes from, and return the function that tags that version.

    Raise `TrainingStopped` if `stop_on` forbids the version.
    """
    reason = None
    finish = None
    with harmless("judging a model before it is registered"):
        client = MlflowClient(tracking_uri, registry_uri)
        run = None
        with ignoring(Exception):  # The run may be in another store. A wrong source is for MLflow to report.
            run = client.get_run(run_id or run_behind(client, source, model_id))
        if run is None:
            return None
        report = _judge_if_open(run.info.run_id)
        verdict = dict(run.data.tags)
        if report is not None:
            verdict |= tags.verdict_of(report)
        elif rules_in_force().config.stop_on:
            report = _stored_as_accepted_now(client, run)
        reason = _reason_to_refuse(run.info.run_id, report)

        def finish(version: ModelVersion) -> None:
            with harmless("tagging a model version"):
                with ignoring(Exception):  # This user may not be allowed to write to the run.
                    tags.set_tags(client, run.info.run_id, {tags.REGISTERED: "true"})
                model_tags.mark_version(client, version, model_tags.for_models(client, run, verdict))

    if reason is not None:
        autolog.let_stops_through()
        message = f"mlflow-doctor registered no version, as the stop_on setting asks: {reason.rule}: {reason.problem}."
        raise TrainingStopped(message, reason)
    return finish


def _judge_if_open(run_id: str) -> Report | None:
    opened = open_runs.find(run_id)
    if opened is None or not opened.live.is_started:
        return None
    opened.store.fits.progress.is_registering = True
    return opened.live.check_in_full()


def _stored_as_accepted_now(client: MlflowClient, run: MlflowRun) -> Report | None:
    """Return the stored report. A finding may have been accepted since it was written, or that taken back."""
    report = stored.read_saved(client, run).report
    if report is None:
        return None
    rules = rules_in_force()
    its_own = (report.own_settings or {}).get("accept", {})
    config = replace(rules.config, accept=rules.config.accept or its_own)
    diagnoses = mark_accepted(report.diagnoses, rules.detectors, acceptances(run.data.tags, config))
    return replace(report, diagnoses=diagnoses)


def _reason_to_refuse(run_id: str, report: Report | None) -> Diagnosis | None:
    if report is None:
        return None
    opened = open_runs.find(run_id)
    if opened is None:
        return stopping.stop_reason(report.diagnoses, rules_in_force().config.stop_on)
    reason = stopping.stop_reason(report.diagnoses, opened.live.config.stop_on)
    if reason is not None:
        opened.live.record_stop()
    return reason


def after_logging(tracking_uri: str, model: LoggedModel) -> None:
    """Tag a model that was added to a run which is over. An open run tags its models as it writes its verdict."""
    opened = open_runs.find(model.source_run_id or "")
    if not model.source_run_id or (opened is not None and opened.live.is_started):
        return
    client = MlflowClient(tracking_uri)
    run = client.get_run(model.source_run_id)
    model_tags.mark_logged_model(client, model, model_tags.for_models(client, run, run.data.tags))
