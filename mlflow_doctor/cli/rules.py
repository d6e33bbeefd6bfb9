"""`mlflow-doctor rules` and `mlflow-doctor explain`."""

import click

from mlflow_doctor.core import storage
from mlflow_doctor.core.errors import SettingsError, did_you_mean
from mlflow_doctor.core.text import printable
from mlflow_doctor.engine.registry import registry
from mlflow_doctor.render import manual, terminal


@click.command()
@click.option("--format", "output_format", type=click.Choice(["text", "json"]), default="text", help="Default: text.")
def rules(output_format: str) -> None:
    """List the rules, and where each came from."""
    if registry().clashes:
        raise SettingsError(registry().clashes[0])
    listing = [
        {"rule": name, "origin": entry.origin, "summary": manual.summary(entry.detector)}
        for name, entry in registry().rules.items()
    ]
    if output_format == "json":
        click.echo(storage.dumps({"rules": listing}))
        return
    table = terminal.table("rule", "from", "finds")
    table.columns[0].no_wrap = True
    for row in listing:
        table.add_row(*map(printable, row.values()))
    terminal.make_console().print(table)


@click.command()
@click.argument("rule")
def explain(rule: str) -> None:
    """Print a rule's manual: what it finds, why it matters, and its settings."""
    known = registry().rules
    if rule not in known:
        hint = did_you_mean(rule, known) or " `mlflow-doctor rules` lists them."
        raise SettingsError(f"There is no rule {rule!r}.{hint}")
    click.echo(f"{rule} ({known[rule].origin})\n\n{manual.page(known[rule].detector)}")
