"""Self-contained pages, which fetch nothing and run no script. Every piece of a user's text is escaped."""

from __future__ import annotations

import html
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache

import jinja2

from mlflow_doctor.analysis.overview import Outcome, Overview
from mlflow_doctor.core import text
from mlflow_doctor.core.comparison import VERDICTS, Comparison
from mlflow_doctor.core.given_file import Fate, GivenFile
from mlflow_doctor.core.report import LABELS, WENT_WRONG, Report
from mlflow_doctor.core.secrets import without_secrets
from mlflow_doctor.core.text import moment
from mlflow_doctor.core.version import __version__
from mlflow_doctor.render.gate import GateAnswer
from mlflow_doctor.render.plotter import comparison_plots
from mlflow_doctor.render.report_view import view_of
from mlflow_doctor.render.wording import describe_parting

LOCAL_UI = "http://127.0.0.1:5000"
"""Where `mlflow ui` listens by default."""

# These keep the page under 500 KB whatever was logged.
_MOST_ROWS = 150
_LONGEST_CELL = 200

Errors = Sequence[Mapping[str, str]]
"""The `source` and the `error` of each input that could not be read."""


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
    environment.filters.update(moment=moment)
    environment.globals.update(
        version=__version__,
        labels=LABELS,
        verdicts=VERDICTS,
        most_rows=_MOST_ROWS,
        describe_parting=describe_parting,
        comparison_plots=comparison_plots,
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


def page(*reports: Report, errors: Errors = (), files: Sequence[GivenFile] = (), gate: GateAnswer | None = None) -> str:
    """Return one page for the reports, the worst first. `files` says what became of each file that was given."""
    worst_first = sorted(reports, key=lambda report: LABELS.index(report.label))
    fates = Counter(file.fate for file in files)
    template = _templates().get_template("report.html")
    return template.render(
        views=[view_of(report) for report in worst_first],
        went_wrong=sum(report.label in WENT_WRONG for report in reports),
        heading=heading_of(Counter(report.label for report in reports)),
        gate=gate,
        errors=errors,
        files=sorted(files, key=lambda file: list(Fate).index(file.fate)),
        tally=", ".join(f"{fates[fate]:,} {fate.value}" for fate in Fate if fates[fate]),
    )


def comparison_page(comparison: Comparison, note: str) -> str:
    return _templates().get_template("comparison.html").render(comparison=comparison, note=note)


def notebook_frame(report: Report) -> str:
    """Return the report's page in a frame, so that its styles and the notebook's leave each other alone."""
    style = "width:100%;height:640px;border:0;resize:vertical"
    source = html.escape(page(report))
    return f'<iframe sandbox title="mlflow-doctor report" style="{style}" srcdoc="{source}"></iframe>'


def overview_page(overview: Overview, title: str, ui_url: str | None, errors: Errors = ()) -> str:
    """Return the page of a scan. Its runs link to `ui_url`, or else to their own store, or else to a local UI."""

    def link(run: Outcome) -> str:
        if ui_url is None and run.url:
            return run.url
        base = (ui_url or LOCAL_UI).rstrip("/")
        return f"{base}/#/experiments/{run.experiment_id}/runs/{run.trial.run_id}"

    template = _templates().get_template("overview.html")
    return template.render(
        overview=overview, title=title, heading=heading_of(overview.labels), link=link, errors=errors
    )


def heading_of(labels: Counter[str]) -> str:
    """Return the heading of a page of runs, from how many have each label. Unchecked is not healthy here either."""
    total = labels.total()
    went_wrong = sum(labels[label] for label in WENT_WRONG)
    unknown = labels["unknown"]
    if went_wrong == total:
        return f"{_all_of(total).capitalize()} went wrong"
    if went_wrong:
        return f"{went_wrong:,} of {total:,} runs went wrong"
    if unknown == total:
        return f"{_all_of(total).capitalize()} went unchecked"
    if unknown:
        return f"No problem found, but {unknown:,} of {total:,} runs went unchecked"
    return f"No problem found in {_any_of(total)}"


def _all_of(count: int) -> str:
    return {1: "the run", 2: "both runs"}.get(count, f"all {count:,} runs")


def _any_of(count: int) -> str:
    return {1: "the run", 2: "either run"}.get(count, f"any of the {count:,} runs")
