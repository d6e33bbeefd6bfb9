"""Results as the workflow commands of GitHub Actions, which it shows beside the lines of a pull request."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from mlflow_doctor.core.diagnosis import Diagnosis, Severity
from mlflow_doctor.core.text import printable
from mlflow_doctor.render.places import SourceLine
from mlflow_doctor.render.results import Result, worst_first

_MOST_ANNOTATIONS = 20
"""GitHub shows ten errors and ten warnings for a step."""
_MESSAGE_ESCAPES = str.maketrans({"%": "%25", "\n": "%0A"})
_PROPERTY_ESCAPES = str.maketrans({"%": "%25", ":": "%3A", ",": "%2C"})


def workflow_commands(results: Sequence[Result], checkout: Path) -> list[str]:
    """Return a command for each finding and each other failure. Paths are given from the root of the `checkout`."""
    # One run is most likely this checkout's. Among several, any may have a train.py of its own.
    is_one_run = len({result.title for result in results if result.alarms}) == 1
    root = checkout if is_one_run else None
    commands = [command for result in worst_first(results) for command in _annotations_of(result, root)]
    return commands[:_MOST_ANNOTATIONS]


def _annotations_of(result: Result, checkout: Path | None) -> Iterator[str]:
    if result.has_failed and not result.alarms:
        yield _command("error", {"title": f"mlflow-doctor: {result.title}"}, [result.summary])
    for found in result.alarms:
        level = "error" if found.severity is Severity.CRITICAL else "warning"
        properties = {**_place_of(found, checkout), "title": f"{found.rule} in {result.title}"}
        yield _command(level, properties, [found.problem, *found.suggestions[:1]])


def _place_of(found: Diagnosis, checkout: Path | None) -> dict[str, str]:
    line = SourceLine.at(found.location)
    if line is None or checkout is None:
        return {}
    if not os.path.isfile(line.path):
        return {}
    path = Path(line.path).resolve()
    root = checkout.resolve()
    if not path.is_relative_to(root):
        return {}
    return {"file": path.relative_to(root).as_posix(), "line": str(line.number)}


def _command(level: str, properties: dict[str, str], lines: Sequence[str]) -> str:
    pairs = [f"{name}={printable(value).translate(_PROPERTY_ESCAPES)}" for name, value in properties.items()]
    message = "\n".join(map(printable, lines)).translate(_MESSAGE_ESCAPES)
    return f"::{level} {','.join(pairs)}::{message}"
