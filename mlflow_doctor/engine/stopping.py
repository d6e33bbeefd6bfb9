"""The `stop_on` setting: which diagnosis asks for a stop, and whether training then stopped."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from mlflow_doctor.core.diagnosis import Diagnosis, Severity
from mlflow_doctor.core.errors import TrainingStopped
from mlflow_doctor.core.report import Report

_MOST_POINTS_AFTER_A_STOP = 2
"""Clean-up code may log a last loss or two. More than that is training."""


def stop_reason(news: Iterable[Diagnosis], stop_on: Sequence[str]) -> Diagnosis | None:
    """Return the first diagnosis that asks for a stop."""
    return next((found for found in news if any(_matches(found, entry) for entry in stop_on)), None)


def _matches(found: Diagnosis, entry: str) -> bool:
    """Return whether a diagnosis matches an entry of the setting, which is a severity or a rule."""
    if found.accepted or found.earlier_training:  # A stop now would end a training that is not at fault.
        return False
    if entry in [severity.value for severity in Severity]:
        return found.severity >= entry
    return entry == found.rule and found.severity > Severity.INFO


def stop_error(reason: Diagnosis) -> TrainingStopped:
    message = f"mlflow-doctor stopped this run, as the stop_on setting asks: {reason.rule}: {reason.problem}."
    if reason.last_good_step is not None:
        message += f" The last good step was {reason.last_good_step}."
    return TrainingStopped(message, reason)


def with_stop(report: Report, reason: Diagnosis, step: int) -> Report:
    """Return the report of a run that was told to stop when its loss had reached `step`."""
    if report.run and len(report.run.series("loss").between(step + 1)) > _MOST_POINTS_AFTER_A_STOP:
        note = f"stop_on raised TrainingStopped for {reason.rule}, but the exception was caught and training went on."
        return replace(report, notes=[*report.notes, note])
    flagged = [reason, *(found for found in report.diagnoses if found.severity is Severity.CRITICAL)]
    good = min((found.last_good_step for found in flagged if found.last_good_step is not None), default=None)
    stopped = {"rule": reason.rule, "reason": reason.problem, "step": reason.step, "last_good_step": good}
    return replace(report, stopped=stopped)
