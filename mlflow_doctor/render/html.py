"""Self-contained pages, which fetch nothing and run no script. Every piece of a user's text is escaped."""

from __future__ import annotations

import html
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import jinja2

from mlflow_doctor.analysis.overview import Outcome, Overview
from mlflow_doctor.core import text
from mlflow_doctor.core.comparison import VERDICTS, Comparison
from mlflow_doctor.core.diagnosis import Diagnosis
from mlflow_doctor.core.report import LABELS, WENT_WRONG, Report
from mlflow_doctor.core.roles import ROLES
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.secrets import without_secrets
from mlflow_doctor.core.section import Section
from mlflow_doctor.core.series import Series
from mlflow_doctor.core.version import __version__
from mlflow_doctor.render.plot import Plot, plot, shared_span
from mlflow_doctor.render.wording import describe_parting, describe_ranking, notes_of

LOCAL_UI = "http://127.0.0.1:5000"
"""Where `mlflow ui` listens by default."""

# These keep the page under 500 KB whatever was logged.
_MOST_PLOTS = 20
_MOST_ROWS = 150
_LONGEST_CELL = 200

_MOST_PLOTS_A_FINDING = 2
_FILE_AND_LINE = re.compile(r"(?:[^:]|:\\)+(?:\.\w+|>):\d+(?: in \S+)?")

Errors = Sequence[Mapping[str, str]]
"""The `source` and the `error` of each input that could not be read."""


@dataclass(frozen=True)
class _Finding:
    diagnosis: Diagnosis
    plots: list[Plot]
    location: str | None
    """The user's file and line."""


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number=text.number, counted=text.counted, duration=text.duration, short=_short)
    environment.globals.update(
        version=__version__,
        labels=LABELS,
        verdicts=VERDICTS,
        most_rows=_MOST_ROWS,
        describe_parting=describe_parting,
        describe_ranking=describe_ranking,
        comparison_plots=_comparison_plots,
    )
    return environment


def _shown(value: object) -> object:
    """Return what a template shows for any expression. Markup is ours, and what is in it has been through here."""
    if isinstance(value, int | float) or hasattr(value, "__html__"):
        return value
    return without_secrets(str(value))


def _short(value: object) -> str:
    shown = text.printable(str(value))
    if len(shown) > _LONGEST_CELL:
        return f"{shown[:_LONGEST_CELL]}…"
    return shown


def page(*reports: Report, errors: Errors = ()) -> str:
    """Return one page for the reports. If there are several, an index comes first."""
    views = [_view(report) for report in reports]
    went_wrong = sum(report.label in WENT_WRONG for report in reports)
    index = sorted(enumerate(reports, 1), key=lambda numbered: LABELS.index(numbered[1].label))
    template = _templates().get_template("report.html")
    return template.render(views=views, index=index, went_wrong=went_wrong, errors=errors)


def comparison_page(comparison: Comparison, note: str) -> str:
    return _templates().get_template("comparison.html").render(comparison=comparison, note=note)


def _comparison_plots(comparison: Comparison) -> list[Plot]:
    pairs = [measure.curves for measure in comparison.measures if measure.has_curves]
    if not pairs:
        return []
    curves = [series for pair in pairs for series in pair]
    span = shared_span(max(curves, key=len), curves)
    return [plot(ours, mark=comparison.parts_at_step, span=span, baseline=theirs) for ours, theirs in pairs]


def notebook_frame(report: Report) -> str:
    """Return the report's page in a frame, so that its styles and the notebook's leave each other alone."""
    style = "width:100%;height:640px;border:0"
    source = html.escape(page(report))
    return f'<iframe sandbox title="mlflow-doctor report" style="{style}" srcdoc="{source}"></iframe>'


def overview_page(overview: Overview, title: str, ui_url: str | None, errors: Errors = ()) -> str:
    """Return the page of a scan. Its runs link to `ui_url`, or else to their own store, or else to a local UI."""

    def link(run: Outcome) -> str:
        if ui_url is None and run.url:
            return run.url
        base = (ui_url or LOCAL_UI).rstrip("/")
        return f"{base}/#/experiments/{run.experiment_id}/runs/{run.trial.run_id}"

    return _templates().get_template("overview.html").render(overview=overview, title=title, link=link, errors=errors)


def _view(report: Report) -> dict[str, object]:
    """Return what the template shows of one report. The findings get their plots first, and then the sections."""
    plotter = _Plotter(report.run)
    cards = [plotter.card(cause, report.symptoms_of(cause)) for cause in report.causes]
    sections = [(section, plotter.plots_of(section)) for section in report.sections]
    params: list[tuple[str, str]] = []
    if report.run:
        params = sorted(report.run.params.items())
    skipped = defaultdict(list)
    for skip in report.skipped:
        skipped[skip.reason].append(skip.rule)
    return {
        "report": report,
        "cards": cards,
        "plots": plotter.remaining_plots(),
        "notes": notes_of(report),
        "has_plotted": any(finding.plots for card in cards for finding in card),
        "sections": sections,
        "params": params,
        "metrics": sorted(report.metrics.items(), key=lambda item: item[1].role is None),
        "skipped": skipped,
    }


class _Plotter:
    """Draws the plots of one report on a shared axis of steps, until the page has no room for more."""

    def __init__(self, run: Run | None) -> None:
        self._curves: dict[str, Series] = {}
        self._span: tuple[int, int] | None = None
        self._plotted: list[str] = []
        if not run:
            return
        loss = run.series("loss")
        by_name = {series.name: series for series in [*run.curves, loss, run.series("eval_loss")]}
        self._curves = {name: series for name, series in by_name.items() if len(series) > 1}
        if self._curves:
            main = self._curves.get(loss.name) or max(self._curves.values(), key=len)
            self._span = shared_span(main, self._curves.values())

    @property
    def _room(self) -> int:
        return max(0, _MOST_PLOTS - len(self._plotted))

    def card(self, cause: Diagnosis, symptoms: Sequence[Diagnosis]) -> list[_Finding]:
        """Return a cause and its symptoms, each with the curves of its evidence. No curve is on a card twice."""
        card = []
        on_card: list[str] = []
        for found in (cause, *symptoms):
            cited = dict.fromkeys(item.metric for item in found.evidence if item.metric in self._curves)
            new = [name for name in cited if name not in on_card]
            drawn = new[: min(_MOST_PLOTS_A_FINDING, self._room)]
            self._plotted += drawn
            on_card += drawn
            plots = [plot(self._curves[name], mark=found.step, span=self._span) for name in drawn]
            card.append(_Finding(found, plots, _location(found)))
        return card

    def plots_of(self, section: Section) -> list[Plot]:
        drawn = [series for series in section.plots if len(series)][: self._room]
        self._plotted += [series.name for series in drawn]
        return [plot(series, span=self._span) for series in drawn]

    def remaining_plots(self) -> list[Plot]:
        """Return the plots of the curves that are not drawn yet, in the order of their roles."""
        order: dict[str | None, int] = {role: position for position, role in enumerate(ROLES)}
        others = [series for name, series in self._curves.items() if name not in self._plotted]
        others.sort(key=lambda series: order.get(series.role, len(order)))
        return [plot(series, span=self._span) for series in others[: self._room]]


def _location(found: Diagnosis) -> str | None:
    """Return the first piece of a diagnosis's evidence that is a file and a line."""
    for item in found.evidence:
        for piece in (item.metric, item.observation):
            if _FILE_AND_LINE.fullmatch(piece):
                return piece
    return None
