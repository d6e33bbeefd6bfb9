"""Sorts a report into what its page shows at once, and what it folds away."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from mlflow_doctor.core.comparison import Comparison
from mlflow_doctor.core.diagnosis import Diagnosis
from mlflow_doctor.core.report import Report
from mlflow_doctor.core.section import Section
from mlflow_doctor.render.plot import STEP, Plot
from mlflow_doctor.render.plotter import Plotter, comparison_plots
from mlflow_doctor.render.time_sections import STACKS, TIME_BUDGET
from mlflow_doctor.render.wording import notes_of

_MOST_PLOTS_A_FINDING = 2
_MOST_MAIN_PLOTS = 3
_MOST_OPEN_ROWS = 12
"""A section with more would not leave a healthy page on one screen."""
_WORSE_THAN_REFERENCE = "worse-than-reference"
_ENDINGS: dict[str | None, str] = {"FAILED": "the run failed", "KILLED": "the run was killed"}
_FILE_AND_LINE = re.compile(r"(?:[^:]|:\\)+(?:\.\w+|>):\d+(?: in \S+)?")


@dataclass
class Finding:
    """A diagnosis with its place, its curves and what it led to."""

    diagnosis: Diagnosis
    location: str
    unit: str
    """What its step counts."""
    plots: list[Plot] = field(default_factory=list)
    symptoms: list[Finding] = field(default_factory=list)

    @property
    def tone(self) -> str:
        """The word on its badge, which also gives its colour."""
        if self.diagnosis.accepted:
            return "accepted"
        return self.diagnosis.severity.value

    @property
    def is_alarm(self) -> bool:
        """Whether it needs attention, by itself or for what it led to."""
        return any(each.tone in ("warning", "critical") for each in (self, *self.symptoms))


@dataclass
class ShownSection:
    """A section with its plots drawn."""

    section: Section
    plots: list[Plot]
    is_open: bool


@dataclass
class ReportView:
    """All that the template shows of one report."""

    report: Report
    alarms: list[Finding]
    """The first of them leads the page."""
    accepted: list[Finding]
    remarks: list[Finding]
    """The findings that are only for information."""
    main_plots: list[Plot]
    """The losses and scores, on a page that no alarm leads."""
    sections: list[ShownSection]
    other_plots: list[Plot]
    notes: list[str]

    @property
    def headline(self) -> str:
        if self.alarms:
            return self.alarms[0].diagnosis.problem
        return replace(self.report, judged_at=None).summary  # The time has a line of its own.

    @property
    def score(self) -> float | None:
        """There is none beside a command's own conclusion, since two equal runs may both be broken."""
        if self.report.conclusion:
            return None
        return self.report.health_score

    @property
    def ending(self) -> str:
        """How a run with an alarm ended, if that was badly and no finding says so. A log's run was never in MLflow."""
        if not self.alarms or self.report.ending in ("crash", "exited", "pruned", "stopped"):
            return ""
        if self.report.ending == "interrupted":
            return "the run was interrupted"
        return _ENDINGS.get(self.report.run_status, "")

    @property
    def gaps(self) -> dict[str, list[str]]:
        """The skips that limit the verdict, without the one that is its headline."""
        gaps = self.report.gaps
        if self.alarms:
            return gaps
        return {reason: rules for reason, rules in gaps.items() if reason not in self.report.summary}

    @property
    def skips(self) -> dict[str, list[str]]:
        """Each rule that could not judge, by the reason."""
        skips: dict[str, list[str]] = {}
        for skip in self.report.skipped:
            skips.setdefault(skip.reason, []).append(skip.rule)
        return skips

    @property
    def params(self) -> list[tuple[str, str]]:
        if self.report.run is None:
            return []
        return sorted(self.report.run.params.items())

    @property
    def metric_names(self) -> list[str]:
        """Those with a role come first."""
        return sorted(self.report.metrics, key=lambda name: self.report.metrics[name].role is None)


def view_of(report: Report) -> ReportView:
    """Return the view of a report. A page has room for few plots, so they are drawn in the order of their weight."""
    plotter = Plotter(report.run)
    findings = _causes_with_symptoms(report, plotter)
    alarms = [each for each in findings if each.is_alarm]
    remarks = [each for each in findings if not each.is_alarm]
    accepted = [_finding(found, plotter) for found in report.diagnoses if found.accepted]

    main_plots = []
    if alarms:
        _draw_lead(alarms[0], plotter, has_own_picture=_is_about_time(alarms[0], report))
        if report.comparison:
            alarms[0].plots = _with_reference(alarms[0], report.comparison)
    else:
        main_plots = plotter.draw_pairs() or plotter.draw(plotter.main_curves()[:_MOST_MAIN_PLOTS])
    for finding in [*alarms[1:], *accepted, *remarks]:
        _draw_cited([finding, *finding.symptoms], plotter, drawn=[])

    opened = _sections_to_open(report, alarms, has_plots=bool(main_plots))
    sections = [ShownSection(each, plotter.draw_section(each), each.title in opened) for each in report.sections]
    return ReportView(
        report=report,
        alarms=alarms,
        accepted=accepted,
        remarks=remarks,
        main_plots=main_plots,
        sections=sections,
        other_plots=plotter.draw(plotter.other_curves()),
        notes=notes_of(report),
    )


