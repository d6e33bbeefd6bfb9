"""`mlflow-doctor skill`."""

from importlib.resources import files

import click


@click.command()
def skill() -> None:
    """Print a SKILL.md that teaches a coding agent to use check, diff and review."""
    click.echo(files(__package__).joinpath("SKILL.md").read_text(encoding="utf-8"), nl=False)
