"""Run in, Report out."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from mlflow_doctor.analysis.compare.answer import against_references
from mlflow_doctor.analysis.compare.profile import BASELINES, profile_of
from mlflow_doctor.analysis.sweep import is_pruned
from mlflow_doctor.core.comparison import Comparison
from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Severity
from mlflow_doctor.core.errors import NotChecked, describe
from mlflow_doctor.core.report import CHECKED_KINDS, Report, Skip
from mlflow_doctor.core.roles import ROLES
from mlflow_doctor.core.run import EVIDENCE_KINDS, Run
from mlflow_doctor.core.section import Section
from mlflow_doctor.core.signals import reraise_if_from_signal
from mlflow_doctor.core.summary import Summary
from mlflow_doctor.engine.notices import FAILURES, harmless, say_once
from mlflow_doctor.engine.registry import registry
from mlflow_doctor.engine.ruleset import RuleSet
from mlflow_doctor.rules.unseen import plugin_notes, unseen

IGNORE_TAG = "doctor.ignore"
_WORSE = "worse-than-reference"


def judge(
    run: Run, rules: RuleSet, notes: Sequence[str] = (), earlier: Report | None = None, lost: str | None = None
) -> Report:
    """Judge a run afresh.

    The findings of an `earlier` report are kept if their rule cannot be run here, such as a plugin's. If
    evidence was `lost`, all its warnings are kept, since any of them may have rested on that evidence.
    """
    ignored = {name.strip() for name in run.tags.get(IGNORE_TAG, "").split(",")}
    found: list[Diagnosis] = []
    skipped, passed = list(rules.failures), []
    with np.errstate(all="ignore"):  # Curves hold NaN and zero, and the user may have asked NumPy to raise.
        for detector in rules.detectors:
            if "experiments" in detector.needs and "experiments" not in run.evidence and not rules.config.select:
                continue  # No ordinary run could have this evidence, so nothing is missing.
            outcome = f"the run is tagged {IGNORE_TAG}" if detector.rule in ignored else _apply(detector, run)
            if isinstance(outcome, str):
                skipped.append(Skip(detector.rule, outcome))
            elif outcome:
                found += outcome
            else:
                passed.append(detector.rule)
    set_aside, kept = [], []
    for each in [*earlier.diagnoses, *earlier.set_aside] if earlier else ():
        if each.rule in ignored or not rules.allows(each.rule):
            set_aside.append(each)
        elif _still_stands(each, found, passed, rules.detectors, bool(lost)):
            kept.append(each)
    kept_rules = {each.rule for each in kept}
    found = [*(each for each in found if each.rule not in kept_rules), *kept]
    losses = [series for role in ("loss", "eval_loss") if (series := run.series(role))]
    was_judged = bool(lost and earlier and earlier.judged)
    applied = [detector for detector in rules.detectors if detector.rule not in ignored]
    concluded = {*passed, *(each.rule for each in found)}
    report = Report(
        source=run.source,
        name=run.name,
        diagnoses=link(found, rules.detectors),
        skipped=[skip for skip in skipped if skip.rule not in kept_rules],
        passed=[rule for rule in passed if rule not in kept_rules],
        metrics=_with_roles_as_judged(run),
        settings=rules.config.for_judging(),
        own_settings=earlier.own_settings if earlier else None,
        set_aside=set_aside,
        notes=[*notes, *run.curves.notes(), *[f"Earlier warnings are kept, because {lost}."] * bool(lost and kept)],
        judged=run.has_training or was_judged or _judged_by_name(run, rules.detectors, passed),
        finished=run.finished,
        stopped=earlier.stopped if earlier else None,
        doomed_seconds=_doomed_seconds(run, found, rules.detectors),
        run=run,
        last_step=max((int(series.steps[-1]) for series in losses), default=None),
        unchecked=[kind for kind in CHECKED_KINDS if _went_unchecked(kind, run, applied, concluded)],
        lost_evidence=lost,
        run_status=_run_status(run),
        ending=_ending(run),
        display=_notebook_frame,
    )
    with harmless("comparing with the reference"):
        if run.evidence.get(BASELINES) and rules.allows(_WORSE) and _WORSE not in ignored:
            report = replace(report, comparison=_comparison(run, report))
    with harmless("listing what was not seen"), np.errstate(all="ignore"):
        report = replace(report, unseen=unseen(run), notes=[*report.notes, *plugin_notes(run, registry().rules)])
    return replace(report, sections=_sections(report))


def _notebook_frame(report: Report) -> str:
    from mlflow_doctor.render.html import notebook_frame  # Jinja is loaded only when a page is wanted.

    return notebook_frame(report)


def _run_status(run: Run) -> str | None:
    status = (run.observed("activity") or run.observed("ending") or {}).get("status")
    return "RUNNING" if status == "LEFT_OPEN" else status


def _ending(run: Run) -> str | None:
    kind = (run.observed("ending") or {}).get("kind")
    return "pruned" if is_pruned(run.tags) else None if kind in ("running", "unobserved") else kind


def _comparison(run: Run, report: Report) -> Comparison | None:
    """Early on, seeds differ a great deal, so a running job is compared only once the rule has spoken."""
    if not run.finished and all(found.rule != _WORSE for found in report.diagnoses):
        return None
    return against_references(
        profile_of(run, "This run", report.diagnoses), run.evidence[BASELINES], registry().direct_rules
    )


def _went_unchecked(kind: str, run: Run, applied: Sequence[Detector], concluded: set[str]) -> bool:
    """Whether evidence was expected, and either could not all be gathered or let no rule reach a conclusion."""
    if reason := run.lacks(kind):
        return reason != EVIDENCE_KINDS[kind]
    if kind == "data" and run.evidence[kind].get("unchecked"):  # Only some of the run's datasets were checked.
        return True
    readers = {detector.rule for detector in applied if kind in detector.needs}
    has_failed = kind == "loop" and (run.loop_record is None or "probe" in run.loop_record.unobserved)
    return bool(readers) and (has_failed or not readers & concluded)


def _still_stands(
    old: Diagnosis, found: Sequence[Diagnosis], passed: Sequence[str], detectors: Sequence[Detector], lost: bool
) -> bool:
    again = [each for each in found if each.rule == old.rule]
    needs = next((detector.needs for detector in detectors if detector.rule == old.rule), None)
    if needs is not None and "activity" in needs:  # Such a finding is about the moment of the check.
        return False
    if lost and old.severity >= Severity.WARNING:
        return all(each.severity < old.severity for each in again)
    # A store always has the curves, so a rule that needs nothing else and cannot judge now was wrong before.
    return not again and old.rule not in passed and (needs is None or any(need not in ROLES for need in needs))


def _with_roles_as_judged(run: Run) -> Mapping[str, Summary]:
    """A role is first guessed from a name alone. The other series may have corrected it."""
    roles = {series.name: series.role for role in ("loss", "train_score") for series in run.all_series(role)}
    return {name: replace(each, role=roles[name]) if name in roles else each for name, each in run.metrics.items()}


def _sections(report: Report) -> list[Section]:
    sections = []
    for offered in reversed(registry().call("doctor_report_sections", report=report)):
        with harmless("a plugin's doctor_report_sections"):
            for section in offered:
                if not isinstance(section, Section):
                    raise TypeError("it must return Section objects")
                sections.append(section)
    return sections


def _doomed_seconds(run: Run, found: Sequence[Diagnosis], detectors: Sequence[Detector]) -> float | None:
    by_rule = {detector.rule: detector for detector in detectors}
    critical = [each for each in found if each.severity is Severity.CRITICAL and _on_curves(by_rule.get(each.rule))]
    steps = [each.step for each in critical if each.step is not None]
    times = run.series("loss").between(min(steps)).times if steps else None
    return None if times is None or not len(times) else round(float(np.ptp(times)), 3)


def _apply(detector: Detector, run: Run) -> list[Diagnosis] | str:
    """The rule's findings, or the reason why it could not judge."""
    try:
        for need in detector.needs:
            if reason := run.lacks(need):
                return str(reason)
        found = list(detector.detect(run) or ())
        if not all(isinstance(each, Diagnosis) for each in found):
            raise TypeError("detect() must yield Diagnosis objects")
    except NotChecked as reason:
        return " ".join(str(reason).split())
    except FAILURES as error:
        reraise_if_from_signal()
        say_once(f"the rule {detector.rule} failed, and is skipped: {describe(error)}", f"rule {detector.rule}")
        return f"the rule failed: {describe(error)}"
    return found


