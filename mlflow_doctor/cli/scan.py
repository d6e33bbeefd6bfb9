"""`mlflow-doctor scan`."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import click
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from mlflow_doctor.analysis.overview import Overview
from mlflow_doctor.analysis.sweep import named_objective
from mlflow_doctor.cli.main import complain
from mlflow_doctor.cli.options import output_options, settings_options
from mlflow_doctor.cli.output import Output
from mlflow_doctor.cli.selection import Selection, selection_options
from mlflow_doctor.cli.since import parse_since
from mlflow_doctor.core.config import Config
from mlflow_doctor.core.errors import describe
from mlflow_doctor.core.text import counted
from mlflow_doctor.engine.ruleset import RuleSet
from mlflow_doctor.render.overview import as_markdown, print_overview
from mlflow_doctor.tracking.connect import connect
from mlflow_doctor.tracking.dialects import is_server

if TYPE_CHECKING:
    from mlflow_doctor.tracking.scan import Scanned

T = TypeVar("T")

_JOBS_FOR_A_SERVER = 4


@click.command()
@selection_options
@click.option("--since", metavar="WHEN", help="Only runs that were going on since then: 12h, 1d, 2w or 2025-03-01.")
@click.option("--dry-run", is_flag=True, help="Write nothing back.")
@click.option("--clear", is_flag=True, help="Remove the tags, description section and artifacts that we wrote.")
@click.option("--force", is_flag=True, help="Judge runs again even if nothing has changed.")
@click.option("--jobs", "-j", type=click.IntRange(1, 64), help="Runs at a time. Default: 4 for a server, else 1.")
@click.option("--dask", metavar="ADDRESS", help="Map the scan over a Dask cluster.")
@click.option("--ui-url", metavar="URL", help="The MLflow UI that --html links to, for a store that is no server.")
@click.option("--objective", metavar="METRIC[:max|min]", help="What runs are ranked by. Default: guessed.")
@settings_options
@output_options
def scan(
    selection: Selection,
    settings: dict[str, Any],
    output: Output,
    since: str | None,
    clear: bool,
    jobs: int | None,
    dask: str | None,
    ui_url: str | None,
    objective: str | None,
    dry_run: bool,
    force: bool,
) -> None:
    """Diagnose the runs in an MLflow store, and write each verdict back to its run."""
    if since is not None:
        selection = replace(selection, since=parse_since(since, now=time.time()))
    if selection.is_empty:
        raise click.UsageError("Say what to scan: --since 1d, --experiment NAME, --run ID, --filter TEXT or --all.")
    RuleSet(Config.load(settings))  # A mistyped setting fails here, before the slow import of MLflow.
    client = connect(selection.tracking_uri)
    runs = selection.runs(client, output.error)
    if clear:
        _clear(client, runs, output, dry_run)

    from mlflow_doctor.tracking import mapping
    from mlflow_doctor.tracking.scan import Scanner

    in_full = selection.is_one_run
    scanner = Scanner(
        client,
        defaults=Config.load(),
        overrides=Config.overrides(settings),
        dry_run=dry_run,
        force=force,
        objective=objective,
        keeps_run=in_full and output.html is not None,
        is_whole_store=selection.is_whole_store,
    )
    if dask and not in_full:
        results = mapping.on_dask(scanner, runs, dask)
    else:
        results = mapping.in_threads(scanner, runs, jobs or _default_jobs(client.tracking_uri))
    overview = _report_all(results, output, objective, selection)
    page = None
    if output.html and not in_full:
        from mlflow_doctor.render.html import overview_page

        page = overview_page(overview, selection.title(client), ui_url, output.errors)
    markdown = ""
    if not in_full:
        markdown = as_markdown(overview, unread=len(output.errors), verbose=output.verbose)
    output.finish(page, markdown, overview=overview.to_dict())


def _default_jobs(tracking_uri: str) -> int:
    if is_server(tracking_uri):
        return _JOBS_FOR_A_SERVER
    return 1


def _report_all(results: Iterable[Scanned], output: Output, objective: str | None, selection: Selection) -> Overview:
    """Hand each result to the output, and return their overview. A single run's report is printed in its place."""
    in_full = selection.is_one_run
    ranked_by = None
    if objective:
        ranked_by = named_objective(objective)
    overview = Overview(ranked_by, selection.since)
    unchanged = 0
    for scanned in _with_progress(results):
        if scanned.error:
            output.error(scanned.run_id, scanned.error)
        if not (scanned.report and scanned.outcome):
            continue
        if in_full:
            output.show(scanned.report)
        else:
            output.add(scanned.report)
        overview.add(scanned.outcome)
        if scanned.unchanged:
            unchanged += 1

    if output.is_text and not in_full:
        print_overview(output.console, overview, unread=len(output.errors), verbose=output.verbose)
    if ranked_by and overview.statuses and not any(group.sweep.has_results for group in overview.groups()):
        output.error("--objective", f"No finished run has the metric {ranked_by.metric!r}.")
    if unchanged:
        click.echo(f"{counted(unchanged, 'run')} had not changed since the last scan. --force judges again.", err=True)
    return overview


def _clear(client: Any, runs: Iterable[Any], output: Output, dry_run: bool) -> NoReturn:
    """Remove what we wrote from each run, and exit."""
    from mlflow_doctor.tracking import stored, tags

    cleared = 0
    for run in _with_progress(filter(tags.was_written, runs)):
        try:
            if not dry_run:
                left = stored.clear(client, run)
                if left:
                    complain(f"The store cannot delete {', '.join(left)} of run {run.info.run_id}.")
            cleared += 1
        except Exception as error:
            output.error(run.info.run_id, describe(error))
    verb = "Would clear" if dry_run else "Cleared"
    click.echo(f"{verb} {counted(cleared, 'run')}.", err=True)
    output.finish()


def _with_progress(items: Iterable[T]) -> Iterator[T]:
    """Yield the items under a progress bar. MLflow cannot count runs without listing them, so the bar has no end."""
    console = Console(stderr=True)
    columns = (BarColumn(), TextColumn("{task.completed:,.0f} runs"), TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("", total=None)
        for item in items:
            progress.advance(task)
            yield item
