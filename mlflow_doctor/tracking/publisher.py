"""All of a live run's traffic with its store, in one thread, so that a slow or dead store holds up nothing else."""

from __future__ import annotations

import contextlib
import functools
import queue
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlflow_doctor.core.config import Config
from mlflow_doctor.core.diagnosis import Severity
from mlflow_doctor.core.errors import describe
from mlflow_doctor.core.report import Report
from mlflow_doctor.core.threads import Companion
from mlflow_doctor.engine.monitor import Monitor
from mlflow_doctor.engine.notices import say
from mlflow_doctor.engine.ruleset import RuleSet
from mlflow_doctor.tracking import reading, stored
from mlflow_doctor.tracking.artifacts import replace_file
from mlflow_doctor.tracking.background import between_forks, in_thread
from mlflow_doctor.tracking.tracked import TrackedRun, run_url

_CLAIM_AFTER = 5.0
"""A run that lasts this many seconds is tagged as reporting for itself, so that `watch` and `scan` leave it alone."""
_RETRY_AFTER = 15.0
_PATIENCE_FOR_THE_PAST = 30.0


@functools.cache
def _load_templates() -> None:
    """While the run trains, and not while its end waits."""
    with between_forks():
        stored.files_of(Report(), with_evidence=False)


class Publisher:
    def __init__(self, tracked: TrackedRun, monitor: Monitor, resumed: bool) -> None:
        self._client, self._run_id, self._monitor = tracked.client, tracked.run_id, monitor
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._began: float | None = None
        self._unread_past = resumed
        self._stored_evidence: dict[str, Any] = {}
        self._our_state: str | None = None
        """The value that we last gave the `doctor.checked` tag."""
        self._pending: Report | None = None
        self._verdict: object = ()
        self._closing: Report | None = None
        self._done = threading.Event()
        self._trouble: str | None = "the store did not answer in time"

    def begin(self, when_caught_up: Callable[[], None]) -> None:
        def catch_up() -> None:
            self._catch_up(self._client.get_run(self._run_id))
            for kind, found in {**self._stored_evidence, "ending": {"kind": "running"}}.items():
                self._monitor.evidence.setdefault(kind, found)  # the run may have ended in the meantime
            when_caught_up()

        if threading.main_thread().is_alive():  # at exit, closing is all that is left to do
            if self._unread_past:
                self._jobs.put(catch_up)
            self._jobs.put(_load_templates)
            self._start()

    def _start(self) -> None:
        if self._began is None:
            self._began = time.monotonic()
            in_thread(self._work, "mlflow-doctor-write", Companion)

    @property
    def has_spoken(self) -> bool:
        return self._verdict != () or self._our_state is not None

    def knows_the_past(self) -> bool:
        """A resumed run begins near its floor, and would look stuck without its earlier history."""
        return not self._unread_past or time.monotonic() - (self._began or 0) > _PATIENCE_FOR_THE_PAST

    def publish_if_changed(self, report: Report) -> None:
        verdict = tuple((d.rule, d.subject, d.severity) for d in report.diagnoses if d.severity >= Severity.WARNING)
        if verdict != self._verdict:
            self._verdict, self._pending = verdict, report
            self._jobs.put(self._write_pending)

    def abandon(self) -> None:
        self._pending = None
        self._jobs.put(None)

    def _work(self) -> None:
        while True:
            try:
                job = self._jobs.get(timeout=_RETRY_AFTER if self._our_state else _CLAIM_AFTER)
            except queue.Empty:
                job = self._write_pending
            if job is None:
                return
            with contextlib.suppress(Exception):  # tried again later, and reported once if the last try fails
                job()

    def _write_pending(self) -> None:
        report = self._pending
        if report is not None:
            run = self._client.get_run(self._run_id)
            if self._unread_past:  # this report was made without it, and must not replace what is stored
                self._catch_up(run)
                self._pending, self._verdict = None, None
                return
            self._our_state = stored.LIVE
            stored.write(self._client, run, report, stored.LIVE, with_evidence=True)
            if self._pending is report:
                self._pending = None
        elif self._our_state is None and self._monitor.history.has_points:
            stored.set_tags(self._client, self._run_id, {stored.CHECKED_TAG: stored.LIVE})
            self._our_state = stored.LIVE

    def _catch_up(self, run: Any) -> None:
        """Take in what other processes have written: an earlier attempt, a child process, another rank."""
        monitor, history = self._monitor, self._monitor.history
        if self._unread_past or run.data.tags.get(stored.CHECKED_TAG) != self._our_state:
            self._stored_evidence = stored.read_evidence(self._client, run)
            monitor.earlier = stored.read_report(self._client, run)
            monitor.already_announced(monitor.earlier.diagnoses if monitor.earlier else ())
        latest = reading.latest_metrics(run)
        wanted = reading.worth_reading(history, latest)
        for name in wanted:
            with monitor.lock:
                seen = history.last_step(name)
            if self._unread_past or (history.wants(name) and (seen is None or seen < latest[name][1])):
                series = reading.read_series(self._client, self._run_id, name)
                with monitor.lock:
                    history.rebase(series)
        known = monitor.earlier.metrics if monitor.earlier else {}
        with monitor.lock:
            for name, summary in reading.summaries_of_unread(latest, wanted, known).items():
                history.adopt_summary(name, summary)
            monitor.params = {**run.data.params, **monitor.params}
            monitor.tags = {**monitor.tags, **run.data.tags}
        monitor.rename(name=run.info.run_name or "", url=run_url(self._client.tracking_uri, run))
        self._unread_past = False

    def begin_closing(self, trained_here: bool) -> None:
        self._pending = None
        self._jobs.put(lambda: self._close(trained_here))
        self._jobs.put(None)
        self._start()

    def _close(self, trained_here: bool) -> None:
        try:
            run = self._client.get_run(self._run_id)
            self._catch_up(run)
            self._closing = self._closing_report(trained_here)
            stored.write(self._client, run, self._closing, stored.CLOSED, with_evidence=True)
            self._trouble = None
        except Exception as error:
            self._trouble = describe(error)
        finally:
            self._done.set()

    def _closing_report(self, trained_here: bool) -> Report:
        monitor = self._monitor
        monitor.collect(wait=True)
        ours, theirs = monitor.evidence, self._stored_evidence
        if trained_here or not theirs:
            monitor.evidence = {**theirs, **ours}
            monitor.earlier = monitor.earlier and replace(monitor.earlier, stopped=None)
        else:  # a later evaluation, or a launcher, must not replace what the training process saw
            crash = {"ending": ours["ending"]} if ours["ending"]["kind"] == "crash" else {}
            monitor.evidence = {**ours, **theirs, **crash}
            if monitor.earlier and monitor.earlier.own_settings is not None:
                monitor.rules = RuleSet(Config().updated(monitor.earlier.own_settings), lenient=True)
        return monitor.judge(finished=True)

    def finish_closing(self, deadline: float) -> Report:
        self._done.wait(max(0.0, deadline - time.monotonic()))
        return self._closing or self._monitor.look(finished=True)

    def save_locally_if_unwritten(self, report: Report) -> None:
        if (trouble := self._trouble) is None or report.status == "unknown":
            return
        failure = f"the report could not be written to run {self._run_id} ({trouble})."
        files = stored.files_of(report, with_evidence=True)
        for parent in (Path(), Path(tempfile.gettempdir())):
            with contextlib.suppress(OSError):
                folder = (parent / "mlflow-doctor-reports" / self._run_id).absolute()
                for name, text in files.items():
                    replace_file(folder / name, text)
                say(f"{failure} It is saved in {folder / 'report.json'}")
                return
        say(f"{failure} No local folder would take it either. The run is {report.status}: {report.summary}")
