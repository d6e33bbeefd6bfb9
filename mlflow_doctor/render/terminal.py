"""Whole reports and tables of runs, for the command line."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import compress

import numpy as np
from rich.console import Console
from rich.table import Table
from rich.text import Text

from mlflow_doctor.analysis.overview import Overview
from mlflow_doctor.core.comparison import VERDICTS, Comparison
from mlflow_doctor.core.evidence.data import Data
from mlflow_doctor.core.evidence.experiments import TrainingCost
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.evidence.machine import Machine, Usage
from mlflow_doctor.core.evidence.process import Activity, Ending
from mlflow_doctor.core.evidence.references import References
from mlflow_doctor.core.report import LABELS, Report
from mlflow_doctor.core.series import Series
from mlflow_doctor.core.text import counted, duration, number, printable
from mlflow_doctor.render.console import describe_all, score_of
from mlflow_doctor.render.wording import describe_parting, describe_ranking, notes_of

STATUS_STYLES = {
    "critical": "bold red", "warning": "bold yellow", "healthy": "bold green", "unknown": "dim",
    "failed": "bold red", "killed": "bold yellow", "pruned": "dim", "sweep": "bold",
    "worse": "bold yellow", "better": "bold green", "same": "bold",
}  # fmt: skip
_BARS = "▁▂▃▄▅▆▇█"
_FOLDED = (Machine, Usage, Data, LoopCounts, References, Ending, Activity, TrainingCost)
"""The rules that only lack one of these share a line, since most runs lack some."""
_MOST_METRICS = _MOST_DIFFERENCES = 15


def make_console() -> Console:
    """With markup off, so that users' text stays text. Piped output is not squeezed into 80 columns."""
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = max(console.width, 240)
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
    """With `checks`, the rules that passed are named, and so is every skip and every fact."""
    title = printable(" ".join(dict.fromkeys(filter(None, (report.name, report.source)))))
    verdict = (report.label.upper(), STATUS_STYLES[report.label])
    console.print(Text.assemble((title, "bold"), ": " if title else "", verdict, score_of(report)), soft_wrap=True)
    if not report.flagged_rules:
        console.print(printable(report.summary), soft_wrap=True)
    for text in report.sweep["ranges"] if report.sweep else ():
        console.print(printable(f"{text}."), soft_wrap=True)
    if report.stopped:
        good = report.stopped.get("last_good_step")
        stop = f"Stopped early by {report.stopped['rule']}." + ("" if good is None else f" Last good step: {good}.")
        console.print(printable(stop))
    if report.diagnoses:
        console.print()
        console.print(Text.from_ansi(describe_all(report, color=True)), soft_wrap=True)
    if report.comparison:
        console.print()
        print_comparison(console, report.comparison)
    for section in report.sections if checks else ():
        facts = table(printable(section.title), "")
        for label, share in section.shares.items():
            facts.add_row(printable(label), f"{share:.0%}")
        for label, fact in section.facts.items():
            facts.add_row(printable(label), printable(fact))
        console.print()
        console.print(facts)
    if report.metrics:
        console.print()
        console.print(_metrics_table(report, bars=console.encoding.startswith("utf")))
    console.print()
    for line in () if report.label == "sweep" else _footnotes(report, checks):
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
    yield from (f"Note: {note}" for note in notes_of(report))
    yield f"Passed: {', '.join(report.passed) if checks and report.passed else counted(len(report.passed), 'check')}"
    by_reason = defaultdict(list)
    for skip in report.skipped:
        by_reason[skip.reason].append(skip.rule)
    unobserved = [] if checks else [each.when_missing for each in _FOLDED if each.when_missing in by_reason]
    for reason, rules in by_reason.items():
        if reason not in unobserved:
            yield f"Not checked: {', '.join(rules)} ({reason})"
    if unobserved:
        count = sum(len(by_reason[reason]) for reason in unobserved)
        yield f"Not checked: {counted(count, 'rule')} that need the machine, the data, the loop or a reference"


