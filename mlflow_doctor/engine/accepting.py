"""Marks the findings that the user has accepted, for one run or for the project."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from mlflow_doctor.core.acceptance import ACCEPT_TAG, Acceptance
from mlflow_doctor.core.config import Config
from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Severity
from mlflow_doctor.core.errors import did_you_mean
from mlflow_doctor.core.evidence.references import References
from mlflow_doctor.engine.linking import link
from mlflow_doctor.engine.registry import registry


def acceptances(tags: Mapping[str, str], config: Config) -> dict[str, Acceptance]:
    """Return what is accepted in a run, by rule. The run's own tag goes before the project's setting.

    Whoever tags a run has its findings in front of them. A setting also holds for runs that nobody has seen, so it
    covers a critical finding only if it says so.
    """
    accepted = {rule: Acceptance.parse(text, Severity.WARNING) for rule, text in config.accept.items()}
    for rule, acceptance in _tagged(tags).items():
        if acceptance.reason:
            accepted[rule] = acceptance
    return accepted


def _tagged(tags: Mapping[str, str]) -> dict[str, Acceptance]:
    return {
        key.removeprefix(ACCEPT_TAG): Acceptance.parse(text, Severity.CRITICAL)
        for key, text in tags.items()
        if key.startswith(ACCEPT_TAG)
    }


def mark_accepted(
    diagnoses: Sequence[Diagnosis], detectors: Sequence[Detector], accepted: Mapping[str, Acceptance]
) -> list[Diagnosis]:
    """Return the findings, which have been linked to their causes, with the accepted ones marked and put last.

    A warning is accepted with its cause. A critical symptom is not, and stands alone: whoever accepts a high learning
    rate has not accepted a NaN. Nor is a break with a reference, which is the user's own guard against regressions.
    """
    linked = [replace(each, accepted=_reason_for(each, accepted)) for each in diagnoses]
    if not any(each.accepted for each in linked):
        return linked
    guards = {each.rule for each in detectors if References in each.needs}
    while True:
        passed_on = [_accepted_with_cause(each, linked, guards) for each in linked]
        if passed_on == linked:
            break
        linked = passed_on
    standing = link([each for each in linked if not each.accepted], detectors)
    return standing + [each for each in linked if each.accepted]


def _reason_for(found: Diagnosis, accepted: Mapping[str, Acceptance]) -> str:
    acceptance = accepted.get(found.rule)
    if acceptance is None or found.severity > acceptance.up_to:
        return ""
    return acceptance.reason


def _accepted_with_cause(symptom: Diagnosis, found: Sequence[Diagnosis], guards: set[str]) -> Diagnosis:
    if symptom.accepted or symptom.severity is Severity.CRITICAL or symptom.rule in guards:
        return symptom
    causes = [each for each in found if each.rule == symptom.explained_by and each.severity > Severity.INFO]
    if causes and all(cause.accepted for cause in causes):
        return replace(symptom, accepted=causes[0].accepted)
    return symptom


def why_not_accepted(diagnoses: Sequence[Diagnosis], tags: Mapping[str, str], config: Config) -> Iterator[str]:
    """Yield a sentence on each acceptance that does less than its author may expect."""
    known = {*registry().rules, *(found.rule for found in diagnoses)}
    if ACCEPT_TAG.removesuffix(".") in tags:
        yield f"The tag doctor.accept names no rule. Name it {ACCEPT_TAG}RULE, with the reason as its value."
    for rule, acceptance in _tagged(tags).items():
        if rule not in known:
            yield f"The tag {ACCEPT_TAG}{rule} names no rule that is installed.{did_you_mean(rule, known)}"
        elif not acceptance.reason:
            yield f"The tag {ACCEPT_TAG}{rule} accepts nothing until it has a reason as its value."
    for rule in acceptances(tags, config):
        if any(found.rule == rule and not found.accepted for found in diagnoses):
            yield f'{rule} is critical, and is accepted only as a warning. A reason that begins "critical:" covers it.'
