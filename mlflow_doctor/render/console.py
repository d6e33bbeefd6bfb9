"""Diagnoses as text. This needs no library, because it runs inside people's training."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from typing import TextIO

from mlflow_doctor.core.diagnosis import Diagnosis, Severity
from mlflow_doctor.core.report import Report
from mlflow_doctor.core.signals import ignoring
from mlflow_doctor.core.text import printable

_COLOURS = {Severity.CRITICAL: "1;31", Severity.WARNING: "1;33", Severity.INFO: "1;36"}
_BOLD, _DIM = "1", "2"


@dataclass
class ConsoleReporter:
    """Prints a diagnosis. By default it goes to stderr, in colour if that is a terminal and `NO_COLOR` is unset."""

    color: bool | None = None
    stream: TextIO | None = None

    def __call__(self, diagnosis: Diagnosis, run_name: str = "") -> None:
        stream = self.stream or sys.stderr
        with ignoring(OSError, ValueError, AttributeError):  # The stream may be closed or missing.
            color = stream.isatty() and not os.environ.get("NO_COLOR") if self.color is None else self.color
            where = f" [{printable(run_name)}]" if run_name else ""
            text = describe(diagnosis, color, prefix=f"mlflow-doctor{where}: ", brief=True)
            # The blank line first steps off a progress bar. One write keeps threads from interleaving.
            stream.write(f"\n{text}\n")
            stream.flush()


def paint(text: str, style: str, color: bool) -> str:
    return f"\x1b[{style}m{text}\x1b[0m" if color else text


def describe(found: Diagnosis, color: bool = False, prefix: str = "", brief: bool = False) -> str:
    when = "" if found.step is None else f" at step {found.step}"
    times = f", {found.count} times" if found.count > 1 and found.step is not None else ""
    title = paint(f"{found.severity.value.upper()} {printable(found.rule)}", _COLOURS[found.severity], color)
    lines = [f"{prefix}{title}{when} " + paint(f"(confidence {found.confidence:.0%}{times})", _DIM, color)]
    lines.append("  " + paint(printable(found.problem), _BOLD, color))
    if found.location:
        lines.append("  " + paint("at       ", _DIM, color) + printable(found.location))
    rows = [("why", printable(found.explanation))] if found.explanation and not brief else []
    rows += [("cause", f"probably {printable(found.explained_by)}")] if found.explained_by else []
    most = 1 if brief and found.explained_by else None  # Its cause has already been printed in full.
    for item in found.evidence[:most]:
        # Joined first, a column named `token` and what was seen of it would pass for a name and its secret.
        rows.append(("evidence", f"{printable(item.metric)}: {printable(item.observation)}"))
    rows += [("try", printable(suggestion)) for suggestion in found.suggestions[:most]]
    # Lines are not wrapped here, so that a suggested command can be copied whole.
    lines += ["  " + paint(f"{label:<9}", _DIM, color) + text for label, text in rows]
    return "\n".join(lines)


def describe_all(report: Report, color: bool = False) -> str:
    """Each cause in full, with its symptoms folded under it."""
    blocks = []
    for cause in report.causes:
        symptoms = [f"  {paint('led to   ', _DIM, color)}{printable(str(each))}" for each in report.symptoms_of(cause)]
        blocks.append("\n".join([describe(cause, color), *symptoms]))
    return "\n\n".join(blocks)


def score_of(report: Report) -> str:
    """Return what follows the status, such as " (score 0.80)", or nothing if the run has no score."""
    if report.health_score is None:
        return ""
    return f" (score {report.health_score:.2f})"


def plain_summary(report: Report) -> str:
    verdict = f"{report.label.upper()}{score_of(report)}: {printable(report.summary)}"
    return "\n\n".join(filter(None, (verdict, describe_all(report))))