def print_comparison(console: Console, comparison: Comparison, note: str = "") -> None:
    verdict = VERDICTS[comparison.verdict].upper(), STATUS_STYLES[comparison.verdict]
    console.print(Text.assemble(verdict, "  ", (printable(comparison.summary), "bold")), soft_wrap=True)
    if remarks := " ".join(filter(None, (describe_parting(comparison), note))):
        console.print(printable(remarks), soft_wrap=True)
    names = printable(comparison.run), printable(comparison.baseline)
    results = table("result", "", f">{names[0]}", f">{names[1]}", ">noise", "taken as")
    for each in comparison.measures:
        word = Text(VERDICTS[each.verdict], STATUS_STYLES[each.verdict] if each.verdict != "same" else "")
        values = map(each.shown, (each.value, each.baseline, each.tolerance))
        results.add_row(printable(each.name), word, *values, each.basis)
    differences = table("differs in", "", "", "")
    differences.columns[2].header, differences.columns[3].header = names
    for one in comparison.differences[:_MOST_DIFFERENCES]:
        differences.add_row(one.kind, *map(printable, (one.name, one.value, one.baseline)))
    for rows in (results, differences):
        if rows.row_count:
            console.print()
            console.print(rows)
    if not comparison.differences:
        console.print(f"\n{comparison.without_cause}")
    elif (more := len(comparison.differences) - _MOST_DIFFERENCES) > 0:
        console.print(f"and {more:,} less likely. --format json lists all.", style="dim")
    if comparison.harmless:
        console.print(printable(comparison.about_harmless), style="dim", soft_wrap=True)
    if comparison.next_step:
        console.print(f"\n{printable(comparison.next_step.advice)}", soft_wrap=True)
        console.print(f"  {printable(comparison.next_step.command)}", style="bold", soft_wrap=True)


def print_overview(console: Console, overview: Overview, unread: int = 0) -> None:
    """The runs, worst first, and then what they say together."""
    total, rows = overview.statuses.total(), overview.rows()
    if not total:
        console.print("No run could be read." if unread else "No runs match.")
        return
    wide, ranked = console.width >= 130, any(row.result for row in rows)
    made = table("status", ">score", "run", "id", *["final"] * ranked, "rules", *["summary"] * wide)
    made.columns[0].no_wrap = made.columns[1].no_wrap = made.columns[3].no_wrap = True
    for row in rows:
        run, trial = row.run, row.run.trial
        score = f"{run.score:.2f}" if run.score is not None else ""
        status = run.label + f" ({trial.state})" * (trial.state in ("failed", "killed") and bool(run.rules))
        cells = [score, "  " * row.depth + trial.name, trial.run_id if wide else trial.run_id[:8]]
        cells += (
            [row.result + f" ({row.standing})" * bool(row.standing)] * ranked
            + [", ".join(run.rules)]
            + [run.summary] * wide
        )
        made.add_row(Text(status, STATUS_STYLES[run.label]), *map(printable, cells))
    console.print(made)
    if total > len(rows):
        console.print(f"and {total - len(rows):,} more, none worse. --format json lists all.", style="dim")
    counts = ", ".join(f"{overview.labels[label]:,} {label}" for label in LABELS if overview.labels[label])
    console.print(f"\n{counted(total, 'run')}: {counts}" + f"; {counted(unread, 'error')}" * bool(unread), style="bold")
    lines = [f"By rule: {', '.join(f'{rule} {count:,}' for rule, count in overview.rules.most_common())}"]
    lines += [f"{duration(overview.doomed_seconds)} spent on {counted(overview.doomed_runs, 'run')} already doomed"]
    lines += [f"Time lost: {', '.join(f'{rule} {duration(lost)}' for rule, lost in overview.time_lost())}"]
    lines = [
        *compress(lines, (overview.rules, overview.doomed_runs, overview.lost_seconds)),
        *map(str, overview.patterns()),
    ]
    for group in overview.rankings():
        lines += [describe_ranking(group), *(f"  {text}" for text in group.sweep.ranges)]
    for line in lines:
        console.print(printable(line), soft_wrap=True)


def print_checklist(console: Console, report: Report) -> None:
    """The findings of `check`, and then its first two sections, so that the checklist stays on the screen."""
    checklist, cost = report.sections[:2]
    if report.diagnoses:
        console.print(Text.from_ansi(describe_all(report, color=True)), soft_wrap=True)
        console.print()
    shown = {rule for _, rule, _ in checklist.table}
    others = replace(report, skipped=[skip for skip in report.skipped if skip.rule not in shown])
    for line in _footnotes(others, checks=True):
        console.print(printable(line), style="dim", soft_wrap=True)
    rows, facts = table(*checklist.table[0]), table(cost.title, "")
    rows.columns[0].no_wrap = rows.columns[1].no_wrap = True
    for result, *cells in checklist.table[1:]:
        style = {"failed": "bold red", "passed": "green"}.get(result, "dim")
        rows.add_row(Text(result, style), *map(printable, cells))
    for label, fact in cost.facts.items():
        facts.add_row(label, printable(fact))
    verdict = Text.assemble((report.label.upper(), STATUS_STYLES[report.label]), "  ", printable(report.summary))
    console.print("", rows, "", facts, "", verdict, sep="\n")
