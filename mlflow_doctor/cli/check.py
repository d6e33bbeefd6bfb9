"""`mlflow-doctor check`."""

from __future__ import annotations

import shlex
from dataclasses import replace
from typing import Any

import click

from mlflow_doctor.cli.launching import SECONDS, launch_options, progress, report_trouble, words_of
from mlflow_doctor.cli.options import output_options, settings_options
from mlflow_doctor.cli.output import Output
from mlflow_doctor.core.config import Config
from mlflow_doctor.dry_run.check.verdict import Effort, run_check
from mlflow_doctor.dry_run.launch import Launch
from mlflow_doctor.engine.preflight import inspect_data
from mlflow_doctor.render.checklist import check_in_brief


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--steps",
    type=click.IntRange(1),
    metavar="N",
    help="Optimizer steps to watch. Default: 50; 12 if slow; past the first epoch if quick.",
)
@click.option(
    "--budget", type=SECONDS, metavar="SECONDS", help="For experiments. Default: 30, or up to 300 if a step is slow."
)
@click.option("--resume", is_flag=True, help="Also stop the script at its first checkpoint, resume it, and compare.")
@click.option(
    "--resume-with",
    metavar='"ARGUMENTS"',
    help="The same, with these added to resume. {checkpoint} and {folder} stand for the checkpoint and its folder.",
)
@click.option("--log", is_flag=True, help="Let the script log to its own MLflow store and to W&B.")
@click.option("--dataset", multiple=True, metavar="PATH", help="Also check this dataset, as preflight does.")
@click.option("--eval-dataset", multiple=True, metavar="PATH", help="Look for its rows in the dataset.")
@launch_options
@settings_options
@output_options
def check(
    launch: Launch,
    steps: int | None,
    budget: float | None,
    resume: bool,
    resume_with: str | None,
    dataset: tuple[str, ...],
    eval_dataset: tuple[str, ...],
    settings: dict[str, Any],
    output: Output,
) -> None:
    """Run a training script's first steps, experiment on its model, and end it. No file is changed."""
    config = Config.load(settings)
    data = inspect_data(dataset or None, eval_dataset or None, None, ())
    resume_arguments: list[str] | None = [] if resume else None
    if resume_with is not None:
        resume_arguments = words_of(resume_with, "--resume-with")
    with progress("Checking") as show:
        report, trouble = run_check(launch, Effort(steps, budget, resume_arguments), config, data, show)
    if report:
        if trouble:
            report = replace(report, judged=False, why_unjudged=trouble.summary)
        output.show_script(report, [] if output.verbose else check_in_brief(report))
    if trouble:
        report_trouble(output, shlex.join(launch.command), trouble)
    output.finish()
