"""`mlflow-doctor review`."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import Any

import click

from mlflow_doctor.cli.launching import launch_options, progress, report_trouble
from mlflow_doctor.cli.options import output_options, settings_options
from mlflow_doctor.cli.output import Output
from mlflow_doctor.core.config import Config
from mlflow_doctor.dry_run.launch import Launch
from mlflow_doctor.dry_run.review.listing import MOST_LINES, write_listing
from mlflow_doctor.dry_run.review.reviewing import observe


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--listing", "listing_path", type=click.Path(dir_okay=False, path_type=Path), help="Save the listing here."
)
@click.option("--max-lines", type=click.IntRange(20), default=MOST_LINES)
@launch_options
@settings_options
@output_options
def review(launch: Launch, listing_path: Path, max_lines: int, settings: dict[str, Any], output: Output) -> None:
    config = Config.load(settings)
    with progress("Listing") as show:
        seen = observe(launch, config, show)
    if seen.trouble:
        report_trouble(output, shlex.join(launch.command), seen.trouble)
    listing_path.write_text(write_listing(seen.trace, launch.command, seen.checked, None, max_lines).text)
