"""Whole reports and tables of runs, for the command line."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from rich.console import Console
from rich.table import Table
from rich.text import Text

from mlflow_doctor.analysis.overview import Overview, Row
from mlflow_doctor.core.comparison import VERDICTS, Comparison
from mlflow_doctor.core.evidence.data import Data
from mlflow_doctor.core.evidence.experiments import TrainingCost
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.evidence.machine import Machine, Usage
from mlflow_doctor.core.evidence.process import Activity, Ending
from mlflow_doctor.core.evidence.references import References
from mlflow_doctor.core.report import LABELS, Report
from mlflow_doctor.core.section import Section
from mlflow_doctor.core.series import Series
from mlflow_doctor.core.text import counted, duration, number, printable
from mlflow_doctor.render.console import describe_all, score_of
from mlflow_doctor.render.wording import describe_parting, describe_ranking, notes_of

STATUS_STYLES = {
    "critical": "bold red",
    "warning": "bold yellow",
    "healthy": "bold green",
    "unknown": "dim",
    "failed": "bold red",
    "killed": "bold yellow",
    "pruned": "dim",
    "sweep": "bold",
    "worse": "bold yellow",
    "better": "bold green",
    "same": "bold",
}
_RESULT_STYLES = {"failed": "bold red", "passed": "green"}
_BARS = "▁▂▃▄▅▆▇█"
_LOG_RATIO = 30
"""A sparkline whose highest bar is more than this many times its lowest gets a log scale."""
_FOLDED = (Machine, Usage, Data, LoopCounts, References, Ending, Activity, TrainingCost)
"""The rules that only lack one of these share a line, since most runs lack some."""
_MOST_METRICS = 15
_MOST_DIFFERENCES = 15
_PIPED_WIDTH = 240
_WIDE = 130
"""With this many columns, a table of runs has room for whole ids and for summaries."""
_SHORT_ID = 8


def make_console() -> Console:
    """Return a console with markup off, so that users' text stays text. Piped output is not squeezed to 80 columns."""
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = max(console.width, _PIPED_WIDTH)
    return console


def sparkline(series: Series, width: int = 32) -> str:
    """Return one bar for each stretch of the series, at its highest point, and `!` where it is not finite."""
    edges = np.unique(np.linspace(0, len(series), width, endpoint=False).astype(int))
    with np.errstate(all="ignore"):
        peaks = np.maximum.reduceat(np.where(np.isfinite(series.values), series.values, np.nan), edges)
        finite = peaks[np.isfinite(peaks)]
        if not len(finite):
            return "!" * len(peaks)
        if finite.min() > 0 and finite.max() > _LOG_RATIO * finite.min():
            peaks = np.log(peaks)
            finite = np.log(finite)
        # Everything is halved, so that the distance between two huge values is still finite.
        low = finite.min() / 2
        span = np.ptp(finite / 2) or 1.0
        return "".join(_bar((peak / 2 - low) / span) for peak in peaks)


def _bar(height: float) -> str:
    if math.isnan(height):
        return "!"
    return _BARS[round(height * (len(_BARS) - 1))]


def table(*columns: str) -> Table:
    """Return an empty table without lines. A column whose heading begins with `>` is aligned to the right."""
    made = Table(box=None, pad_edge=False, header_style="dim")
    for column in columns:
        if column.startswith(">"):
            made.add_column(column.lstrip(">"), justify="right", overflow="fold")
        else:
            made.add_column(column, justify="left", overflow="fold")
    return made


def print_report(console: Console, report: Report, checks: bool = False) -> None:
    """Print a whole report. With `checks`, the rules that passed are named, and so is every skip and every fact."""
    _print_verdict(console, report)
    if report.diagnoses:
        console.print()
        _print_diagnoses(console, report)
    if report.comparison:
        console.print()
        print_comparison(console, report.comparison)
    if checks:
        for section in report.sections:
            console.print()
            console.print(_facts_table(section))
    if report.metrics:
        console.print()
        console.print(_metrics_table(report, bars=console.encoding.startswith("utf")))
    console.print()
    if report.label != "sweep":
        _print_footnotes(console, report, checks)
    console.print()


def _print_verdict(console: Console, report: Report) -> None:
    names = dict.fromkeys(filter(None, (report.name, report.source)))
    title = printable(" ".join(names))
    separator = ": " if title else ""
    verdict = (report.label.upper(), STATUS_STYLES[report.label])
    console.print(Text.assemble((title, "bold"), separator, verdict, score_of(report)), soft_wrap=True)
    if not report.flagged_rules:
        console.print(printable(report.summary), soft_wrap=True)
    if report.sweep:
        for text in report.sweep["ranges"]:
            console.print(printable(f"{text}."), soft_wrap=True)
    if report.stopped:
        stop = f"Stopped early by {report.stopped['rule']}."
        last_good_step = report.stopped.get("last_good_step")
        if last_good_step is not None:
            stop += f" Last good step: {last_good_step}."
        console.print(printable(stop))


