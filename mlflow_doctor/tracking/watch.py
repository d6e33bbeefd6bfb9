"""Follows the running runs of a store from outside.

It outlasts a restart of the server. A run whose own process reports is left alone, unless it has stalled. A SQL store
sends only new points. A server cannot, so a series is read again whole when it has grown.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from mlflow_doctor.core.collector import RunContext
from mlflow_doctor.core.errors import describe
from mlflow_doctor.core.report import Report
from mlflow_doctor.core.series import Series
from mlflow_doctor.engine.announcer import Announcer, tell_plugins
from mlflow_doctor.engine.findings import rules_of_the_moment
from mlflow_doctor.engine.following import Update
from mlflow_doctor.tracking import stored, tags
from mlflow_doctor.tracking.dialects import run_url
from mlflow_doctor.tracking.scan import Scanner, reports_for_itself
from mlflow_doctor.tracking.show_command import show_command

if TYPE_CHECKING:
    from mlflow.entities import Run as MlflowRun

# After a restart from a checkpoint, a server's "latest" point stays at the old highest step, and hides new ones.
_READ_WHOLE_EVERY = 900.0


@dataclass
class _Followed:
    announcer: Announcer
    """Remembers what has been announced, from one round to the next."""
    series: dict[str, Series] = field(default_factory=dict)
    read_whole_at: float = field(default_factory=time.monotonic)
    written: object = None
    """The status and the verdict that the store has."""


class StoreWatcher:
    """Judges the running runs of a store in rounds, and reads only what is new in each."""

    def __init__(self, new_scanner: Callable[[], Scanner], running: Callable[[], Iterable[MlflowRun]]) -> None:
        self._new_scanner = new_scanner
        self._running = running
        self._followed: dict[str, _Followed] = {}

    def poll(self) -> Iterator[Update]:
        """Yield the updates of one round. It raises if the store cannot be listed, and loses nothing by that."""
        running = {run.info.run_id: run for run in self._running()}
        scanner = self._new_scanner()  # A new scanner looks up the references again.
        ended = self._followed.keys() - running.keys()
        for run_id in [*running, *ended]:
            try:
                run = running.get(run_id) or scanner.client.get_run(run_id)
                if run.info.lifecycle_stage == "active":
                    yield from self._check(scanner, run)
                if run_id in ended:  # It has had its closing check.
                    self._followed.pop(run_id, None)
            except Exception as error:
                if getattr(error, "error_code", None) == "RESOURCE_DOES_NOT_EXIST":  # It was deleted for good.
                    self._followed.pop(run_id, None)
                yield Update(run_id, error=describe(error))

    def _check(self, scanner: Scanner, run: MlflowRun) -> Iterator[Update]:
        run_id = run.info.run_id
        if run.data.tags.get(tags.CHECKED) == tags.CLOSED:
            return
        saved = stored.read_saved(scanner.client, run, refuse_newer=True)
        builder = scanner.builder_for(run, scanner.rules_for(saved.report), saved)
        followed = self._follow(run_id, saved.report)
        scanner.read_into(builder, run, followed.series)
        report = scanner.judge(builder, run)

        news = followed.announcer.news(report, builder.rules)
        if reports_for_itself(run):  # It announces everything itself, except that it has stalled.
            news = [found for found in news if found.rule in rules_of_the_moment()]
        context = RunContext(run_id, builder.rules.config, name=builder.name, url=run_url(scanner.client, run))
        tell_plugins(context, news)
        yield Update(
            run_id, replace(report, run=None), news, show_command=show_command(run_id, scanner.client.tracking_uri)
        )

        verdict = (report.status, report.verdict)
        if verdict != followed.written or run.info.status != "RUNNING":
            scanner.write(run, report, saved)
            followed.written = verdict

    def _follow(self, run_id: str, earlier: Report | None) -> _Followed:
        """Return what is remembered of a run. Its series are forgotten when they are due to be read whole."""
        if run_id not in self._followed:
            announcer = Announcer()
            announcer.inherit(earlier)  # An earlier watch, or the run itself, has announced these.
            self._followed[run_id] = _Followed(announcer)
            if earlier:
                self._followed[run_id].written = (earlier.status, earlier.verdict)
        followed = self._followed[run_id]
        if time.monotonic() - followed.read_whole_at > _READ_WHOLE_EVERY:
            followed.series = {}
            followed.read_whole_at = time.monotonic()
        return followed
