"""Follows the running runs of a store from outside."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from mlflow_doctor.core.diagnosis import Diagnosis, Severity
from mlflow_doctor.core.errors import describe
from mlflow_doctor.core.report import Report
from mlflow_doctor.core.series import Series
from mlflow_doctor.engine.following import Update
from mlflow_doctor.engine.monitor import Monitor
from mlflow_doctor.tracking import stored
from mlflow_doctor.tracking.scan import Scanner, reports_for_itself

# After a restart from a checkpoint, a server's "latest" point stays at the old highest step, and hides new ones.
_READ_WHOLE_EVERY = 900.0


@dataclass
class _Followed:
    announcer: Monitor
    """Remembers what has been announced, from one round to the next."""
    series: dict[str, Series] = field(default_factory=dict)
    read_whole_at: float = field(default_factory=time.monotonic)
    written: object = None


class StoreWatcher:
    def __init__(self, new_scanner: Callable[[], Scanner], running: Callable[[], Iterable[Any]]) -> None:
        self._new_scanner, self._running = new_scanner, running
        self._followed: dict[str, _Followed] = {}

    def poll(self) -> Iterator[Update]:
        """One round. Raises if the store cannot be listed, and loses nothing by that."""
        runs = {run.info.run_id: run for run in self._running()}
        scanner = self._new_scanner()  # which looks up the references afresh
        for run_id in [*runs, *(self._followed.keys() - runs.keys())]:
            try:
                run = runs.get(run_id) or scanner.client.get_run(run_id)
                if run.info.lifecycle_stage == "active":
                    yield from self._look(scanner, run)
                if run_id not in runs:  # it has ended, and has had its closing look
                    self._followed.pop(run_id, None)
            except Exception as error:
                yield Update(run_id, error=describe(error))

    def _look(self, scanner: Scanner, run: Any) -> Iterator[Update]:
        run_id = run.info.run_id
        if run.data.tags.get(stored.CHECKED_TAG) == stored.CLOSED:
            return
        earlier = stored.read_report(scanner.client, run)
        monitor = scanner.monitor_for(run, scanner.rules_for(earlier), earlier)
        if run_id not in self._followed:
            announcer = Monitor(monitor.rules, monitor.context)
            announcer.already_announced(earlier.diagnoses if earlier else ())  # by an earlier watch, or by the run
            self._followed[run_id] = _Followed(announcer, written=earlier and _verdict(earlier))
        followed = self._followed[run_id]
        if time.monotonic() - followed.read_whole_at > _READ_WHOLE_EVERY:
            followed.series, followed.read_whole_at = {}, time.monotonic()
        scanner.read_into(monitor, run, followed.series)
        report = scanner.judge(monitor, run)
        news = followed.announcer.news(report)
        if reports_for_itself(run):  # all but its own death
            news = [found for found in news if found.rule == "stalled"]
        followed.announcer.tell_plugins(news)
        yield Update(run_id, replace(report, run=None), news)
        if _verdict(report) != followed.written or run.info.status != "RUNNING":
            scanner.write(run, report)
            followed.written = _verdict(report)


def _verdict(report: Report) -> object:
    return report.status, [_essence(found) for found in report.diagnoses if found.severity >= Severity.WARNING]


def _essence(found: Diagnosis) -> object:
    return found.rule, found.subject, found.severity
