"""What the commands that run a script share: their options, their line of progress, and their account of trouble."""

from __future__ import annotations

import contextlib
import functools
import shlex
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click
from rich.console import Console

from mlflow_doctor.cli.options import Command, decorated
from mlflow_doctor.cli.output import Output
from mlflow_doctor.dry_run.isolation.runner import WAYS
from mlflow_doctor.dry_run.isolation.session import IN_PLACE
from mlflow_doctor.dry_run.launch import Launch
from mlflow_doctor.dry_run.trouble import Trouble

SECONDS = click.FloatRange(0, min_open=True)
_SECONDS_BETWEEN_LINES = 60.0


def launch_options(command: Command) -> Command:
    """Add the script's command and the options on how to run it. The command is handed `launch`, a Launch."""

    @functools.wraps(command)
    def with_launch(**options: Any) -> Any:
        isolation = options.pop("isolation")
        if options.pop("in_place"):
            isolation = IN_PLACE
        launch = Launch(
            command=options.pop("command"),
            timeout=options.pop("timeout"),
            log=options.pop("log", False),
            isolation=isolation,
            allow_write=options.pop("allow_write"),
        )
        return command(launch=launch, **options)

    return decorated(
        with_launch,
        [
            click.argument("command", nargs=-1, required=True, metavar="-- COMMAND..."),
            click.option(
                "--timeout",
                type=SECONDS,
                default=Launch.timeout,
                metavar="SECONDS",
                help="For each start of the script. Default: 600.",
            ),
            click.option(
                "--allow-write",
                multiple=True,
                type=click.Path(path_type=Path),
                metavar="PATH",
                help="Let the script write here for real, as to a folder that it downloads into.",
            ),
            click.option("--in-place", is_flag=True, help="Do not isolate the script. All that it writes is real."),
            click.option(
                "--isolation",
                type=click.Choice([name for name in WAYS if name != IN_PLACE]),
                envvar="MLFLOW_DOCTOR_ISOLATION",
                help="Use only this way to isolate. Default: MLFLOW_DOCTOR_ISOLATION, else the best that works.",
            ),
        ],
    )


def report_trouble(output: Output, command: str, trouble: Trouble) -> None:
    """Make the trouble an error of the command's, and show the end of the script's output on the terminal alone."""
    output.error(command, trouble.for_report(), say=False)
    click.echo(f"mlflow-doctor: {trouble.for_terminal()}", err=True)


@contextlib.contextmanager
def progress(verb: str) -> Iterator[Callable[[str], None]]:
    """Yield a function that shows what is going on: in one changing line on a terminal, and now and then in a log."""
    console = Console(stderr=True, highlight=False)
    began = time.monotonic()
    printed_at = began

    def describe(activity: str) -> str:
        return f"{verb}: {activity} ({time.monotonic() - began:.0f} s)"

    def print_now_and_then(activity: str) -> None:
        nonlocal printed_at
        if time.monotonic() - printed_at >= _SECONDS_BETWEEN_LINES:
            printed_at = time.monotonic()
            console.print(describe(activity))

    if sys.stderr.isatty():
        with console.status("") as status:
            yield lambda activity: status.update(describe(activity))
    else:
        yield print_now_and_then


def words_of(command: str, option: str) -> list[str]:
    """Split a command that was given as one option, as a shell would."""
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint=option) from error
    if not words:
        raise click.BadParameter("It is empty.", param_hint=option)
    if words[0].partition("=")[0].isupper() and "=" in words[0]:  # It sets a variable, as in a shell.
        return ["env", *words]
    return words
