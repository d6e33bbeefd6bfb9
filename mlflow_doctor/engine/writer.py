"""A live run's traffic with its store, in one thread, so that a slow or dead store holds up nothing else."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable, Mapping

from mlflow_doctor.core.errors import describe
from mlflow_doctor.core.report import Report
from mlflow_doctor.core.signals import ignoring, reraise_if_from_signal
from mlflow_doctor.core.threads import UnjoinableThread, start_thread
from mlflow_doctor.engine.store import RunStore

CLAIM_SECONDS = 5.0
"""A run that lasts this long is tagged as reporting for itself, so that `watch` and `scan` leave it alone."""
RETRY_SECONDS = 15.0
"""Between attempts at a write that failed, and between checks that what was written is still there."""
REFRESH_SECONDS = (30.0, 600.0)
"""A report whose verdict stands is written again for its newer steps. The wait doubles from the first to the second."""
_PAST_SECONDS = 30.0
"""How long checks of a resumed run wait for its earlier history."""
_TAGS_SHARE = 0.25
"""The last part of the closing time, which goes to the tags alone if the files have used up the rest."""


class StoreWriter:
    """Decides when a run's report is written, and writes it.

    `read_store` merges the store's state into the run. Its argument says whether to read the stored files too.
    `take_tags` is given the run's tags whenever a written verdict is looked after, as someone may have accepted it.
    """

    def __init__(
        self,
        store: RunStore,
        read_store: Callable[[bool], None],
        has_points: Callable[[], bool],
        take_tags: Callable[[Mapping[str, str]], None],
    ) -> None:
        self._store = store
        self._read_store = read_store
        self._has_points = has_points
        self._take_tags = take_tags
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._began: float | None = None
        self.has_unread_past = store.is_resumed
        self._has_thread = False
        self._is_claimed = False
        self._latest: Report | None = None
        self._written: Report | None = None
        self._refresh_at = 0.0
        self._refresh_wait = REFRESH_SECONDS[0]
        self._closing: Report | None = None
        self._closed = threading.Event()
        self._trouble: str | None = "the store did not answer in time"

    @property
    def has_written(self) -> bool:
        return self._is_claimed or self._latest is not None

    @property
    def knows_the_past(self) -> bool:
        """Whether checks may begin. A resumed run would look stuck at its lowest loss without its earlier history."""
        return not self.has_unread_past or time.monotonic() - (self._began or 0) > _PAST_SECONDS

    def start(self, when_read: Callable[[], None]) -> None:
        def read_past() -> None:
            self._read_past()
            when_read()

        if threading.main_thread().is_alive():  # At exit, closing is all that is left to do.
            if self.has_unread_past:
                self._submit(read_past)
            self._submit(self._store.prepare)

    def publish(self, report: Report) -> None:
        """Write the report soon if its verdict is new, and otherwise at the next refresh."""
        before = self._latest
        if report.verdict or before is not None:
            self._latest = report
            if before is None or report.verdict != before.verdict:
                self._submit(self._write_latest)

    def abandon(self) -> None:
        self._latest = None
        self._jobs.put(None)

    def begin_closing(self, judge: Callable[[], Report]) -> None:
        def close() -> None:
            try:
                self._read_store(True)
                self._closing = judge()
                self._store.write(self._closing, closing=True)
                self._trouble = None
            except Exception as error:
                reraise_if_from_signal()
                self._trouble = describe(error)
            finally:
                self._closed.set()

        self._latest = None
        self._submit(close)
        self._jobs.put(None)

    def finish_closing(self, deadline: float, judge: Callable[[], Report]) -> Report:
        def write_tags() -> None:
            with ignoring(Exception):
                if self._closing is None:
                    self._read_store(False)
                report = self._closing or judge()
                if not self._closed.is_set():
                    self._store.write(report, closing=True, files=False)

        if not self._closed.wait((1 - _TAGS_SHARE) * max(0.0, deadline - time.monotonic())):
            start_thread(write_tags, "mlflow-doctor-write")
            self._closed.wait(max(0.0, deadline - time.monotonic()))
        return self._closing or judge()

    def save_locally_if_unwritten(self, report: Report) -> None:
        trouble = self._trouble
        if trouble is not None and report.status != "unknown":
            self._store.save_locally(report, trouble)

    def _submit(self, job: Callable[[], None]) -> None:
        if self._began is None:
            self._began = time.monotonic()
            if self._store.allows_threads:
                self._has_thread = bool(start_thread(self._work, "mlflow-doctor-write", UnjoinableThread))
        if self._has_thread:
            self._jobs.put(job)
        else:
            self._run(job)

    def _work(self) -> None:
        while True:
            patience = CLAIM_SECONDS
            if self._is_claimed:
                patience = RETRY_SECONDS
            try:
                job = self._jobs.get(timeout=patience)
            except queue.Empty:
                job = self._write_latest
            if job is None:
                return
            self._run(job)

    def _run(self, job: Callable[[], None]) -> None:
        with ignoring(Exception):  # It is tried again later, and reported once if the last try fails.
            job()

    def _read_past(self) -> None:
        self._read_store(True)
        self.has_unread_past = False

    def _write_latest(self) -> None:
        report = self._latest
        written = self._written
        if report is None:
            if not self._is_claimed and self._has_points():
                self._store.claim()
                self._is_claimed = True
        elif self.has_unread_past:  # The report was made without the past, and must not replace what is stored.
            self._read_past()
            self._latest = None
        elif written is None or report.verdict != written.verdict:
            self._write(report, REFRESH_SECONDS[0])
        elif report.last_step != written.last_step and time.monotonic() >= self._refresh_at:
            self._write(report, min(2 * self._refresh_wait, REFRESH_SECONDS[1]))
        else:
            self._take_tags(self._store.restore(written))

    def _write(self, report: Report, refresh_wait: float) -> None:
        self._is_claimed = True
        self._store.write(report, closing=False)
        self._written = report
        self._refresh_wait = refresh_wait
        self._refresh_at = time.monotonic() + refresh_wait