def _causes_with_symptoms(report: Report, plotter: Plotter) -> list[Finding]:
    """Return the findings that were not accepted. A symptom whose cause was accepted stands by itself."""
    standing = [found for found in report.diagnoses if not found.accepted]
    rules = {found.rule for found in standing}
    relinked = [found if found.explained_by in rules else replace(found, explained_by=None) for found in standing]
    rest = replace(report, diagnoses=relinked)
    return [_finding(cause, plotter, rest.symptoms_of(cause)) for cause in rest.causes]


def _finding(found: Diagnosis, plotter: Plotter, symptoms: Sequence[Diagnosis] = ()) -> Finding:
    led_to = [_finding(each, plotter) for each in symptoms]
    return Finding(found, _location(found), plotter.unit_of_step(found) or STEP, symptoms=led_to)


def _location(found: Diagnosis) -> str:
    """Return the file and line of a finding. Some rules, and older reports, give it only as a piece of evidence."""
    pieces = (piece for item in found.evidence for piece in (item.metric, item.observation))
    return found.location or next(filter(_FILE_AND_LINE.fullmatch, pieces), "")


def _draw_lead(lead: Finding, plotter: Plotter, has_own_picture: bool) -> None:
    """Give the leading finding its own curves, then those of the harm that it did, or else the loss.

    All of them mark the step of the cause, which is the one that the headline gives.
    """
    harm = [each.diagnosis for each in lead.symptoms if each.is_alarm]
    harm.sort(key=lambda found: found.severity, reverse=True)
    cited = dict.fromkeys(name for found in (lead.diagnosis, *harm) for name in plotter.cited_by(found))
    names = list(cited)[:_MOST_PLOTS_A_FINDING]
    if not names and not has_own_picture:
        names = plotter.main_curves()[:1]
    lead.plots = plotter.draw_pair_of(lead.diagnosis) or plotter.draw(names, lead.diagnosis)
    _draw_cited(lead.symptoms, plotter, drawn=names)


def _with_reference(lead: Finding, comparison: Comparison) -> list[Plot]:
    """Return the plots of a finding, with the reference's curves in them if it is about the gap to those."""
    if lead.diagnosis.rule != _WORSE_THAN_REFERENCE:
        return lead.plots
    remark = f"the dashed curve is {comparison.baseline}"
    pairs = {}
    for pair in comparison_plots(comparison):
        # Its mark is where the curves part, which is not the step of the headline.
        pairs[pair.name] = replace(pair, mark=None, remarks=[remark, *pair.remarks])
    return [pairs.get(each.name, each) for each in lead.plots]


def _draw_cited(findings: Sequence[Finding], plotter: Plotter, drawn: list[str]) -> None:
    """Give each finding the curves of its evidence, except those that are among `drawn` by then."""
    for finding in findings:
        names = [name for name in plotter.cited_by(finding.diagnosis) if name not in drawn][:_MOST_PLOTS_A_FINDING]
        drawn += names
        finding.plots = plotter.draw_pair_of(finding.diagnosis) or plotter.draw(names, finding.diagnosis)


def _is_about_time(finding: Finding, report: Report) -> bool:
    has_section = any(section.title in (STACKS, TIME_BUDGET) for section in report.sections)
    return has_section and finding.diagnosis.lost_seconds is not None


def _sections_to_open(report: Report, alarms: Sequence[Finding], has_plots: bool) -> list[str]:
    """Return the titles of the sections that show the verdict, as the time budget shows a slow loader."""
    titles = [section.title for section in report.sections]
    if report.sweep:
        return titles[:1]
    if STACKS in titles:
        return [STACKS]
    if alarms and _is_about_time(alarms[0], report):
        return [TIME_BUDGET]
    if alarms or has_plots:
        return []
    # With no curve, the page shows what was looked at. The most particular section is the last, as a model's fits.
    short = [each for each in report.sections if 0 < len(each.facts) + len(each.table) <= _MOST_OPEN_ROWS]
    return [each.title for each in short[-1:]]
