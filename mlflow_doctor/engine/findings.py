"""Applies the rules to a run, and carries over the earlier findings that they could not make again."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from mlflow_doctor.core.detector import Detector, metrics_among, records_among, resolved, unmet_need
from mlflow_doctor.core.diagnosis import Diagnosis, Severity
from mlflow_doctor.core.errors import Inconclusive, NotChecked, describe
from mlflow_doctor.core.evidence.measurement import CURVES
from mlflow_doctor.core.evidence.process import Activity
from mlflow_doctor.core.report import Report, Skip
from mlflow_doctor.core.roles import ROLES
from mlflow_doctor.core.run import Input, Run
from mlflow_doctor.core.signals import reraise_if_from_signal
from mlflow_doctor.engine.notices import FAILURES, say_once
from mlflow_doctor.engine.registry import registry
from mlflow_doctor.engine.ruleset import RuleSet

IGNORE_TAG = "doctor.ignore"


@dataclass
class Findings:
    """What came of each rule."""

    found: list[Diagnosis] = field(default_factory=list)
    passed: list[str] = field(default_factory=list)
    skipped: list[Skip] = field(default_factory=list)
    kept: list[Diagnosis] = field(default_factory=list)
    """Those of `found` that come from an earlier report."""
    set_aside: list[Diagnosis] = field(default_factory=list)
    """Earlier findings that the settings exclude."""

    @property
    def concluded(self) -> set[str]:
        """The rules that had their evidence."""
        return {*self.passed, *(each.rule for each in self.found)}


def ignored_by_tag(run: Run) -> set[str]:
    return {name.strip() for name in run.tags.get(IGNORE_TAG, "").split(",")}


def judges_the_moment(detector: Detector) -> bool:
    """Return whether a rule reads a run's signs of life. Those are seen only from outside, and hold only for now."""
    return Activity in resolved(detector.needs)


def rules_of_the_moment() -> set[str]:
    """Return the installed rules that judge the moment. A run's own process cannot apply them."""
    return {rule for rule, entry in registry().rules.items() if judges_the_moment(entry.detector)}


def apply_rules(run: Run, rules: RuleSet) -> Findings:
    """Return what each rule finds. One that lacks evidence, or fails, is skipped with the reason."""
    findings = Findings(skipped=list(rules.failures))
    ignored = ignored_by_tag(run)
    for detector in rules.detectors:
        if not rules.config.select and _belongs_to_another_command(detector, run):
            continue
        try:
            if detector.rule in ignored:
                raise NotChecked(f"the run is tagged {IGNORE_TAG}")
            found = _detect(detector, run)
        except NotChecked as reason:
            text = " ".join(str(reason).split())
            is_doubt = isinstance(reason, Inconclusive)
            is_momentary = is_doubt and judges_the_moment(detector)
            findings.skipped.append(Skip(detector.rule, text, limits_verdict=is_doubt, is_momentary=is_momentary))
        except FAILURES as error:
            reraise_if_from_signal()
            say_once(f"the rule {detector.rule} failed, and is skipped: {describe(error)}", f"rule {detector.rule}")
            findings.skipped.append(Skip(detector.rule, f"the rule failed: {describe(error)}", limits_verdict=True))
        else:
            findings.found += found
            if not found:
                findings.passed.append(detector.rule)
    return findings


def _belongs_to_another_command(detector: Detector, run: Run) -> bool:
    """Return whether the rule needs evidence that nobody asked for. Nothing is missing then, so it goes unlisted."""
    return any(each.is_on_request and each not in run.evidence.classes() for each in records_among(detector.needs))


def _detect(detector: Detector, run: Run) -> list[Diagnosis]:
    reason = unmet_need(detector, run)
    if reason:
        _require_whole(detector.needs, run)
        raise NotChecked(reason)
    with np.errstate(all="ignore"):  # Curves hold NaN and zero, and the user may have asked NumPy to raise.
        found = list(detector.detect(run) or ())
    if not all(isinstance(each, Diagnosis) for each in found):
        raise TypeError("detect() must yield Diagnosis objects")
    if not found:
        _require_whole([*detector.needs, *detector.uses], run)
    return found


def _require_whole(inputs: Sequence[Input], run: Run) -> None:
    """Raise `Inconclusive` if a fault could lie in what was left out of these inputs."""
    for record_class in records_among(inputs):
        run.evidence.require_whole(record_class.kind)
    if metrics_among(inputs):
        run.evidence.require_whole(CURVES)


def carry_over(earlier: Report, fresh: Findings, run: Run, rules: RuleSet, was_evidence_lost: bool) -> Findings:
    """Return the fresh findings, with those of an earlier report whose rule cannot be run here, such as a plugin's.

    If evidence was lost, all the earlier warnings are kept, since any of them may have rested on that evidence.
    """
    ignored = ignored_by_tag(run)
    set_aside = []
    kept = []
    for old in [*earlier.diagnoses, *earlier.set_aside]:
        if old.rule in ignored or not rules.allows(old.rule):
            set_aside.append(old)
        elif _still_stands(old, fresh, rules.detectors, was_evidence_lost):
            kept.append(old)
    kept_rules = {each.rule for each in kept}
    return Findings(
        found=[each for each in fresh.found if each.rule not in kept_rules] + kept,
        passed=[rule for rule in fresh.passed if rule not in kept_rules],
        skipped=[skip for skip in fresh.skipped if skip.rule not in kept_rules],
        kept=kept,
        set_aside=set_aside,
    )


def limited_by_loss(findings: Findings, run: Run, rules: RuleSet, why_lost: str) -> Findings:
    """Return the findings with a limit on the verdict for each rule that lacks records which may have been lost."""
    lacking = {
        detector.rule
        for detector in rules.detectors
        if any(each.is_stored and each not in run.evidence for each in records_among(detector.needs))
    } - ignored_by_tag(run)
    skipped = []
    for skip in findings.skipped:
        if skip.rule in lacking:
            skip = Skip(skip.rule, why_lost, limits_verdict=True)
        skipped.append(skip)
    return replace(findings, skipped=skipped)


def _still_stands(old: Diagnosis, fresh: Findings, detectors: Sequence[Detector], was_evidence_lost: bool) -> bool:
    detector = next((each for each in detectors if each.rule == old.rule), None)
    if detector and judges_the_moment(detector):
        return False
    if was_evidence_lost and old.severity >= Severity.WARNING:
        return all(each.severity < old.severity for each in fresh.found if each.rule == old.rule)
    if old.rule in fresh.concluded:
        return False
    # A store always has the curves, so a rule that needs nothing else and cannot judge now was wrong before.
    return detector is None or any(need not in ROLES for need in detector.needs)
