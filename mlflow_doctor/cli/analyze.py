"""`mlflow-doctor analyze`."""

import contextlib
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from mlflow_doctor.cli.options import output_options, settings_options
from mlflow_doctor.cli.output import Output
from mlflow_doctor.collect.files import reading
from mlflow_doctor.core.collector import RunContext
from mlflow_doctor.core.config import Config
from mlflow_doctor.core.errors import DoctorError
from mlflow_doctor.engine.files import judge_file, logs_in, reference_collectors
from mlflow_doctor.engine.ruleset import RuleSet

_STANDARD_INPUT = "-"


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
    for typed in paths:
        with _as_path(typed) as (path, name):
            try:
                logs = logs_in(path)
            except DoctorError as error:
                output.error(name, str(error))
                continue
            for log in logs:
                source = name if len(logs) == 1 else str(log)
                try:
                    for report in judge_file(log, source, rules, references):
                        output.show(report)
                except DoctorError as error:
                    message = str(error)
                    if typed == _STANDARD_INPUT:
                        message = message.replace(str(path), name)
                    output.error(source, message)
    output.finish()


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
        yield path, "standard input"
