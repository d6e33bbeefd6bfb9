"""Self-contained pages, which fetch nothing and run no script. Every piece of a user's text is escaped."""

from __future__ import annotations

import html
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import jinja2

from mlflow_doctor.analysis.overview import Outcome, Overview
from mlflow_doctor.core import text
from mlflow_doctor.core.comparison import VERDICTS, Comparison
from mlflow_doctor.core.diagnosis import Diagnosis
from mlflow_doctor.core.report import LABELS, WENT_WRONG, Report
from mlflow_doctor.core.roles import ROLES
from mlflow_doctor.core.secrets import without_secrets
from mlflow_doctor.core.version import __version__
from mlflow_doctor.render.plot import Plot, plot, shared_span
from mlflow_doctor.render.wording import describe_parting, describe_ranking, notes_of

LOCAL_UI = "http://127.0.0.1:5000"
"""Where `mlflow ui` listens by default."""
# These keep the page under 500 KB whatever was logged.
_MOST_PLOTS, _MOST_ROWS, _LONGEST_CELL = 20, 150, 200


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
    environment.globals.update(version=__version__, labels=LABELS, verdicts=VERDICTS, most_rows=_MOST_ROWS)
    environment.globals.update(describe_parting=describe_parting, describe_ranking=describe_ranking)
    environment.globals.update(comparison_plots=_comparison_plots)
    return environment


def _shown(value: object) -> object:
    """Return what a template shows for any expression. Markup is ours, and what is in it has been through here."""
    if isinstance(value, int | float) or hasattr(value, "__html__"):
        return value
    return without_secrets(str(value))


def _short(value: object) -> str:
    shown = text.printable(str(value))
    return shown if len(shown) <= _LONGEST_CELL else f"{shown[:_LONGEST_CELL]}…"


def page(*reports: Report, errors: Errors = ()) -> str:
    """With several reports, an index comes first."""
    views, went_wrong = [_view(report) for report in reports], sum(each.label in WENT_WRONG for each in reports)
    index = sorted(enumerate(reports, 1), key=lambda each: LABELS.index(each[1].label))
    template = _templates().get_template("report.html")
    return template.render(views=views, index=index, went_wrong=went_wrong, errors=errors)


def comparison_page(comparison: Comparison, note: str) -> str:
    return _templates().get_template("comparison.html").render(comparison=comparison, note=note)


def _comparison_plots(comparison: Comparison) -> list[Plot]:
    pairs = [each.curves for each in comparison.measures if each.has_curves]
    if not pairs:
        return []
    curves = [series for pair in pairs for series in pair]
    span = shared_span(max(curves, key=len), curves)
    return [plot(ours, comparison.parts_at_step, span, theirs) for ours, theirs in pairs]


def notebook_frame(report: Report) -> str:
    """In a frame, so that the page's styles and the notebook's leave each other alone."""
    style = "width:100%;height:640px;border:0"
    return (
        f'<iframe sandbox title="mlflow-doctor report" style="{style}" srcdoc="{html.escape(page(report))}"></iframe>'
    )


def overview_page(overview: Overview, title: str, ui_url: str | None, errors: Errors = ()) -> str:
    def link(run: Outcome) -> str:
        base = (ui_url or LOCAL_UI).rstrip("/")
        by_store = run.url if ui_url is None else None
        return by_store or f"{base}/#/experiments/{run.experiment_id}/runs/{run.trial.run_id}"

    return _templates().get_template("overview.html").render(overview=overview, title=title, link=link, errors=errors)


def _view(report: Report) -> dict[str, Any]:
    run = report.run
    curves = (
        {series.name: series for series in [*run.curves, run.series("loss"), run.series("eval_loss")]} if run else {}
    )
    curves = {name: series for name, series in curves.items() if len(series) > 1}
    main = curves.get(run.series("loss").name) if run else None
    span = shared_span(main or max(curves.values(), key=len), curves.values()) if curves else None
    plotted: list[str] = []

    def finding(found: Diagnosis, known: list[str]) -> _Finding:
        """`known` holds the curves that are drawn already, beside the same cause."""
        names = dict.fromkeys(item.metric for item in found.evidence if item.metric in curves)
        drawn = [name for name in names if name not in known][: max(0, min(2, _MOST_PLOTS - len(plotted)))]
        plotted.extend(drawn)
        known.extend(drawn)
        texts = (text for item in found.evidence for text in (item.metric, item.observation))
        location = next(filter(_FILE_AND_LINE.fullmatch, texts), None)
        return _Finding(found, [plot(curves[name], found.step, span) for name in drawn], location)

    cards = []
    for cause in report.causes:
        known: list[str] = []
        cards.append([finding(found, known) for found in (cause, *report.symptoms_of(cause))])
    sections = []
    for section in report.sections:
        drawn = [series for series in section.plots if len(series)][: max(0, _MOST_PLOTS - len(plotted))]
        plotted += [series.name for series in drawn]
        sections.append((section, [plot(series, span=span) for series in drawn]))
    order: dict[str | None, int] = {role: position for position, role in enumerate(ROLES)}
    others = sorted(
        (curves[name] for name in curves if name not in plotted), key=lambda s: order.get(s.role, len(order))
    )
    skipped = defaultdict(list)
    for skip in report.skipped:
        skipped[skip.reason].append(skip.rule)
    return {
        "report": report,
        "cards": cards,
        "plots": [plot(series, span=span) for series in others[: max(0, _MOST_PLOTS - len(plotted))]],
        "notes": notes_of(report),
        "has_plotted": any(each.plots for card in cards for each in card),
        "sections": sections,
        "params": sorted(run.params.items()) if run else [],
        "metrics": sorted(report.metrics.items(), key=lambda item: item[1].role is None),
        "skipped": skipped,
    }