def _judged_by_name(run: Run, detectors: Sequence[Detector], passed: Sequence[str]) -> bool:
    """A plugin that passed a curve of its own, such as a reward, has seen training too."""
    needs = (need for detector in detectors if detector.rule in passed for need in detector.needs)
    return any(need not in EVIDENCE_KINDS and len(run.series(need)) > 1 and not run.series(need).role for need in needs)


def link(found: Iterable[Diagnosis], detectors: Iterable[Detector]) -> list[Diagnosis]:
    """Set `explained_by`, and put causes first, each ranked by the worst that it led to."""
    by_rule = {detector.rule: detector for detector in detectors}
    found = sorted(found, key=lambda each: (-each.severity.rank, each.step is None, each.step or 0))
    present = {each.rule for each in found}
    causes_of: dict[str, set[str]] = {}

    def chain(rule: str) -> set[str]:
        return {rule}.union(*map(chain, causes_of.get(rule, ())))

    linked = []
    for symptom in found:
        causes = [
            cause.rule
            for cause in sorted(found, key=lambda each: _on_curves(by_rule.get(each.rule)))  # Direct evidence is first.
            if _explains(cause, symptom, by_rule)
        ]
        if symptom.explained_by in present and symptom.explained_by not in by_rule:  # An earlier report made this link.
            causes.append(symptom.explained_by)
        cause = next((rule for rule in causes if symptom.rule not in chain(rule)), None)
        if cause:
            causes_of.setdefault(symptom.rule, set()).add(cause)
        linked.append(symptom if symptom.explained_by == cause else replace(symptom, explained_by=cause))

    def worst_outcome(each: Diagnosis) -> int:
        led_to = (other for other in linked if other.explained_by and each.rule in chain(other.explained_by))
        return max(other.severity.rank for other in (each, *led_to)) if each.severity > Severity.INFO else 0

    return sorted(linked, key=lambda each: (each.explained_by is not None, -worst_outcome(each)))


def _explains(cause: Diagnosis, symptom: Diagnosis, by_rule: dict[str, Detector]) -> bool:
    detector = by_rule.get(cause.rule)
    if detector is None or symptom.rule not in detector.explains or cause.severity is Severity.INFO:
        return False
    with harmless(f"the rule {symptom.rule}"):
        if symptom.rule in by_rule and not by_rule[symptom.rule].may_follow_from(symptom, cause):
            return False
    # The loop counts optimizer steps, which need not be the steps of the curves.
    if cause.step is None or symptom.step is None or not _on_curves(detector):
        return True
    # In a sparse series, the cause may have begun at any step after its last good point.
    return cause.step <= symptom.step or (cause.last_good_step is not None and cause.last_good_step < symptom.step)


def _on_curves(detector: Detector | None) -> bool:
    return detector is None or not any(need in EVIDENCE_KINDS for need in detector.needs)
