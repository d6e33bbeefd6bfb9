"""Results as Markdown, for a pull request, a chat or a job's summary. It holds no line of source."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from mlflow_doctor.core.comparison import VERDICTS, Comparison
from mlflow_doctor.core.diagnosis import Diagnosis
from mlflow_doctor.core.text import listed, printable
from mlflow_doctor.render.results import Result, worst_first

_MARKUP = re.compile(r"[\\`*\[\]<>&|~$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
"""Markdown's own characters, an underscore at the edge of a word, and what would make an address a link."""
_MOST_RESULTS = 20
_MOST_ITEMS = 5
"""Of findings, remarks and differences. With the above, this keeps the text within the size of a comment."""


def escape(text: str) -> str:
    """Return the text on one line, with its markup as character references.

    The UI's Markdown does not honour a backslash before every character.
    """
    one_line = printable(" ".join(text.split()))
    return _MARKUP.sub(lambda found: f"&#{ord(found[0])};", one_line)


def results_as_markdown(results: Sequence[Result]) -> str:
    blocks = ["\n".join(_lines_of(result)) for result in worst_first(results)[:_MOST_RESULTS]]
    if len(results) > _MOST_RESULTS:
        blocks.append(f"And {len(results) - _MOST_RESULTS:,} more, none worse.")
    return "\n\n".join(blocks)


def _lines_of(result: Result) -> Iterator[str]:
    yield f"**mlflow-doctor: {result.label}** · {escape(result.title)}"
    yield ""
    if not result.alarms:
        yield escape(result.summary)
    for found in result.alarms[:_MOST_ITEMS]:
        yield from _finding(found)
    if len(result.alarms) > _MOST_ITEMS:
        yield f"- and {len(result.alarms) - _MOST_ITEMS:,} more"
    if result.symptoms:
        rules = list(dict.fromkeys(each.rule for each in result.symptoms))
        yield f"- Symptoms: {escape(listed(rules, _MOST_ITEMS))}"
    for remark in result.remarks[:_MOST_ITEMS]:
        yield f"- {escape(remark)}"


def _finding(found: Diagnosis) -> Iterator[str]:
    heading = f"{found.severity} **{escape(found.rule)}**"
    if found.location:
        heading = f"**{escape(found.location)}**: {heading}"
    if found.step is not None:
        heading += f" at step {found.step}"
    yield f"- {heading}: {escape(found.problem)}"
    if found.suggestions:
        yield f"  - Try: {escape(found.suggestions[0])}"


def comparison_as_markdown(comparison: Comparison) -> str:
    lines = [f"**mlflow-doctor: {VERDICTS[comparison.verdict]}** · {escape(comparison.summary)}", ""]
    lines.append(_row("", comparison.run, comparison.baseline, ""))
    lines.append("| --- | ---: | ---: | --- |")
    for measure in comparison.measures:
        values = map(measure.shown, (measure.value, measure.baseline))
        lines.append(_row(measure.name, *values, VERDICTS[measure.verdict]))
    for each in comparison.differences[:_MOST_ITEMS]:
        lines.append(_row(each.name, each.value, each.baseline, f"{each.kind} differs"))
    if not comparison.differences:
        lines += ["", comparison.without_cause]
    return "\n".join(lines)


def _row(*cells: str) -> str:
    return f"| {' | '.join(map(escape, cells))} |"
