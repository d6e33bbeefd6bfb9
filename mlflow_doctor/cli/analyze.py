"""`mlflow-doctor analyze`."""

import contextlib
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from mlflow_doctor.cli.options import output_options, settings_options
from mlflow_doctor.cli.output import Output
from mlflow_doctor.collect.files import reading
from mlflow_doctor.core.collector import Collector, RunContext
from mlflow_doctor.core.config import Config
from mlflow_doctor.core.errors import DoctorError
from mlflow_doctor.core.given_file import GivenFile
from mlflow_doctor.core.report import Report
from mlflow_doctor.engine.accounting import Reading, account_for
from mlflow_doctor.engine.files import judge_file, logs_in, reference_collectors
from mlflow_doctor.engine.ruleset import RuleSet

_STANDARD_INPUT = "-"
_NAME_OF_INPUT = "standard input"


@click.command()
@click.argument("paths", nargs=-1, required=True, metavar="PATH...")
@settings_options
@output_options
def analyze(paths: tuple[str, ...], settings: dict[str, Any], output: Output) -> None:
    """Diagnose logs: console output, CSV, JSON Lines, trainer_state.json, TensorBoard, W&B, or folders of these.

    A PATH of - is standard input.
    """
    rules = RuleSet(Config.load(settings))
    references = reference_collectors(RunContext("", rules.config))
    reports: list[Report] = []
    files: list[GivenFile] = []
    for typed in paths:
        with _as_path(typed) as (path, name):
            readings = []
            for each in _read(path, name, rules, references):
                for report in each.reports:
                    output.show(report)
                if each.error:
                    output.error(each.source, _message(each.error, path, name))
                if output.html:  # Without a page, no run is kept in memory.
                    readings.append(each)
                    reports += each.reports
            if output.html:
                files += account_for(path, name, readings)

    page = None
    if output.html:
        from mlflow_doctor.render import html

        page = html.page(*reports, errors=output.errors, files=files)
    output.finish(page)


def _read(path: Path, name: str, rules: RuleSet, references: Sequence[Collector]) -> Iterator[Reading]:
    """Judge each log in a file or folder. `name` is what the user calls the path."""
    try:
        logs = logs_in(path)
    except DoctorError as error:
        yield Reading(path, name, error=error)
        return
    for log in logs:
        found = Reading(log, source=name if len(logs) == 1 else str(log))
        try:
            for report in judge_file(log, found.source, rules, references):
                found.reports.append(report)
        except DoctorError as error:
            found.error = error.with_traceback(None)  # Its frames would keep the whole log in memory.
        yield found


def _message(error: DoctorError, path: Path, name: str) -> str:
    if name == _NAME_OF_INPUT:
        return str(error).replace(str(path), name)
    return str(error)


@contextlib.contextmanager
def _as_path(typed: str) -> Iterator[tuple[Path, str]]:
    """Give the path to read, and what to call it. Readers may go over a file twice, so a pipe is saved first."""
    if typed != _STANDARD_INPUT:
        yield Path(typed), typed
        return
    with tempfile.TemporaryDirectory(prefix="mlflow-doctor-") as folder:
        path = Path(folder, "stdin")
        with reading(path), path.open("wb") as file:
            shutil.copyfileobj(sys.stdin.buffer, file)
        yield path, _NAME_OF_INPUT
