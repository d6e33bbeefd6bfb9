"""`mlflow-doctor diff`."""

from __future__ import annotations

import shlex
from dataclasses import replace
from typing import Any

import click

from mlflow_doctor.cli.launching import launch_options, progress, report_trouble, words_of
from mlflow_doctor.cli.options import output_options_failing_on, settings_options
from mlflow_doctor.cli.output import Output
from mlflow_doctor.core.config import Config
from mlflow_doctor.core.evidence.differences import RunComparison
from mlflow_doctor.core.text import counted
from mlflow_doctor.dry_run.diff.comparison import compare_runs
from mlflow_doctor.dry_run.diff.sides import Command, at_commit, commit_of
from mlflow_doctor.dry_run.launch import Launch
from mlflow_doctor.dry_run.trouble import ScriptFailed
from mlflow_doctor.engine.judge import judge_measurements
from mlflow_doctor.engine.ruleset import RuleSet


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
    old = launch
    if baseline is not None:
        old = replace(old, command=words_of(baseline, "--baseline"))
    if against is not None:
        old = at_commit(old, commit_of(against))

    try:
        with progress("Comparing") as show:
            found = compare_runs(
                Command("the baseline", old, show).trace, Command("this run", launch, show).trace, steps
            )
    except ScriptFailed as failure:
        report_trouble(output, failure.command, failure.trouble)
    else:
        report = judge_measurements([found], RuleSet(config), shlex.join(launch.command))
        output.show_script(replace(report, conclusion=_equal_for(found)))
    output.finish()


def _equal_for(found: RunComparison) -> str:
    extent = counted(found.equal_steps, "step")
    if found.evaluations:
        extent += f" and {counted(found.evaluations, 'evaluation')}"
    if found.is_exact:
        return f"Equal for {extent}"
    return f"Equal for {extent}, within rounding"
