"""`mlflow-doctor watch`."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import click

from mlflow_doctor.cli.main import complain
from mlflow_doctor.cli.options import output_options, settings_options
from mlflow_doctor.cli.output import Output, with_source
from mlflow_doctor.cli.selection import Selection, selection_options
from mlflow_doctor.core.config import Config
from mlflow_doctor.core.errors import InputError, describe
from mlflow_doctor.core.report import Report
from mlflow_doctor.core.text import counted
from mlflow_doctor.engine.following import FileWatcher, Update
from mlflow_doctor.engine.ruleset import RuleSet
from mlflow_doctor.render.console import ConsoleReporter

Poll = Callable[[], Iterable[Update]]
_MOST_REPORTS = 1000
_THE_STORE = "the store"
"""The source that a failure of a whole round is put down to."""


@click.command()
@click.argument("paths", nargs=-1, metavar="[PATH]...")
@selection_options
@click.option("--interval", type=click.FloatRange(0.05), default=30.0, help="Seconds between rounds. Default: 30.")
@click.option("--once", is_flag=True, help="Do one round and exit, as from cron.")
@click.option("--dry-run", is_flag=True, help="Write nothing back.")
@settings_options
@output_options
def watch(
    paths: tuple[str, ...],
    selection: Selection,
    settings: dict[str, Any],
    output: Output,
    interval: float,
    once: bool,
    dry_run: bool,
) -> None:
    """Follow running MLflow runs, or growing log files, until Ctrl-C.

    With no path and no selection, it follows every running run in the store.
    """
    rules = RuleSet(Config.load(settings))
    polls: list[Poll] = []
    if paths:
        polls.append(FileWatcher(paths, rules).poll)
    elif selection.is_empty:
        selection = replace(selection, everything=True)
    if not selection.is_empty:
        polls.append(_store_poll(selection, settings, dry_run))

    stream = sys.stdout if output.is_text else sys.stderr
    rounds = _Rounds(polls, ConsoleReporter(stream=stream, shows_source=False))
    with contextlib.suppress(KeyboardInterrupt):
        rounds.do(forgiving=False)
        if not once:
            complain(f"Watching {counted(len(rounds.reports), 'run')}, every {interval:g} s. Ctrl-C ends it.")
        while not once:
            time.sleep(interval)
            rounds.do(forgiving=True)

    for report in rounds.reports.values():
        output.add(report, for_page=True)
    if once:
        for source, message in rounds.troubles.items():
            output.error(source, message, say=False)
    output.finish()


def _store_poll(selection: Selection, settings: dict[str, Any], dry_run: bool) -> Poll:
    """Return a function that does one round over the selected runs that are running."""
    from mlflow_doctor.tracking.connect import connect

    client = connect(selection.tracking_uri)
    selection = selection.with_ids(client)

    from mlflow_doctor.tracking.dialects import status_filter
    from mlflow_doctor.tracking.scan import Scanner
    from mlflow_doctor.tracking.watch import StoreWatcher

    def new_scanner() -> Scanner:
        return Scanner(
            client,
            defaults=Config.load(),
            overrides=Config.overrides(settings),
            dry_run=dry_run,
            is_whole_store=selection.is_whole_store,
        )

    def refuse(run_id: str, message: str) -> None:
        raise InputError(message)

    def running() -> Iterable[Any]:
        runs = selection.runs(client, refuse, also=status_filter(client.tracking_uri, "RUNNING"))
        return (run for run in runs if run.info.status == "RUNNING")

    return StoreWatcher(new_scanner, running).poll


class _Rounds:
    """Polls the sources, announces their warnings, and keeps the newest report of each."""

    def __init__(self, polls: list[Poll], announce: ConsoleReporter) -> None:
        self._polls = polls
        self._announce = announce
        self._warned: set[str] = set()
        self.reports: dict[str, Report] = {}
        self.troubles: dict[str, str] = {}
        """What is wrong with each source at present. It is said when it begins, not in every round."""

    def do(self, forgiving: bool) -> None:
        """Do one round.

        A store that is down ends the first round, since that is likely a mistyped address, but no later one.
        """
        troubles = {}
        for poll in self._polls:
            try:
                for update in poll():
                    if update.error:
                        troubles[update.source] = update.error
                    if update.report:
                        self._take(update.source, update.report, update)
            except Exception as error:
                if not forgiving:
                    raise
                troubles[_THE_STORE] = f"{describe(error)}. Trying again."
        for source in troubles.keys() - self.troubles.keys():
            complain(with_source(source, troubles[source]))
        if _THE_STORE in self.troubles and _THE_STORE not in troubles:
            complain("The store is back.")
        self.troubles = troubles

    def _take(self, source: str, report: Report, update: Update) -> None:
        # Taken out and put back, the source goes to the end, so the one that is dropped has been quiet for longest.
        earlier = self.reports.pop(source, None)
        if report.silence and not (earlier and earlier.silence):
            complain(f"{report.name or source}: {report.silence}.")
        self.reports[source] = report
        if len(self.reports) > _MOST_REPORTS:
            del self.reports[next(iter(self.reports))]
        for found in update.news:
            if found.is_alarm:
                more = "" if source in self._warned else update.show_command
                self._warned.add(source)
                self._announce(found, report.name or source, more)
