"""Self-contained pages, which fetch nothing and run no script. Every piece of a user's text is escaped."""

from __future__ import annotations

import html
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from typing import Any

import jinja2

from mlflow_doctor import __version__
from mlflow_doctor.core import text
from mlflow_doctor.core.diagnosis import Diagnosis
from mlflow_doctor.core.experiment import Outcome, Overview
from mlflow_doctor.core.report import STATUSES, Report
from mlflow_doctor.core.roles import ROLES
from mlflow_doctor.core.secrets import without_secrets
from mlflow_doctor.render.plot import Plot, plot

# These keep the page under 500 KB whatever was logged.
_MOST_PLOTS, _MOST_ROWS, _LONGEST_CELL = 20, 150, 200


@dataclass(frozen=True)
class _Card:
    cause: Diagnosis
    symptoms: list[Diagnosis]
    plots: list[Plot]


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(number=text.number, counted=text.counted, duration=text.duration, short=_short)
    environment.globals.update(version=__version__, statuses=STATUSES, most_rows=_MOST_ROWS)
    return environment


def _short(value: object) -> str:
    shown = text.printable(without_secrets(str(value)))
    return shown if len(shown) <= _LONGEST_CELL else f"{shown[:_LONGEST_CELL]}…"


def page(*reports: Report) -> str:
    return _templates().get_template("report.html").render(views=[_view(report) for report in reports])


def notebook_frame(report: Report) -> str:
    """In a frame, so that the page's styles and the notebook's leave each other alone."""
    style = "width:100%;height:640px;border:0"
    return (
        f'<iframe sandbox title="mlflow-doctor report" style="{style}" srcdoc="{html.escape(page(report))}"></iframe>'
    )


def experiment_page(overview: Overview, title: str, ui_url: str | None) -> str:
    def link(run: Outcome) -> str:
        base = (ui_url or "http://127.0.0.1:5000").rstrip("/")  # where `mlflow ui` listens by default
        by_store = run.url if ui_url is None else None
        return by_store or f"{base}/#/experiments/{run.experiment_id}/runs/{run.run_id}"

    return _templates().get_template("experiment.html").render(overview=overview, title=title, link=link)


def _view(report: Report) -> dict[str, Any]:
    run = report.run
    curves = (
        {series.name: series for series in [*run.curves, run.series("loss"), run.series("eval_loss")]} if run else {}
    )
    curves = {name: series for name, series in curves.items() if len(series) > 1}
    plotted: list[str] = []
    cards = []
    for cause in report.causes:
        symptoms = report.symptoms_of(cause)
        marks: dict[str, int | None] = {}
        for found in (cause, *symptoms):
            for item in found.evidence:
                if item.metric in curves and len(marks) < 2 and len(plotted) + len(marks) < _MOST_PLOTS:
                    marks.setdefault(item.metric, found.step)
        plotted += marks
        cards.append(_Card(cause, symptoms, [plot(curves[name], step) for name, step in marks.items()]))
    sections = []
    for section in report.sections:
        drawn = [series for series in section.plots if len(series)][: max(0, _MOST_PLOTS - len(plotted))]
        plotted += [series.name for series in drawn]
        sections.append((section, [plot(series) for series in drawn]))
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
        "plots": [plot(series) for series in others[: _MOST_PLOTS - len(plotted)]],
        "sections": sections,
        "params": sorted(run.params.items()) if run else [],
        "metrics": sorted(report.metrics.items(), key=lambda item: item[1].role is None),
        "skipped": skipped,
    }
