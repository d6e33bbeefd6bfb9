"""Reports and comparisons, for the command line."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from mlflow_doctor.core.comparison import VERDICTS, Comparison, Difference, Measure
from mlflow_doctor.core.report import Report
from mlflow_doctor.core.section import Section
from mlflow_doctor.core.text import counted, printable
from mlflow_doctor.render import metrics
from mlflow_doctor.render.console import Style, describe_all, score_of
from mlflow_doctor.render.results import title_of
from mlflow_doctor.render.wording import alarms_of, describe_parting, notes_of, remarks_on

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
_FEW_METRICS = 3
_MOST_METRICS = 50
_MOST_REMARKS = 3
_FEW_DIFFERENCES = 5
_PIPED_WIDTH = 240


def make_console() -> Console:
    """Return a console with markup off, so that users' text stays text. Piped output is not squeezed to 80 columns."""
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = max(console.width, _PIPED_WIDTH)
    return console


def table(*columns: str) -> Table:
    """Return an empty table without lines. A column whose heading begins with `>` is aligned to the right."""
    made = Table(box=None, pad_edge=False, header_style="dim")
    for column in columns:
        if column.startswith(">"):
            made.add_column(column.lstrip(">"), justify="right", overflow="fold")
        else:
            made.add_column(column, justify="left", overflow="fold")
    return made


def print_report(console: Console, report: Report, is_verbose: bool = False) -> None:
    """Print the verdict on a run or a log, and then what is wrong with it."""
    _print_heading(console, report)
    _print_findings(console, report, Style(color=True, is_verbose=is_verbose))
    if report.comparison:
        print_comparison(console, report.comparison, is_verbose=is_verbose)
    if is_verbose:
        _print_sections(console, report)
    if report.metrics and (is_verbose or not report.is_healthy):
        console.print(_metrics_table(report, is_verbose, with_curves=console.encoding.startswith("utf")))
    _print_footnotes(console, report, is_verbose)


def print_script_report(console: Console, report: Report, is_verbose: bool = False, facts: Sequence[str] = ()) -> None:
    """Print the findings on a script that has just run, each at its line, and end on the verdict and the `facts`."""
    _print_findings(console, report, Style(color=True, is_verbose=is_verbose, shows_source=True))
    if is_verbose:
        _print_sections(console, report)
    gist = report.summary
    if report.flagged_rules:
        gist = counted(len(alarms_of(report)), "finding")
    verdict = (report.label.upper(), STATUS_STYLES[report.label])
    console.print(Text.assemble(verdict, "  ", printable(gist)), soft_wrap=True)
    for line in facts:
        console.print(printable(line), soft_wrap=True)
    _print_footnotes(console, report, is_verbose)


def _print_heading(console: Console, report: Report) -> None:
    title = printable(title_of(report))
    separator = ": " if title else ""
    verdict = (report.label.upper(), STATUS_STYLES[report.label])
    console.print(Text.assemble((title, "bold"), separator, verdict, score_of(report)), soft_wrap=True)
    if not report.flagged_rules:
        console.print(printable(report.summary), soft_wrap=True)
    elif report.as_of:
        console.print(f"Still going, as of {report.as_of}", soft_wrap=True)
    if report.sweep:
        for text in report.sweep["ranges"]:
            console.print(printable(f"{text}."), soft_wrap=True)
    if report.stopped:
        stop = f"Stopped early by {report.stopped['rule']}."
        last_good_step = report.stopped.get("last_good_step")
        if last_good_step is not None:
            stop += f" Last good step: {last_good_step}."
        console.print(printable(stop))


def _print_findings(console: Console, report: Report, style: Style) -> None:
    findings = describe_all(report, style)
    if findings:
        console.print(Text.from_ansi(findings), soft_wrap=True)
        console.print()


def _print_sections(console: Console, report: Report) -> None:
    for section in report.sections:
        for rows in (_facts_table(section), _section_table(section)):
            if rows.row_count:
                console.print(rows)
                console.print()


