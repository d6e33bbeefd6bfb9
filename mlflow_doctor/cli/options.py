"""The options that several commands share.

`@settings_options` hands a command `settings`, the mapping for `Config.load`.
`@output_options` hands it `output`, an Output.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from mlflow_doctor.cli.output import Output

Command = Callable[..., Any]
_FILE = click.Path(dir_okay=False, path_type=Path)

tracking_uri_option = click.option(
    "--tracking-uri", metavar="URI", help="The MLflow store. Default: MLFLOW_TRACKING_URI, else ./mlflow.db."
)


def settings_options(command: Command) -> Command:
    """Add the options that choose and set rules, and hand the command `settings`."""

    @functools.wraps(command)
    def with_settings(**options: Any) -> Any:
        settings: dict[str, Any] = {}
        for name in ("select", "ignore"):
            values = options.pop(name)
            if values:
                settings[name] = ",".join(values)
        for name in ("roles", "rules", "reference"):
            values = options.pop(name)
            if values:
                settings[name] = list(values)
        return command(settings=settings, **options)

    return decorated(
        with_settings,
        [
            click.option("--select", multiple=True, metavar="RULES", help="Run only these rules (comma-separated)."),
            click.option("--ignore", multiple=True, metavar="RULES", help="Do not run these rules."),
            click.option(
                "--role", "roles", multiple=True, metavar="ROLE=METRIC", help="Say what a metric is: loss=objective."
            ),
            click.option(
                "--set", "rules", multiple=True, metavar="RULE.KEY=VALUE", help="Set a rule: loss-spike.window=100."
            ),
            click.option(
                "--reference",
                multiple=True,
                metavar="RUN|FILE",
                help="A good run's id, name or link, its log file, or an invariants file, to compare with.",
            ),
        ],
    )


def output_options_failing_on(severity: str) -> Callable[[Command], Command]:
    """Return `output_options` with another default for --fail-on."""
    return functools.partial(output_options, fail_on=severity)


def output_options(command: Command, fail_on: str = "critical") -> Command:
    """Add the options that say where reports go and what fails, and hand the command `output`."""

    @functools.wraps(command)
    def with_output(**options: Any) -> Any:
        output = Output(
            output_format=options.pop("output_format"),
            json_out=options.pop("json_out"),
            html=options.pop("html"),
            fail_on=options.pop("fail_on"),
            verbose=options.pop("verbose"),
        )
        return command(output=output, **options)

    return decorated(
        with_output,
        [
            click.option("--verbose", "-v", is_flag=True, help="Also print all the evidence, and every check."),
            click.option(
                "--format",
                "output_format",
                type=click.Choice(["text", "json", "markdown", "junit"]),
                default="text",
                help="Default: text.",
            ),
            click.option("--json-out", type=_FILE, help="Also save the JSON, never over another kind of file."),
            click.option(
                "--html", type=_FILE, help="Also save a self-contained page, never over another kind of file."
            ),
            click.option(
                "--fail-on",
                type=click.Choice(["warning", "critical", "never"]),
                default=fail_on,
                help=f"The severity that makes the exit status 1. Default: {fail_on}.",
            ),
        ],
    )


def decorated(command: Command, options: Sequence[Callable[[Command], Command]]) -> Command:
    """Return the command with these options, which its help lists in this order."""
    for option in reversed(options):
        command = option(command)
    return command
