"""Whole reports and tables of runs, for the command line."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from itertools import compress

import numpy as np
from rich.console import Console
from rich.table import Table
from rich.text import Text

from mlflow_doctor.core.experiment import Overview
from mlflow_doctor.core.report import STATUSES, Report
from mlflow_doctor.core.run import EVIDENCE_KINDS
from mlflow_doctor.core.series import Series
from mlflow_doctor.core.text import counted, duration, number, printable
from mlflow_doctor.render.console import describe_all

STATUS_STYLES = {"critical": "bold red", "warning": "bold yellow", "healthy": "bold green", "unknown": "dim"}
_BARS = "▁▂▃▄▅▆▇█"
_MOST_METRICS = 15


def make_console() -> Console:
    """With markup off, so that users' text stays text. Piped output is not squeezed into 80 columns."""
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = max(console.width, 160)
    return console


def sparkline(series: Series, width: int = 32) -> str:
    """One bar for each stretch of the series, at its highest point, and `!` where it is not finite."""
    edges = np.unique(np.linspace(0, len(series), width, endpoint=False).astype(int))
    with np.errstate(all="ignore"):
        peaks = np.maximum.reduceat(np.where(np.isfinite(series.values), series.values, np.nan), edges)
        finite = peaks[np.isfinite(peaks)]
        if len(finite) and finite.min() > 0 and finite.max() > 30 * finite.min():
            peaks, finite = np.log(peaks), np.log(finite)
        low, span = (finite.min() / 2, np.ptp(finite / 2) or 1.0) if len(finite) else (0.0, 1.0)
        return "".join("!" if math.isnan(peak) else _BARS[round((peak / 2 - low) / span * 7)] for peak in peaks)


def table(*columns: str) -> Table:
    made = Table(box=None, pad_edge=False, header_style="dim")
    for column in columns:
        made.add_column(column.lstrip(">"), justify="right" if column.startswith(">") else "left", overflow="fold")
    return made


def print_report(console: Console, report: Report, checks: bool = False) -> None:
    """With `checks`, the rules that passed are named, and so is every skip."""
    title = printable(" ".join(dict.fromkeys(filter(None, (report.name, report.source)))))
    score = "" if report.status == "unknown" else f" (score {report.health_score:.2f})"
    verdict = (report.status.upper(), STATUS_STYLES[report.status])
    console.print(Text.assemble((title, "bold"), ": " if title else "", verdict, score), soft_wrap=True)
    if report.stopped:
        good = report.stopped.get("last_good_step")
        stop = f"Stopped early by {report.stopped['rule']}." + ("" if good is None else f" Last good step: {good}.")
        console.print(printable(stop))
    if report.diagnoses:
        console.print()
        console.print(Text.from_ansi(describe_all(report, color=True)), soft_wrap=True)
    if report.metrics:
        console.print()
        console.print(_metrics_table(report, bars=console.encoding.startswith("utf")))
    console.print()
    for line in _footnotes(report, checks):
        console.print(printable(line), style="dim", soft_wrap=True)
    console.print()


def _metrics_table(report: Report, bars: bool) -> Table:
    curves = {series.name: series for series in report.run.curves} if report.run and bars else {}
    rows = table("metric", "role", ">points", ">min", ">mean", ">max", ">last", *["curve"] * bool(curves))
    names = sorted(report.metrics, key=lambda name: (report.metrics[name].role is None, name not in curves))
    for name in names[:_MOST_METRICS]:
        summary = report.metrics[name]
        known = [f"{summary.count:,}", *map(number, (summary.min, summary.mean, summary.max))]
        curve = [sparkline(curves[name])] if name in curves else []
        rows.add_row(
            printable(name),
            summary.role or "",
            *([""] * 4 if summary.only_last else known),
            number(summary.last),
            *curve,
        )
    if len(names) > _MOST_METRICS:
        rows.add_row(f"and {len(names) - _MOST_METRICS:,} more")
    return rows


def _footnotes(report: Report, checks: bool) -> Iterable[str]:
    yield from (f"Note: {note}" for note in report.notes)
    yield f"Passed: {', '.join(report.passed) if checks and report.passed else counted(len(report.passed), 'check')}"
    by_reason = defaultdict(list)
    for skip in report.skipped:
        by_reason[skip.reason].append(skip.rule)
    unobserved = [] if checks else [reason for reason in EVIDENCE_KINDS.values() if reason in by_reason]
    for reason, rules in by_reason.items():
        if reason not in unobserved:
            yield f"Not checked: {', '.join(rules)} ({reason})"
    if unobserved:
        count = sum(len(by_reason[reason]) for reason in unobserved)
        yield f"Not checked: {counted(count, 'rule')} that need the machine, the data, the loop or a reference"


def print_overview(console: Console, overview: Overview) -> None:
    """The runs, worst first, and then what they say together."""
    total, worst = overview.statuses.total(), overview.worst()
    if not total:
        console.print("No runs match.")
        return
    wide = console.width >= 130
    rows = table("status", ">score", "run", "id", "rules", *["summary"] * wide)
    rows.columns[0].no_wrap = rows.columns[1].no_wrap = rows.columns[3].no_wrap = True
    for run in worst:
        score = "" if run.status == "unknown" else f"{run.score:.2f}"
        cells = (score, run.name, run.run_id if wide else run.run_id[:8], ", ".join(run.rules), *[run.summary] * wide)
        rows.add_row(Text(run.status, STATUS_STYLES[run.status]), *map(printable, cells))
    console.print(rows)
    if total > len(worst):
        console.print(f"and {total - len(worst):,} more, none worse. --format json lists all.", style="dim")
    counts = ", ".join(f"{overview.statuses[status]:,} {status}" for status in STATUSES if overview.statuses[status])
    console.print(f"\n{counted(total, 'run')}: {counts}", style="bold")
    lines = [f"By rule: {', '.join(f'{rule} {count:,}' for rule, count in overview.rules.most_common())}"]
    lines += [f"{duration(overview.doomed_seconds)} spent on {counted(overview.doomed_runs, 'run')} already doomed"]
    for line in [*compress(lines, (overview.rules, overview.doomed_runs)), *map(str, overview.patterns())]:
        console.print(printable(line), soft_wrap=True)
