"""`mlflow-doctor review`."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import click

from mlflow_doctor.cli.launching import SECONDS, launch_options, progress, report_trouble, words_of
from mlflow_doctor.cli.options import output_options, settings_options, tracking_uri_option
from mlflow_doctor.cli.output import Output
from mlflow_doctor.cli.output_file import LISTING, OutputFile
from mlflow_doctor.core.config import Config
from mlflow_doctor.core.evidence.review import Review
from mlflow_doctor.core.report import Report
from mlflow_doctor.core.text import counted, printable
from mlflow_doctor.dry_run.isolation.session import IN_PLACE
from mlflow_doctor.dry_run.launch import Launch
from mlflow_doctor.dry_run.review.listing import MOST_LINES, Listing, write_listing
from mlflow_doctor.dry_run.review.patches import Patch, patches_for
from mlflow_doctor.dry_run.review.replies import read_reply
from mlflow_doctor.dry_run.review.reviewers import Model, Program, Reviewer, ReviewerFailed, prompt_for
from mlflow_doctor.dry_run.review.reviewing import judge_review, observe, try_patches

if TYPE_CHECKING:
    from mlflow_doctor.tracking.comparing import StoredRuns

_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--listing", "listing_path", type=_FILE, help="Save the listing here, never over another kind of file.")
@click.option("--reviewer", metavar='"COMMAND"', help="Pipe the prompt to this program, such as a coding agent.")
@click.option("--model", metavar="NAME", help="Send the prompt to this model. It needs mlflow-doctor[review].")
@click.option("--model-url", metavar="URL", help="The model's server. Default: OPENAI_BASE_URL, else OpenAI's.")
@click.option("--reviewer-timeout", type=SECONDS, default=600.0, metavar="SECONDS", help="Default: 600.")
@click.option("--try-fixes", is_flag=True, help="Run each proposed fix inside the isolation, and print it as a patch.")
@click.option(
    "--max-lines",
    type=click.IntRange(20),
    default=MOST_LINES,
    metavar="N",
    help=f"The most lines of code to list. Default: {MOST_LINES}.",
)
@click.option("--run", metavar="RUN", help="Add the curves and diagnoses of this MLflow run to the listing.")
@click.option("--write", is_flag=True, help="Add the reviewer's findings to the report of --run.")
@tracking_uri_option
@launch_options
@settings_options
@output_options
def review(
    launch: Launch,
    listing_path: Path | None,
    reviewer: str | None,
    model: str | None,
    model_url: str | None,
    reviewer_timeout: float,
    try_fixes: bool,
    max_lines: int,
    run: str | None,
    write: bool,
    tracking_uri: str | None,
    settings: dict[str, Any],
    output: Output,
) -> None:
    """List the lines of a script that really run, and have a reviewer of your choice read them. No file is changed.

    Nothing is sent anywhere without --reviewer or --model. With neither those nor --listing, the listing is printed.
    """
    config = Config.load(settings)
    command = shlex.join(launch.command)
    reader = _reviewer(reviewer, model, model_url)
    if reader is None and (try_fixes or write):
        raise click.UsageError("--try-fixes and --write need --reviewer or --model.")
    if try_fixes and launch.isolation == IN_PLACE:
        raise click.UsageError("A proposed fix is never run with --in-place. Leave out one of the two options.")
    if write and run is None:
        raise click.UsageError("--write needs --run.")

    listing_file = listing_path and OutputFile(listing_path, LISTING)
    earlier_report = None
    if run is not None:
        store = _stored_runs(tracking_uri, settings)
        stored_run = store.find(run)
        earlier_report, _ = store.judge(stored_run)

    with progress("Listing") as show:
        seen = observe(launch, config, show)
    listing = write_listing(seen.trace, launch.command, seen.checked, earlier_report, max_lines)
    if listing_file and listing.statements:
        with listing_file.open() as file:
            file.write(listing.text)
    if seen.trouble:
        report_trouble(output, command, seen.trouble)
        output.finish()
    if reader is None:
        _show_listing(output, command, listing, listing_path)

    try:
        found = _ask(reader, listing, reviewer_timeout)
    except ReviewerFailed as failure:
        output.error(reader.name, str(failure))
        output.finish()

    patches: dict[str, Patch] = {}
    if try_fixes:
        patches = patches_for(found, listing)
        with progress("Trying the fixes") as show:
            try_patches(found, patches, launch, seen, config, show)
    output.show_script(judge_review(found, seen.checked, command, config))
    if output.is_text:
        for patch in patches.values():
            click.echo("\n".join(map(printable, patch.as_diff())))
    if write:
        store.add_evidence(stored_run, found.without_code())
    output.finish(patches={place: "\n".join(patch.as_diff()) for place, patch in patches.items()})


def _reviewer(program: str | None, model: str | None, model_url: str | None) -> Reviewer | None:
    if program is not None and model is not None:
        raise click.UsageError("Give --reviewer or --model, and not both.")
    if model is not None:
        return Model(model, model_url)
    if model_url is not None:
        raise click.UsageError("--model-url needs --model.")
    if program is not None:
        return Program(words_of(program, "--reviewer"))
    return None


def _stored_runs(tracking_uri: str | None, settings: dict[str, Any]) -> StoredRuns:
    # Importing MLflow takes seconds, so it waits until a run is named.
    from mlflow_doctor.tracking.comparing import StoredRuns
    from mlflow_doctor.tracking.connect import connect

    return StoredRuns(connect(tracking_uri), (), settings)


def _show_listing(output: Output, command: str, listing: Listing, saved_at: Path | None) -> NoReturn:
    """End the command with the listing alone. Nobody has read it, so the script is not called healthy."""
    output.add(Report(command, judged=False, why_unjudged="No reviewer was named"), for_page=True)
    if output.is_text and saved_at is None:
        click.echo("\n".join(map(printable, listing.text.splitlines())))
    elif output.is_text:
        click.echo(printable(f"Listed {counted(len(listing.statements), 'line')} of code in {saved_at}."))
    output.finish(listing=listing.text)


def _ask(reviewer: Reviewer, listing: Listing, seconds: float) -> Review:
    lines = counted(len(listing.statements), "line")
    click.echo(printable(f"mlflow-doctor: Sending {lines} of your code to {reviewer.destination}."), err=True)
    return read_reply(reviewer.ask(prompt_for(listing.text), seconds), reviewer.name, listing)