def _print_diagnoses(console: Console, report: Report) -> None:
    console.print(Text.from_ansi(describe_all(report, color=True)), soft_wrap=True)


def _facts_table(section: Section) -> Table:
    facts = table(printable(section.title), "")
    for label, share in section.shares.items():
        facts.add_row(printable(label), f"{share:.0%}")
    for label, fact in section.facts.items():
        facts.add_row(printable(label), printable(fact))
    return facts


def _metrics_table(report: Report, bars: bool) -> Table:
    curves: dict[str, Series] = {}
    if report.run and bars:
        curves = {series.name: series for series in report.run.curves}
    headings = ["metric", "role", ">points", ">min", ">mean", ">max", ">last"]
    if curves:
        headings.append("curve")
    rows = table(*headings)
    names = sorted(report.metrics, key=lambda name: (report.metrics[name].role is None, name not in curves))
    for name in names[:_MOST_METRICS]:
        summary = report.metrics[name]
        cells = [printable(name), summary.role or ""]
        if summary.only_last:
            cells += ["", "", "", ""]
        else:
            cells += [f"{summary.count:,}", number(summary.min), number(summary.mean), number(summary.max)]
        cells.append(number(summary.last))
        if name in curves:
            cells.append(sparkline(curves[name]))
        rows.add_row(*cells)
    if len(names) > _MOST_METRICS:
        rows.add_row(f"and {len(names) - _MOST_METRICS:,} more")
    return rows


def _print_footnotes(console: Console, report: Report, checks: bool) -> None:
    for line in _footnotes(report, checks):
        console.print(printable(line), style="dim", soft_wrap=True)


def _footnotes(report: Report, checks: bool) -> Iterator[str]:
    for note in notes_of(report):
        yield f"Note: {note}"
    if checks and report.passed:
        yield f"Passed: {', '.join(report.passed)}"
    else:
        yield f"Passed: {counted(len(report.passed), 'check')}"

    by_reason = defaultdict(list)
    for skip in report.skipped:
        by_reason[skip.reason].append(skip.rule)
    folded: list[str] = []
    if not checks:
        folded = [record.when_missing for record in _FOLDED if record.when_missing in by_reason]
    for reason, rules in by_reason.items():
        if reason not in folded:
            yield f"Not checked: {', '.join(rules)} ({reason})"
    if folded:
        count = sum(len(by_reason[reason]) for reason in folded)
        yield f"Not checked: {counted(count, 'rule')} that need the machine, the data, the loop or a reference"


def print_comparison(console: Console, comparison: Comparison, note: str = "") -> None:
    """Print the verdict on a run beside its baseline, their results, and what differs between them."""
    verdict = (VERDICTS[comparison.verdict].upper(), STATUS_STYLES[comparison.verdict])
    console.print(Text.assemble(verdict, "  ", (printable(comparison.summary), "bold")), soft_wrap=True)
    remarks = " ".join(filter(None, (describe_parting(comparison), note)))
    if remarks:
        console.print(printable(remarks), soft_wrap=True)
    for rows in (_results_table(comparison), _differences_table(comparison)):
        if rows.row_count:
            console.print()
            console.print(rows)
    left_out = len(comparison.differences) - _MOST_DIFFERENCES
    if not comparison.differences:
        console.print(f"\n{comparison.without_cause}")
    elif left_out > 0:
        console.print(f"and {left_out:,} less likely. --format json lists all.", style="dim")
    if comparison.harmless:
        console.print(printable(comparison.about_harmless), style="dim", soft_wrap=True)
    if comparison.next_step:
        console.print(f"\n{printable(comparison.next_step.advice)}", soft_wrap=True)
        console.print(f"  {printable(comparison.next_step.command)}", style="bold", soft_wrap=True)


def _results_table(comparison: Comparison) -> Table:
    run = printable(comparison.run)
    baseline = printable(comparison.baseline)
    results = table("result", "", f">{run}", f">{baseline}", ">noise", "taken as")
    for measure in comparison.measures:
        style = ""
        if measure.verdict != "same":
            style = STATUS_STYLES[measure.verdict]
        results.add_row(
            printable(measure.name),
            Text(VERDICTS[measure.verdict], style),
            measure.shown(measure.value),
            measure.shown(measure.baseline),
            measure.shown(measure.tolerance),
            measure.basis,
        )
    return results


