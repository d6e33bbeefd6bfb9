"""Which runs of a store a command works on."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import click

from mlflow_doctor.cli.options import Command, decorated, tracking_uri_option
from mlflow_doctor.core.errors import InputError
from mlflow_doctor.tracking.connect import active_run, find_experiments, find_runs


@dataclass(frozen=True)
class Selection:
    tracking_uri: str | None
    experiments: Sequence[str]
    run_ids: Sequence[str]
    filter: str
    everything: bool

    @property
    def is_empty(self) -> bool:
        return not (self.experiments or self.run_ids or self.filter or self.everything)

    def title(self, client: Any) -> str:
        """The names of the experiments, even where they were given by id."""
        named = find_experiments(client, self.experiments) if self.experiments else []
        return ", ".join(experiment.name for experiment in named) or "Scanned runs"

    def runs(self, client: Any, on_error: Callable[[str, str], None], also: str = "") -> Iterator[Any]:
        """`also` narrows the search. A filter by itself looks in all experiments."""
        searches = self.experiments or self.everything or self.filter
        experiments = find_experiments(client, self.experiments or None) if searches else []
        for run_id in dict.fromkeys(self.run_ids):
            try:
                yield active_run(client, run_id)
            except InputError as error:
                on_error(run_id, str(error))
        ids = [experiment.experiment_id for experiment in experiments]
        found = find_runs(client, ids, " AND ".join(filter(None, (self.filter, also))))
        yield from (run for run in found if run.info.run_id not in self.run_ids)


def selection_options(command: Command) -> Command:
    """Hands the command `selection`."""

    @functools.wraps(command)
    def with_selection(**options: Any) -> Any:
        chosen = [options.pop(name) for name in ("tracking_uri", "experiments", "run_ids", "filter", "everything")]
        return command(selection=Selection(*chosen), **options)

    return decorated(
        with_selection,
        [
            click.option(
                "--experiment", "-e", "experiments", multiple=True, metavar="NAME|ID", help="An experiment. Repeatable."
            ),
            click.option("--run", "run_ids", multiple=True, metavar="ID", help="A run. Repeatable."),
            click.option(
                "--filter", default="", metavar="TEXT", help="An MLflow filter, such as \"params.lr = '0.1'\"."
            ),
            click.option("--all", "everything", is_flag=True, help="Every experiment."),
            tracking_uri_option,
        ],
    )
