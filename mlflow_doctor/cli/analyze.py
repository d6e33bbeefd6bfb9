"""`mlflow-doctor analyze`."""

from pathlib import Path
from typing import Any

import click

from mlflow_doctor.cli.options import output_options, settings_options
from mlflow_doctor.cli.output import Output
from mlflow_doctor.core.collector import RunContext
from mlflow_doctor.core.config import Config
from mlflow_doctor.core.errors import DoctorError
from mlflow_doctor.engine.files import judge_file, logs_in, reference_collectors
from mlflow_doctor.engine.ruleset import RuleSet


@click.command()
@click.argument("paths", nargs=-1, required=True, metavar="PATH...")
@settings_options
@output_options
def analyze(paths: tuple[str, ...], settings: dict[str, Any], output: Output) -> None:
    """Diagnose log files: CSV, JSON Lines, trainer_state.json, TensorBoard, W&B, or folders of these."""
    rules = RuleSet(Config.load(settings))
    references = reference_collectors(RunContext("", rules.config))
    for typed in paths:
        try:
            logs = logs_in(Path(typed))
        except DoctorError as error:
            output.error(typed, str(error))
            continue
        for log in logs:
            source = typed if len(logs) == 1 else str(log)
            try:
                output.show(judge_file(log, source, rules, references))
            except DoctorError as error:
                output.error(source, str(error))
    output.finish()
