"""Diagnoses as text. This needs no library, because it runs inside people's training."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TextIO

from mlflow_doctor.core.diagnosis import Diagnosis, Severity
from mlflow_doctor.core.report import Report
from mlflow_doctor.core.signals import ignoring
from mlflow_doctor.core.text import printable

_COLOURS = {Severity.CRITICAL: "1;31", Severity.WARNING: "1;33", Severity.INFO: "1;36"}
_BOLD = "1"
_DIM = "2"


@dataclass
class ConsoleReporter:
    """Prints a diagnosis. By default it goes to stderr, in colour if that is a terminal and `NO_COLOR` is unset."""

    color: bool | None = None
    stream: TextIO | None = None

    def __call__(self, diagnosis: Diagnosis, run_name: str = "") -> None:
        stream = self.stream or sys.stderr
        with ignoring(OSError, ValueError, AttributeError):  # The stream may be closed or missing.
            color = self.color
            if color is None:
                color = stream.isatty() and not os.environ.get("NO_COLOR")
            speaker = "mlflow-doctor"
            if run_name:
                speaker += f" [{printable(run_name)}]"
            text = describe(diagnosis, color, prefix=f"{speaker}: ", brief=True)
            # The blank line first steps off a progress bar. One write keeps threads from interleaving.
            stream.write(f"\n{text}\n")
            stream.flush()


def paint(text: str, style: str, color: bool) -> str:
    """Return the text in an ANSI style, or as it is without `color`."""
    if not color:
        return text
    return f"\x1b[{style}m{text}\x1b[0m"


def describe(found: Diagnosis, color: bool = False, prefix: str = "", brief: bool = False) -> str:
    """Return a diagnosis as lines of text. They are not wrapped, so that a suggested command can be copied whole."""
    lines = [
        prefix + _heading(found, color),
        "  " + paint(printable(found.problem), _BOLD, color),
    ]
    lines += [_labelled(label, text, color) for label, text in _details(found, brief)]
    return "\n".join(lines)


def _heading(found: Diagnosis, color: bool) -> str:
    title = paint(f"{found.severity.value.upper()} {printable(found.rule)}", _COLOURS[found.severity], color)
    remark = f"confidence {found.confidence:.0%}"
    if found.step is not None:
        title += f" at step {found.step}"
        if found.count > 1:
            remark += f", {found.count} times"
    return title + " " + paint(f"({remark})", _DIM, color)


def _details(found: Diagnosis, brief: bool) -> Iterator[tuple[str, str]]:
    """Yield the label and the text of each line that follows the problem."""
    if found.location:
        yield "at", printable(found.location)
    if found.explanation and not brief:
        yield "why", printable(found.explanation)
    if found.explained_by:
        yield "cause", f"probably {printable(found.explained_by)}"
    most = None
    if brief and found.explained_by:
        most = 1  # Its cause has already been printed in full.
    for item in found.evidence[:most]:
        # Joined first, a column named `token` and what was seen of it would pass for a name and its secret.
        yield "evidence", f"{printable(item.metric)}: {printable(item.observation)}"
    for suggestion in found.suggestions[:most]:
        yield "try", printable(suggestion)


def _labelled(label: str, text: str, color: bool) -> str:
    return "  " + paint(f"{label:<9}", _DIM, color) + text


def describe_all(report: Report, color: bool = False) -> str:
    """Return each cause in full, with its symptoms folded under it."""
    blocks = []
    for cause in report.causes:
        symptoms = [_labelled("led to", printable(str(symptom)), color) for symptom in report.symptoms_of(cause)]
        blocks.append("\n".join([describe(cause, color), *symptoms]))
    return "\n\n".join(blocks)


def score_of(report: Report) -> str:
    """Return what follows the status, such as " (score 0.80)", or nothing if the run has no score."""
    if report.health_score is None:
        return ""
    return f" (score {report.health_score:.2f})"


def plain_summary(report: Report) -> str:
    """Return the verdict and the diagnoses of a report, without colour."""
    verdict = f"{report.label.upper()}{score_of(report)}: {printable(report.summary)}"
    diagnoses = describe_all(report)
    if not diagnoses:
        return verdict
    return f"{verdict}\n\n{diagnoses}"