def _facts_table(section: Section) -> Table:
    facts = table(printable(section.title), "")
    for label, share in section.shares.items():
        facts.add_row(printable(label), f"{share:.0%}")
    for label, fact in section.facts.items():
        facts.add_row(printable(label), printable(fact))
    return facts


def _section_table(section: Section) -> Table:
    if not section.table:
        return table()
    headings, *body = section.table
    rows = table(*map(printable, headings))
    for cells in body:
        rows.add_row(*map(printable, cells))
    return rows


def _metrics_table(report: Report, is_verbose: bool, with_curves: bool) -> Table:
    most = _MOST_METRICS if is_verbose else _FEW_METRICS
    all_rows = metrics.metric_rows(report, with_curves)
    rows = table(*metrics.HEADINGS)
    for cells in all_rows[:most]:
        rows.add_row(*cells)
    if is_verbose and len(all_rows) > most:
        rows.add_row(f"and {len(all_rows) - most:,} more")
    return rows


def _print_footnotes(console: Console, report: Report, is_verbose: bool) -> None:
    if is_verbose:
        lines = list(_all_checks(report))
    else:
        lines = remarks_on(report)
    if not is_verbose and len(lines) > _MOST_REMARKS:
        kept = lines[: _MOST_REMARKS - 1]
        lines = [*kept, f"--verbose shows {len(lines) - len(kept):,} more remarks."]
    for line in lines:
        console.print(printable(line), style="dim", soft_wrap=True)


def _all_checks(report: Report) -> Iterator[str]:
    for note in notes_of(report):
        yield f"Note: {note}"
    if report.passed:
        yield f"Passed: {', '.join(report.passed)}"
    by_reason = defaultdict(list)
    for skip in report.skipped:
        by_reason[skip.reason].append(skip.rule)
    for reason, rules in by_reason.items():
        yield f"Not checked: {', '.join(rules)} ({reason})"


def print_comparison(console: Console, comparison: Comparison, note: str = "", is_verbose: bool = False) -> None:
    """Print the verdict on a run beside its baseline, their results, and what differs between them."""
    verdict = (VERDICTS[comparison.verdict].upper(), STATUS_STYLES[comparison.verdict])
    console.print(Text.assemble(verdict, "  ", (printable(comparison.summary), "bold")), soft_wrap=True)
    remarks = " ".join(filter(None, (describe_parting(comparison), note)))
    if remarks:
        console.print(printable(remarks), soft_wrap=True)
    if is_verbose:
        measures = comparison.measures
        differences = comparison.differences
    else:
        measures = [each for each in comparison.measures if each.verdict != "same"][:_FEW_METRICS]
        differences = comparison.differences[:_FEW_DIFFERENCES]

    if measures:
        console.print(_results_table(comparison, measures))
    if differences:
        console.print(_differences_table(comparison, differences))
    else:
        console.print(comparison.without_cause)
    left_out = len(comparison.differences) - len(differences)
    if left_out:
        console.print(f"and {left_out:,} less likely. --verbose lists all.", style="dim")
    if comparison.harmless:
        console.print(printable(comparison.about_harmless), style="dim", soft_wrap=True)
    if comparison.next_step and comparison.verdict != "same":
        console.print(printable(comparison.next_step.advice), soft_wrap=True)
        console.print(f"  {printable(comparison.next_step.command)}", style="bold", soft_wrap=True)


def _results_table(comparison: Comparison, measures: Sequence[Measure]) -> Table:
    run = printable(comparison.run)
    baseline = printable(comparison.baseline)
    results = table("result", "", f">{run}", f">{baseline}", ">noise", "taken as")
    for measure in measures:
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


def _differences_table(comparison: Comparison, shown: Sequence[Difference]) -> Table:
    differences = table("differs in", "", "", "")
    differences.columns[2].header = printable(comparison.run)
    differences.columns[3].header = printable(comparison.baseline)
    for each in shown:
        differences.add_row(each.kind, printable(each.name), printable(each.value), printable(each.baseline))
    return differences
