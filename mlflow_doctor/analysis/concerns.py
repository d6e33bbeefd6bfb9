"""The reasons why a scan names a run: its causes, how it ended, what could not be checked and what was accepted."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mlflow_doctor.analysis.patterns import Failure, Fate
from mlflow_doctor.core.diagnosis import Diagnosis, Severity
from mlflow_doctor.core.report import Report

LEVELS = ("critical", "warning", "failed", "killed", "silent", "unchecked", "accepted")
"""Worst first."""
_ENDINGS_WITH_A_REASON = ("crash", "exited", "pruned", "stopped")


@dataclass(frozen=True)
class Concern:
    """One reason to name a run. Runs are listed together if their concerns differ only in their text."""

    level: str
    rule: str
    """Empty where no rule warned."""
    text: str
    crash: str = ""


def concerns_of(report: Report) -> list[Concern]:
    """Return the concerns of a run, worst first. A symptom is left to its cause."""
    concerns = [
        Concern(_worst_from(found, report).value, found.rule, _placed(found), _failure(found).crash)
        for found in _causes(report.flagged)
    ]
    concerns += _unexplained_ending(report)
    if report.silence:
        concerns.append(Concern("silent", "", report.silence))
    if report.lasting_gaps:
        concerns.append(Concern("unchecked", "", f"Not fully checked, because {report.lasting_gaps[0]}"))
    accepted = {found.rule: found.accepted for found in report.accepted if found.severity > Severity.INFO}
    concerns += [Concern("accepted", rule, reason) for rule, reason in accepted.items()]
    return concerns


def _worst_from(cause: Diagnosis, report: Report) -> Severity:
    """Return the severity of a cause, or of what it led to if that is worse."""
    standing = [each for each in report.symptoms_of(cause) if not each.accepted]
    return max(each.severity for each in (cause, *standing))


def fate_of(report: Report) -> Fate:
    failures = [_failure(found) for found in report.flagged]
    failures += [Failure(f"the status {concern.level.upper()}") for concern in _unexplained_ending(report)]
    has_died = report.run_status in ("FAILED", "KILLED") or any(failure.crash for failure in failures)
    return Fate(tuple(dict.fromkeys(failures)), was_cut_short=has_died and bool(failures))


def time_lost(report: Report) -> list[tuple[str, float]]:
    """Return the seconds that each cause has cost, with its rule. A symptom's are its cause's too."""
    return [
        (found.rule, found.lost_seconds) for found in report.flagged if found.lost_seconds and not found.explained_by
    ]


def _causes(diagnoses: Sequence[Diagnosis]) -> list[Diagnosis]:
    """Return the first finding of each rule, unless another of these explains it."""
    rules = {found.rule for found in diagnoses}
    causes: dict[str, Diagnosis] = {}
    for found in diagnoses:
        if found.explained_by not in rules:
            causes.setdefault(found.rule, found)
    return list(causes.values())


def _failure(found: Diagnosis) -> Failure:
    if found.rule == "crashed":
        return Failure(found.rule, crash=found.problem)
    return Failure(found.rule)


def _placed(found: Diagnosis) -> str:
    problem = " ".join(found.problem.split())
    if found.location:
        return f"{found.location}: {problem}"
    return problem


def _unexplained_ending(report: Report) -> Iterator[Concern]:
    """Yield a concern if MLflow lists the run as failed or killed, and neither a crash nor a critical tells why."""
    if report.run_status not in ("FAILED", "KILLED") or report.ending in _ENDINGS_WITH_A_REASON:
        return
    if report.status != "critical":
        yield Concern(report.run_status.lower(), "", _ending_in_words(report))


def _ending_in_words(report: Report) -> str:
    if report.flagged_rules:  # The summary is then about those.
        return f"MLflow lists the run as {report.run_status}"
    return report.summary
