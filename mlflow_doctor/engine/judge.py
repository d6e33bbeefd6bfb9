"""Turns a Run into a Report."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from mlflow_doctor.analysis.compare.answer import against_references
from mlflow_doctor.analysis.compare.profile import profile_of
from mlflow_doctor.analysis.sweep import is_pruned
from mlflow_doctor.core.comparison import Comparison
from mlflow_doctor.core.detector import Detector, metrics_among, needs_only, records_among
from mlflow_doctor.core.diagnosis import Diagnosis, Severity
from mlflow_doctor.core.evidence.measurement import Measurement
from mlflow_doctor.core.evidence.process import Activity, Ending
from mlflow_doctor.core.evidence.references import References
from mlflow_doctor.core.evidence.store import EvidenceStore
from mlflow_doctor.core.report import Report
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.section import Section
from mlflow_doctor.core.summary import Summary
from mlflow_doctor.engine.accepting import acceptances, mark_accepted, why_not_accepted
from mlflow_doctor.engine.earlier_trainings import with_earlier_trainings
from mlflow_doctor.engine.findings import Findings, apply_rules, carry_over, ignored_by_tag, limited_by_loss
from mlflow_doctor.engine.linking import judges_curves, link
from mlflow_doctor.engine.notices import harmless, say_once
from mlflow_doctor.engine.registry import registry
from mlflow_doctor.engine.ruleset import RuleSet
from mlflow_doctor.rules.reference.worse_than_reference import WorseThanReference
from mlflow_doctor.rules.unseen import plugin_notes, unseen


def judge(
    run: Run, rules: RuleSet, notes: Sequence[str] = (), earlier: Report | None = None, lost: str | None = None
) -> Report:
    """Judge a run afresh.

    `earlier` is the report that is stored with the run, and `lost` says why the evidence beside it could not be read.
    """
    findings = with_earlier_trainings(apply_rules(run, rules), run, rules)
    if earlier:
        findings = carry_over(earlier, findings, run, rules, was_evidence_lost=bool(lost))
    if lost:
        findings = limited_by_loss(findings, run, rules, lost)
    notes = [*notes, *run.curves.notes()]
    if lost and findings.kept:
        notes.append(f"Earlier warnings are kept, because {lost}.")
    was_judged = bool(lost and earlier and earlier.judged)
    linked = link(findings.found, rules.detectors)
    diagnoses = mark_accepted(linked, rules.detectors, acceptances(run.tags, rules.config))
    for note in why_not_accepted(diagnoses, run.tags, rules.config):
        say_once(note)
        notes.append(note)

    report = Report(
        source=run.source,
        name=run.name,
        diagnoses=diagnoses,
        skipped=findings.skipped,
        passed=findings.passed,
        metrics=_with_roles_as_judged(run),
        settings=rules.config.for_judging(),
        set_aside=findings.set_aside,
        notes=notes,
        judged=run.has_training or was_judged or _passed_a_curve_of_its_own(run, rules.detectors, findings.passed),
        finished=run.finished,
        doomed_seconds=_doomed_seconds(run, [each for each in diagnoses if not each.accepted], rules.detectors),
        run=run,
        last_step=_last_step(run),
        judged_at=None if run.finished else run.observed_at,
        unchecked=_unchecked_kinds(run, rules, findings),
        lost_evidence=lost,
        run_status=_run_status(run),
        ending=_ending(run),
        display=notebook_frame,
    )
    if earlier:
        report = replace(report, own_settings=earlier.own_settings, stopped=earlier.stopped)
    with harmless("comparing with the reference"):
        report = replace(report, comparison=_comparison(run, rules, report.diagnoses))
    with harmless("listing what was not seen"), np.errstate(all="ignore"):
        report = replace(report, unseen=unseen(run), notes=[*report.notes, *plugin_notes(run, registry().rules)])
    return replace(report, sections=_sections(report))


def judge_measurements(measurements: Iterable[Measurement], rules: RuleSet, source: str) -> Report:
    """Judge what a command has measured outside any run, by the rules that need some of that and nothing else."""
    evidence = EvidenceStore(measurements)
    readers = rules.narrowed(lambda detector: needs_only(detector, evidence.classes()))
    report = judge(Run(source, evidence=evidence, observed_at=time.time()), readers)
    return replace(report, judged=bool(report.passed or report.diagnoses))


def _with_roles_as_judged(run: Run) -> Mapping[str, Summary]:
    """Return the summaries of the metrics. A role is first guessed from a name, and other series may correct it."""
    summaries = dict(run.metrics)
    for series in [*run.all_series("loss"), *run.all_series("train_score"), *run.all_series("eval_score")]:
        if series.name in summaries:
            summaries[series.name] = replace(summaries[series.name], role=series.role)
    return summaries


def _passed_a_curve_of_its_own(run: Run, detectors: Sequence[Detector], passed: Sequence[str]) -> bool:
    """Return whether a plugin has passed a curve that has no role, such as a reward. It has seen training too."""
    names = [name for detector in detectors if detector.rule in passed for name in metrics_among(detector.needs)]
    return any(len(series) > 1 and not series.role for series in map(run.series, names))


def _doomed_seconds(run: Run, found: Sequence[Diagnosis], detectors: Sequence[Detector]) -> float | None:
    """Return how long the run went on after the first critical finding in its curves, where timestamps tell."""
    by_rule = {detector.rule: detector for detector in detectors}
    critical = [each for each in found if each.severity is Severity.CRITICAL and judges_curves(by_rule.get(each.rule))]
    steps = [each.step for each in critical if each.step is not None]
    if not steps:
        return None
    times = run.series("loss").between(min(steps)).times
    if times is None or not len(times):
        return None
    return round(float(np.ptp(times)), 3)


def _last_step(run: Run) -> int | None:
    losses = [run.series("loss"), run.series("eval_loss")]
    return max((int(series.steps[-1]) for series in losses if series), default=None)


def _unchecked_kinds(run: Run, rules: RuleSet, findings: Findings) -> list[str]:
    """Return the kinds of evidence that could not all be gathered, or that let no rule reach a conclusion.

    What the user has told us not to check is not among them.
    """
    ignored = ignored_by_tag(run) | {each.rule for each in rules.excluded}
    detectors = [*rules.detectors, *rules.excluded]
    concluded = findings.concluded
    kinds = []
    for record_class in run.evidence.classes():
        if not record_class.name_in_summary:
            continue
        reason = run.evidence.lacks(record_class) or run.evidence.why_missing(record_class.kind)
        if reason == record_class.when_missing:  # None was expected.
            continue
        readers = {each.rule for each in detectors if record_class in records_among(each.needs)}
        if readers and readers <= ignored:
            continue
        # An ignored rule may be the one that would have reached a conclusion.
        has_every_reader_failed = readers and readers.isdisjoint(concluded | ignored)
        if reason or has_every_reader_failed:
            kinds.append(record_class.kind)
    return kinds


def _run_status(run: Run) -> str | None:
    witness = run.evidence.get(Activity) or run.evidence.get(Ending)
    if witness is None:
        return None
    if witness.status == "LEFT_OPEN":
        return "RUNNING"
    return witness.status


def _ending(run: Run) -> str | None:
    if is_pruned(run.tags):
        return "pruned"
    ending = run.evidence.get(Ending)
    if ending is None or ending.how in ("running", "unobserved"):
        return None
    return ending.how


def notebook_frame(report: Report) -> str:
    from mlflow_doctor.render import html  # Jinja is loaded only when a page is wanted.

    return html.notebook_frame(report)


def _comparison(run: Run, rules: RuleSet, diagnoses: Sequence[Diagnosis]) -> Comparison | None:
    """Return the comparison with the reference, if the run is worse than that."""
    rule = WorseThanReference.rule
    references = run.evidence.get(References)
    if references is None or not references.runs or not rules.allows(rule) or rule in ignored_by_tag(run):
        return None
    # Early on, seeds differ a great deal, so a running job is compared only once the rule has spoken.
    if not run.finished and all(found.rule != rule for found in diagnoses):
        return None
    return against_references(profile_of(run, "This run", diagnoses), references.runs, registry().direct_rules)


def _sections(report: Report) -> list[Section]:
    sections = []
    for offered in reversed(registry().call("doctor_report_sections", report=report)):
        with harmless("a plugin's doctor_report_sections"):
            for section in offered:
                if not isinstance(section, Section):
                    raise TypeError("it must return Section objects")
                sections.append(section)
    return sections
