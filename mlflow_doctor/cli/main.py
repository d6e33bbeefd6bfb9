"""The command group. Each command is imported only when it is run, so that `analyze` starts quickly."""

from __future__ import annotations

import sys
from importlib import import_module
from typing import Any

import click

from mlflow_doctor.core.errors import DoctorError, did_you_mean
from mlflow_doctor.core.text import printable
from mlflow_doctor.core.version import __version__

_COMMANDS = {
    "check": "check",
    "diff": "diff",
    "review": "review",
    "scan": "scan",
    "gate": "gate",
    "accept": "accept",
    "analyze": "analyze",
    "compare": "compare",
    "watch": "watch",
    "preflight": "preflight",
    "learn": "learn",
    "show": "show",
    "rules": "rules",
    "explain": "rules",
    "skill": "skill",
    "demo": "demo",
}
"""The module of each built-in command, in the order in which the help lists them."""


class _Commands(click.Group):
    """Finds built-in and plugin commands on demand, and turns our errors into one line and an exit status."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list({**_COMMANDS, **_plugins_commands()})

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in _COMMANDS:
            module = import_module(f"mlflow_doctor.cli.{_COMMANDS[cmd_name]}")
            return getattr(module, cmd_name)
        command = _plugins_commands().get(cmd_name)
        if command or ctx.resilient_parsing:
            return command
        hint = did_you_mean(cmd_name, self.list_commands(ctx))
        raise click.UsageError(f"No such command {cmd_name!r}.{hint}", ctx)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except DoctorError as error:
            complain(str(error))
            ctx.exit(2)
        except KeyboardInterrupt:  # Click would exit 1, which means a finding.
            complain("Interrupted.")
            ctx.exit(130)


def _plugins_commands() -> dict[str, click.Command]:
    from mlflow_doctor.engine.notices import harmless
    from mlflow_doctor.engine.registry import registry

    commands: dict[str, click.Command] = {}
    for offered in registry().call("doctor_commands"):
        with harmless("a plugin's doctor_commands"):
            commands |= {command.name: command for command in offered}
    return commands


def complain(message: str) -> None:
    """Print a line to stderr, under our name."""
    click.echo(f"mlflow-doctor: {printable(message)}", err=True)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="mlflow-doctor")
def main() -> None:
    """Diagnose training runs.

    Exit status: 0 if nothing reached --fail-on, 1 if something did, 2 for wrong usage or unreadable input.
    """
    if hasattr(sys.stdout, "reconfigure"):  # A run's name may hold what this terminal cannot show.
        sys.stdout.reconfigure(errors="backslashreplace")
