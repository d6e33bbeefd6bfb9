"""Diagnoses as text. This needs no library, because it runs inside people's training."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TextIO

from mlflow_doctor.core.diagnosis import Diagnosis, Severity
from mlflow_doctor.core.report import Report
from mlflow_doctor.core.signals import ignoring
from mlflow_doctor.core.text import printable
from mlflow_doctor.render.places import SourceLine
from mlflow_doctor.render.wording import alarms_of, in_one_line, remarks_on

_COLOURS = {Severity.CRITICAL: "1;31", Severity.WARNING: "1;33", Severity.INFO: "1;36"}
_BOLD = "1"
_DIM = "2"
_LABEL_WIDTH = 9
_MOST_EVIDENCE = 4
_MOST_FURTHER_LINES = 2
"""Of a traceback, whose end tells most."""
_MOST_SUGGESTIONS = 2
_MOST_SYMPTOMS = 3


@dataclass(frozen=True)
class Style:
    """How a finding is put into text."""

    color: bool = False
    is_verbose: bool = False
    """Whether to give all of its evidence, suggestions and symptoms."""
    shows_source: bool = False
    """Whether the code ran here just now. A stored run's `train.py:11` may be another line by today."""

    def paint(self, text: str, code: str) -> str:
        if not self.color:
            return text
        return f"\x1b[{code}m{text}\x1b[0m"

    def most(self, count: int) -> int | None:
        """Return where to cut a list, which is nowhere if all is wanted."""
        if self.is_verbose:
            return None
        return count


@dataclass
class ConsoleReporter:
    """Prints a diagnosis. By default it goes to stderr, in colour if that is a terminal and `NO_COLOR` is unset."""

    color: bool | None = None
    stream: TextIO | None = None
    shows_source: bool = True

    def __call__(self, diagnosis: Diagnosis, run_name: str = "", more: str = "") -> None:
        """Print the diagnosis, and after it the command `more`, which tells more of its run."""
        stream = self.stream or sys.stderr
        with ignoring(OSError, ValueError, AttributeError):  # The stream may be closed or missing.
            color = self.color
            if color is None:
                color = stream.isatty() and not os.environ.get("NO_COLOR")
            speaker = "mlflow-doctor"
            if run_name:
                speaker += f" [{printable(run_name)}]"
            style = Style(color, shows_source=self.shows_source)
            text = describe(diagnosis, style)
            if more:
                text += "\n" + _labelled("more", printable(more), style)
            # The blank line first steps off a progress bar. One write keeps threads from interleaving.
            stream.write(f"\n{speaker}: {text}\n")
            stream.flush()


def describe(found: Diagnosis, style: Style, symptoms: Sequence[Diagnosis] = ()) -> str:
    """Return a diagnosis as lines of text. They are not wrapped, so that a suggested command can be copied whole."""
    lines = [_heading(found, style)]
    line = SourceLine.at(found.location)
    if line and style.shows_source and line.read():
        lines.append(f"  {style.paint(f'{line.number} |', _DIM)} {line.read()}")
    lines.append("  " + style.paint(printable(found.problem), _BOLD))
    for label, text in [*_details(found, style), *_consequences(symptoms, style)]:
        lines.append(_labelled(label, text, style))
    return "\n".join(lines)


def _labelled(label: str, text: str, style: Style) -> str:
    return "  " + style.paint(label.ljust(_LABEL_WIDTH), _DIM) + text


def _heading(found: Diagnosis, style: Style) -> str:
    heading = style.paint(f"{found.severity.value.upper()} {printable(found.rule)}", _COLOURS[found.severity])
    if found.location:
        heading = f"{style.paint(printable(found.location), _BOLD)}: {heading}"
    remark = f"confidence {found.confidence:.0%}"
    if found.step is not None:
        heading += f" at step {found.step}"
        if found.count > 1:
            remark += f", {found.count} times"
    return heading + " " + style.paint(f"({remark})", _DIM)


def _details(found: Diagnosis, style: Style) -> Iterator[tuple[str, str]]:
    """Yield the label and the text of each line that follows the problem."""
    if found.accepted:
        yield "accepted", printable(found.accepted)
    if found.explained_by:
        yield "cause", f"probably {printable(found.explained_by)}"
        if not style.is_verbose:
            return  # What to change has been said with the cause.
    if found.explanation:
        yield "why", printable(found.explanation)
    for item in found.evidence[: style.most(_MOST_EVIDENCE)]:
        # Joined first, a column named `token` and what was seen of it would pass for a name and its secret.
        first, *others = item.observation.split("\n")
        yield "evidence", f"{printable(item.metric)}: {printable(first)}"
        if not style.is_verbose:
            others = others[-_MOST_FURTHER_LINES:]
        for line in others:
            yield "", printable(line)
    for suggestion in found.suggestions[: style.most(_MOST_SUGGESTIONS)]:
        yield "try", printable(suggestion)


def _consequences(symptoms: Sequence[Diagnosis], style: Style) -> Iterator[tuple[str, str]]:
    worst_first = sorted(symptoms, key=lambda symptom: -symptom.severity.rank)
    shown = worst_first[: style.most(_MOST_SYMPTOMS)]
    for symptom in shown:
        weight = "accepted" if symptom.accepted else symptom.severity
        yield "led to", f"[{weight}] {printable(in_one_line(symptom))}"
    if len(symptoms) > len(shown):
        yield "", f"and {len(symptoms) - len(shown):,} more"


def describe_all(report: Report, style: Style) -> str:
    """Return each cause that needs attention, with its symptoms folded under it."""
    causes = report.causes if style.is_verbose else alarms_of(report)
    return "\n\n".join(describe(cause, style, report.symptoms_of(cause)) for cause in causes)


def score_of(report: Report) -> str:
    """Return what follows the status, such as " (score 0.80)", or nothing if the run has no score."""
    if report.health_score is None:
        return ""
    return f" (score {report.health_score:.2f})"


def plain_summary(report: Report, shows_source: bool = False) -> str:
    """Return the verdict and the diagnoses of a report, without colour."""
    verdict = f"{report.label.upper()}{score_of(report)}: {printable(report.summary)}"
    remarks = "\n".join(map(printable, remarks_on(report)))
    return "\n\n".join(filter(None, [verdict, describe_all(report, Style(shows_source=shows_source)), remarks]))
