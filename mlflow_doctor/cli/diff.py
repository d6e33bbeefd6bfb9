"""`mlflow-doctor diff`."""

from __future__ import annotations

import shlex
from dataclasses import replace
from typing import Any

import click

from mlflow_doctor.cli.launching import launch_options, progress, report_trouble
from mlflow_doctor.cli.options import output_options_failing_on, settings_options
from mlflow_doctor.cli.output import Output
from mlflow_doctor.core.config import Config
from mlflow_doctor.dry_run.diff.comparison import compare_runs
from mlflow_doctor.dry_run.diff.sides import Command, commit_of
from mlflow_doctor.dry_run.diff.verdict import judge_comparison
from mlflow_doctor.dry_run.launch import Launch
from mlflow_doctor.dry_run.trouble import ScriptFailed


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--against", metavar="REVISION", help="Compare with the same command at this git revision.")
@click.option("--baseline", metavar='"COMMAND"', help="Compare with this command, which is split as a shell would.")
@click.option(
    "--steps",
    type=click.IntRange(1),
    metavar="N",
    help="Optimizer steps to compare. Default: 50 or more, or 12 if slow.",
)
@launch_options
@settings_options
@output_options_failing_on("warning")
def diff(
    launch: Launch,
    against: str | None,
    baseline: str | None,
    steps: int | None,
    settings: dict[str, Any],
    output: Output,
) -> None:
    """Say whether a change altered the training, and where the two runs part. No file is changed."""
    if against is None and baseline is None:
        raise click.UsageError('Say what to compare with: --against REVISION, or --baseline "COMMAND".')
    config = Config.load(settings)
    commit = None if against is None else commit_of(against)
    old = launch if baseline is None else replace(launch, command=_words_of(baseline))

    try:
        with progress("Comparing") as show:
            sides = Command("the baseline", old, commit, show), Command("this run", launch, show=show)
            found = compare_runs(sides[0].trace, sides[1].trace, steps)
    except ScriptFailed as failure:
        report_trouble(output, failure.command, failure.trouble)
    else:
        output.show(judge_comparison(found, shlex.join(launch.command), config))
    output.finish()


def _words_of(command: str) -> list[str]:
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--baseline") from error
    if not words:
        raise click.BadParameter("It is empty.", param_hint="--baseline")
    # `env` gives a leading NAME=VALUE the meaning that it has in a shell.
    return ["env", *words] if "=" in words[0] else words