def _differences_table(comparison: Comparison) -> Table:
    differences = table("differs in", "", "", "")
    differences.columns[2].header = printable(comparison.run)
    differences.columns[3].header = printable(comparison.baseline)
    for each in comparison.differences[:_MOST_DIFFERENCES]:
        differences.add_row(each.kind, printable(each.name), printable(each.value), printable(each.baseline))
    return differences


def print_overview(console: Console, overview: Overview, unread: int = 0) -> None:
    """Print the runs, worst first, and then what they say together."""
    total = overview.statuses.total()
    rows = overview.rows()
    if not total:
        console.print("No run could be read." if unread else "No runs match.")
        return
    console.print(_runs_table(rows, is_wide=console.width >= _WIDE))
    if total > len(rows):
        console.print(f"and {total - len(rows):,} more, none worse. --format json lists all.", style="dim")
    counts = ", ".join(f"{overview.labels[label]:,} {label}" for label in LABELS if overview.labels[label])
    if unread:
        counts += f"; {counted(unread, 'error')}"
    console.print(f"\n{counted(total, 'run')}: {counts}", style="bold")
    for line in _conclusions(overview):
        console.print(printable(line), soft_wrap=True)


def _runs_table(rows: Sequence[Row], is_wide: bool) -> Table:
    is_ranked = any(row.result for row in rows)
    headings = ["status", ">score", "run", "id"]
    if is_ranked:
        headings.append("final")
    headings.append("rules")
    if is_wide:
        headings.append("summary")
    runs = table(*headings)
    for column in runs.columns:
        column.no_wrap = column.header in ("status", "score", "id")
    for row in rows:
        status = row.run.label
        if row.run.rules and row.run.trial.state in ("failed", "killed"):
            status += f" ({row.run.trial.state})"
        cells = _run_cells(row, is_ranked=is_ranked, is_wide=is_wide)
        runs.add_row(Text(status, STATUS_STYLES[row.run.label]), *map(printable, cells))
    return runs


def _run_cells(row: Row, is_ranked: bool, is_wide: bool) -> list[str]:
    """Return the cells that follow a run's status."""
    run = row.run
    score = ""
    if run.score is not None:
        score = f"{run.score:.2f}"
    run_id = run.trial.run_id
    if not is_wide:
        run_id = run_id[:_SHORT_ID]
    cells = [score, "  " * row.depth + run.trial.name, run_id]
    if is_ranked:
        result = row.result
        if row.standing:
            result += f" ({row.standing})"
        cells.append(result)
    cells.append(", ".join(run.rules))
    if is_wide:
        cells.append(run.summary)
    return cells


def _conclusions(overview: Overview) -> list[str]:
    """Return the lines that say what the runs of a scan show together."""
    lines = []
    if overview.rules:
        counts = ", ".join(f"{rule} {count:,}" for rule, count in overview.rules.most_common())
        lines.append(f"By rule: {counts}")
    if overview.doomed_runs:
        doomed = counted(overview.doomed_runs, "run")
        lines.append(f"{duration(overview.doomed_seconds)} spent on {doomed} already doomed")
    if overview.lost_seconds:
        losses = ", ".join(f"{rule} {duration(lost)}" for rule, lost in overview.time_lost())
        lines.append(f"Time lost: {losses}")
    lines += [str(pattern) for pattern in overview.patterns()]
    for group in overview.rankings():
        lines.append(describe_ranking(group))
        lines += [f"  {text}" for text in group.sweep.ranges]
    return lines


def print_checklist(console: Console, report: Report) -> None:
    """Print the findings of `check`, and then its first two sections, so that the checklist stays on the screen."""
    checklist, cost = report.sections[:2]
    if report.diagnoses:
        _print_diagnoses(console, report)
        console.print()
    shown = {rule for _, rule, _ in checklist.table}
    other_skips = [skip for skip in report.skipped if skip.rule not in shown]
    _print_footnotes(console, replace(report, skipped=other_skips), checks=True)
    facts = table(cost.title, "")
    for label, fact in cost.facts.items():
        facts.add_row(label, printable(fact))
    verdict = Text.assemble((report.label.upper(), STATUS_STYLES[report.label]), "  ", printable(report.summary))
    console.print("", _checklist_table(checklist), "", facts, "", verdict, sep="\n")


def _checklist_table(checklist: Section) -> Table:
    rows = table(*checklist.table[0])
    rows.columns[0].no_wrap = True
    rows.columns[1].no_wrap = True
    for result, *cells in checklist.table[1:]:
        rows.add_row(Text(result, _RESULT_STYLES.get(result, "dim")), *map(printable, cells))
    return rows
