"""Links symptoms to their causes, so that one problem is told once and nothing beside it tells another story."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

from mlflow_doctor.core.detector import Detector, records_among
from mlflow_doctor.core.diagnosis import Diagnosis, Severity
from mlflow_doctor.engine.notices import harmless

Causes = dict[str, set[str]]
"""For each rule, the rules that its findings have been put down to."""


def link(found: Iterable[Diagnosis], detectors: Iterable[Detector]) -> list[Diagnosis]:
    """Return the findings with `explained_by` set. Causes come first, each ranked by the worst that it led to."""
    by_rule = {detector.rule: detector for detector in detectors}
    found = sorted(found, key=lambda each: (-each.severity.rank, each.step is None, each.step or 0))
    causes: Causes = {}
    linked = []
    for symptom in found:
        candidates = _possible_causes(symptom, found, by_rule)
        # Two rules may explain each other, and then only the first link is made.
        cause = next((rule for rule in candidates if symptom.rule not in _chain(rule, causes)), None)
        if cause:
            causes.setdefault(symptom.rule, set()).add(cause)
        if symptom.explained_by != cause:
            symptom = replace(symptom, explained_by=cause)
        if _has_lost_benefit_of_doubt(symptom, found, by_rule):
            symptom = replace(symptom, explanation="", suggestions=())
        linked.append(symptom)
    return sorted(linked, key=lambda each: (each.explained_by is not None, -_worst_outcome(each, linked, causes)))


def judges_curves(detector: Detector | None) -> bool:
    """Return whether a rule needs no evidence but curves. That is assumed of a rule that is not installed."""
    return detector is None or not records_among(detector.needs)


def _has_lost_benefit_of_doubt(symptom: Diagnosis, found: list[Diagnosis], by_rule: Mapping[str, Detector]) -> bool:
    """Return whether this is an info beside a fault that can cause it, whichever of the two showed first.

    An info is what healthy runs show too, so it explains and advises as if the run were one: "This looks like
    convergence". Beside such a fault, only what it saw still holds.
    """
    faults = (by_rule.get(each.rule) for each in found if each.severity > Severity.INFO)
    return symptom.severity is Severity.INFO and any(fault and symptom.rule in fault.explains for fault in faults)


def _possible_causes(symptom: Diagnosis, found: list[Diagnosis], by_rule: Mapping[str, Detector]) -> list[str]:
    """Return the rules that may explain a finding. Those with direct evidence come before those of the curves."""
    direct_first = sorted(found, key=lambda each: judges_curves(by_rule.get(each.rule)))
    rules = [cause.rule for cause in direct_first if _explains(cause, symptom, by_rule)]
    earlier = symptom.explained_by  # An earlier report may have made a link with a rule that is not installed here.
    if earlier and earlier not in by_rule and any(each.rule == earlier for each in found):
        rules.append(earlier)
    return rules


def _explains(cause: Diagnosis, symptom: Diagnosis, by_rule: Mapping[str, Detector]) -> bool:
    detector = by_rule.get(cause.rule)
    if detector is None or symptom.rule not in detector.explains or cause.severity is Severity.INFO:
        return False
    with harmless(f"the rule {symptom.rule}"):
        if symptom.rule in by_rule and not by_rule[symptom.rule].may_follow_from(symptom, cause):
            return False
    if judges_curves(detector) and cause.earlier_training != symptom.earlier_training:
        return False
    # The loop counts optimizer steps, which need not be the steps of the curves.
    if cause.step is None or symptom.step is None or not judges_curves(detector):
        return True
    # In a sparse series, the cause may have begun at any step after its last good point.
    may_have_begun = cause.last_good_step is not None and cause.last_good_step < symptom.step
    return cause.step <= symptom.step or may_have_begun


def _chain(rule: str, causes: Causes) -> set[str]:
    """Return the rule, its causes, and theirs in turn."""
    chain = {rule}
    for cause in causes.get(rule, ()):
        chain |= _chain(cause, causes)
    return chain


def _worst_outcome(cause: Diagnosis, linked: list[Diagnosis], causes: Causes) -> int:
    """Return the rank of the worst severity among a finding and all that it led to."""
    if cause.severity is Severity.INFO:
        return 0
    led_to = [each for each in linked if each.explained_by and cause.rule in _chain(each.explained_by, causes)]
    return max(each.severity.rank for each in (cause, *led_to))
