"""The verdict on a model, which is that of the run behind it."""

from __future__ import annotations

from dataclasses import replace

from mlflow.exceptions import MlflowException

from mlflow_doctor.core.errors import InputError, describe
from mlflow_doctor.core.report import Report
from mlflow_doctor.core.signals import reraise_if_from_signal
from mlflow_doctor.engine.notices import say
from mlflow_doctor.tracking import model_tags, tags
from mlflow_doctor.tracking.model_uris import origin_of_typed
from mlflow_doctor.tracking.scan import Scanner


def judge_model(scanner: Scanner, uri: str) -> Report:
    """Return the report of the run behind a model, and update its tags. Raise InputError if it is not found."""
    client = scanner.client
    try:
        origin = origin_of_typed(client, uri)
    except Exception as error:
        reraise_if_from_signal()
        raise InputError(describe(error)) from error
    unchecked = Report(source=uri, judged=False)
    if origin.run_id is None:
        return replace(unchecked, why_unjudged="The model names no run, so nothing is known of its training")
    try:
        run = client.get_run(origin.run_id)
    except Exception as error:
        reraise_if_from_signal()
        if isinstance(error, MlflowException) and error.error_code == "RESOURCE_DOES_NOT_EXIST":
            return replace(unchecked, why_unjudged=f"The model's run {origin.run_id} is not in this store")
        raise InputError(describe(error)) from error
    scanned = scanner.scan(run)
    if scanned.report is None:
        raise InputError(scanned.error or "the run could not be read")
    if scanned.error:  # A job that promotes models may have no right to write to runs.
        say(scanned.error)
    if origin.version is not None:
        verdict = {**run.data.tags, **tags.verdict_of(scanned.report)}
        model_tags.mark_version(client, origin.version, model_tags.for_models(client, run, verdict))
    return scanned.report
