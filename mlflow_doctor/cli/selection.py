"""Which runs of a store a command works on."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import click

from mlflow_doctor.cli.options import Command, decorated, tracking_uri_option
from mlflow_doctor.core.errors import InputError
from mlflow_doctor.tracking.connect import find_experiments, find_runs
from mlflow_doctor.tracking.recent import find_recent_runs
from mlflow_doctor.tracking.run_names import find_run


@dataclass(frozen=True)
class Selection:
    """The store, and the experiments, runs and filter, that the user named."""

    tracking_uri: str | None
    experiments: Sequence[str]
    run_ids: Sequence[str]
    filter: str
    everything: bool
    since: float | None = None
    """In seconds since the epoch."""

    @property
    def is_empty(self) -> bool:
        return not self.run_ids and not self._needs_search

    @property
    def is_one_run(self) -> bool:
        return len(self.run_ids) == 1 and not self._needs_search

    @property
    def is_whole_store(self) -> bool:
        return self._needs_search and not self.experiments

    @property
    def _needs_search(self) -> bool:
        return bool(self.experiments or self.everything or self.filter) or self.since is not None

    def with_ids(self, client: Any) -> Selection:
        """Return the selection with each named run given by its id. A later run may take the same name."""
        ids = [find_run(client, typed, self.experiments).info.run_id for typed in self.run_ids]
        return replace(self, run_ids=ids)

    def title(self, client: Any) -> str:
        """Return the names of the experiments, even where they were given by id."""
        names: list[str] = []
        if self.experiments:
            names = [experiment.name for experiment in find_experiments(client, self.experiments)]
        return ", ".join(names) or "Scanned runs"

    def runs(self, client: Any, on_error: Callable[[str, str], None], also: str = "") -> Iterator[Any]:
        """Yield the runs that were named, and then those that the search finds.

        `also` narrows the search. A filter or a time by itself looks in all experiments.
        """
        experiment_ids: list[str] = []
        if self._needs_search:
            experiments = find_experiments(client, self.experiments or None)
            experiment_ids = [experiment.experiment_id for experiment in experiments]
        named: set[str] = set()
        for typed in dict.fromkeys(self.run_ids):
            try:
                run = find_run(client, typed, self.experiments)
            except InputError as error:
                on_error(typed, str(error))
                continue
            if run.info.run_id not in named:
                named.add(run.info.run_id)
                yield run
        filter_string = " AND ".join(filter(None, (self.filter, also)))
        if self.since is None:
            found = find_runs(client, experiment_ids, filter_string)
        else:
            found = find_recent_runs(client, experiment_ids, filter_string, self.since)
        for run in found:
            if run.info.run_id not in named:
                yield run


def selection_options(command: Command) -> Command:
    """Add the options that choose runs, and hand the command `selection`."""

    @functools.wraps(command)
    def with_selection(**options: Any) -> Any:
        selection = Selection(
            tracking_uri=options.pop("tracking_uri"),
            experiments=options.pop("experiments"),
            run_ids=options.pop("run_ids"),
            filter=options.pop("filter"),
            everything=options.pop("everything"),
        )
        return command(selection=selection, **options)

    return decorated(
        with_selection,
        [
            click.option(
                "--experiment", "-e", "experiments", multiple=True, metavar="NAME|ID", help="An experiment. Repeatable."
            ),
            click.option("--run", "run_ids", multiple=True, metavar="RUN", help="An id, a name or a link. Repeatable."),
            click.option(
                "--filter", default="", metavar="TEXT", help="An MLflow filter, such as \"params.lr = '0.1'\"."
            ),
            click.option("--all", "everything", is_flag=True, help="Every experiment."),
            tracking_uri_option,
        ],
    )
