"""`mlflow-doctor check`."""

from __future__ import annotations

import contextlib
import shlex
import signal
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import click
from rich.console import Console

from mlflow_doctor.check.verdict import Plan, run_check
from mlflow_doctor.cli.options import output_options, settings_options
from mlflow_doctor.cli.output import Output
from mlflow_doctor.core.config import Config
from mlflow_doctor.core.secrets import without_secrets
from mlflow_doctor.engine.preflight import inspect_data
from mlflow_doctor.render.terminal import print_checklist

_SECONDS = click.FloatRange(0, min_open=True)
_SECONDS_BETWEEN_LINES = 5.0


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, metavar="-- COMMAND...")
@click.option(
    "--steps", type=click.IntRange(1), metavar="N", help="Optimizer steps to watch. Default: 50, or down to 12 if slow."
)
@click.option("--timeout", type=_SECONDS, default=Plan.timeout, metavar="SECONDS", help="For it all. Default: 600.")
@click.option("--budget", type=_SECONDS, default=Plan.budget, metavar="SECONDS", help="For experiments. Default: 30.")
@click.option("--log", is_flag=True, help="Let the script log to its own MLflow store and to W&B.")
@click.option("--dataset", multiple=True, metavar="PATH", help="Also check this dataset, as preflight does.")
@click.option("--eval-dataset", multiple=True, metavar="PATH", help="Look for its rows in the dataset.")
@settings_options
@output_options
def check(
    dataset: tuple[str, ...], eval_dataset: tuple[str, ...], settings: dict[str, Any], output: Output, **plan: Any
) -> None:
    """Run a training script's first steps, experiment on its model, and end it."""
    config, data = Config.load(settings), inspect_data(dataset or None, eval_dataset or None, None, ())
    with _progress() as show, _interrupted_by(signal.SIGTERM), _interrupted_by(signal.SIGHUP):
        report, trouble = run_check(Plan(**plan), config, data, show)
    if report:
        if trouble:
            report = replace(report, judged=False, why_unjudged=trouble.partition("\n")[0])
        output.add(report, for_page=True)
        if output.is_text:
            print_checklist(output.console, report)
    if trouble:
        output.error(shlex.join(plan["command"]), trouble, say=False)
        click.echo(f"mlflow-doctor: {without_secrets(trouble)}", err=True)
    output.finish()


@contextlib.contextmanager
def _interrupted_by(number: int) -> Iterator[None]:
    """The script is in a session of its own, so it would outlive us."""
    handler = signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(number, handler)


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[str], None]]:
    console, began = Console(stderr=True, highlight=False), time.monotonic()
    printed_at = began - _SECONDS_BETWEEN_LINES

    def show(activity: str) -> None:
        nonlocal printed_at
        line = f"Checking: {activity} ({time.monotonic() - began:.0f} s)"
        if status:
            status.update(line)
        elif time.monotonic() - printed_at >= _SECONDS_BETWEEN_LINES:
            printed_at = time.monotonic()
            console.print(line)

    with console.status("") if sys.stderr.isatty() else contextlib.nullcontext() as status:
        yield show
