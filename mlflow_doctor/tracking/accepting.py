"""Accepts a finding in one stored run, or takes that back."""

from __future__ import annotations

from mlflow import MlflowClient
from mlflow.entities import Run as MlflowRun

from mlflow_doctor.core.acceptance import ACCEPT_TAG, Acceptance
from mlflow_doctor.core.diagnosis import Severity
from mlflow_doctor.core.errors import InputError, describe
from mlflow_doctor.core.secrets import without_secrets
from mlflow_doctor.core.signals import reraise_if_from_signal
from mlflow_doctor.core.text import listed
from mlflow_doctor.tracking import tags
from mlflow_doctor.tracking.reports import stored_report

_MOST_RULES_NAMED = 10


def accept(client: MlflowClient, run: MlflowRun, rule: str, reason: str) -> None:
    """Tag the run. The tag covers the finding as bad as it is now, so a worse one of the same rule will count."""
    report = stored_report(client, run, with_curves=False)
    severities = [found.severity for found in report.diagnoses if found.rule == rule and found.severity > Severity.INFO]
    if not severities:
        others = listed(report.flagged_rules, _MOST_RULES_NAMED) or "none"
        raise InputError(f"The run has no warning of {rule} to accept. It has {others}.")
    acceptance = Acceptance(without_secrets(reason), max(severities))
    try:
        tags.set_tags(client, run.info.run_id, {ACCEPT_TAG + rule: str(acceptance)})
    except Exception as error:
        reraise_if_from_signal()
        raise InputError(f"The run could not be tagged: {describe(error)}") from error


def withdraw(client: MlflowClient, run: MlflowRun, rule: str) -> None:
    if ACCEPT_TAG + rule not in run.data.tags:
        raise InputError(f"The run has no tag {ACCEPT_TAG}{rule}. A project accepts in [tool.mlflow-doctor.accept].")
    try:
        client.delete_tag(run.info.run_id, ACCEPT_TAG + rule)
    except Exception as error:
        reraise_if_from_signal()
        raise InputError(f"The tag could not be removed: {describe(error)}") from error
