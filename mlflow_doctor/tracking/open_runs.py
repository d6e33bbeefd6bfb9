"""The MLflow runs that are open in this process. Importing this module imports no MLflow."""

from __future__ import annotations

import os
import sys
import threading
from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from mlflow_doctor.engine.live_run import LiveRun
from mlflow_doctor.engine.ruleset import rules_in_force
from mlflow_doctor.tracking.endings import identity

if TYPE_CHECKING:
    from mlflow_doctor.tracking.live_store import LiveStore

_MOST_UNSTARTED = 64
"""A script that adds a score to each of a thousand old runs should not be left holding all of them."""
_MOST_IDLE = 8
"""A launcher that creates a thousand runs for other jobs should not get threads for each."""


@dataclass(frozen=True, eq=False)
class OpenRun:
    run_id: str
    live: LiveRun
    store: LiveStore
    opened_by: int
    """The thread that opened it."""
    handling_at_start: object
    """The exception that was being handled when it was created, which is not this run's crash."""

    def start(self, run: Any) -> None:
        self.store.remember(run)
        self.live.describe(name=run.info.run_name or "", url=self.store.url_of(run))
        self.live.record_tags(run.data.tags)
        self.live.start()


_open: dict[str, OpenRun] = {}
_parents: set[str] = set()
"""In a forked worker: the runs that belong to the process it was forked from."""
_ended_during_error: deque[tuple[str, str, Any]] = deque(maxlen=16)
_lock = threading.RLock()


def find(run_id: str) -> OpenRun | None:
    return _open.get(run_id)


def newest() -> OpenRun | None:
    return next((each for each in reversed(list(_open.values())) if each.live.is_started), None)


def create(tracking_uri: str, run: Any) -> OpenRun:
    idle = sum(each.live.is_started and each.live.is_idle() for each in list(_open.values()))
    opened = _add(tracking_uri, run.info.run_id, is_resumed=False)
    if idle < _MOST_IDLE:
        opened.start(run)
    return opened


def find_or_adopt(tracking_uri: str, run_id: str) -> OpenRun | None:
    """A run that we did not see created is taken up on its first write."""
    if run_id in _open or run_id in _parents:
        return _open.get(run_id)
    import mlflow

    with _lock:
        if run_id not in _open:
            opened, resumed = _add(tracking_uri, run_id, is_resumed=True), mlflow.active_run()
            if resumed is not None and resumed.info.run_id == run_id:
                opened.start(resumed)
        return _open.get(run_id)


def _add(tracking_uri: str, run_id: str, is_resumed: bool) -> OpenRun:
    from mlflow_doctor.tracking.live_store import LiveStore

    for oldest in [each for each in list(_open.values()) if not each.live.is_started][:-_MOST_UNSTARTED]:
        forget(oldest)
    store, handling = LiveStore(tracking_uri, run_id, is_resumed), None if is_resumed else identity(sys.exc_info()[1])
    live = LiveRun(rules_in_force(), run_id, store)
    opened = _open[run_id] = OpenRun(run_id, live, store, threading.get_ident(), handling)
    return opened


def forget(opened: OpenRun) -> None:
    _open.pop(opened.run_id, None)


def abandon_all() -> None:
    for opened in list(_open.values()):
        forget(opened)
        opened.live.abandon()


def note_ended_during(tracking_uri: str, run_id: str, error: BaseException) -> None:
    """The run was ended as FINISHED while this exception was in flight. It crashed if that ends the process."""
    _ended_during_error.append((tracking_uri, run_id, identity(error)))


def to_close_at_exit(uncaught: BaseException | None) -> list[OpenRun]:
    started = [each for each in list(_open.values()) if each.live.is_started]
    closing = [each for each in started if uncaught is not None or not each.live.is_idle(collect=True)]
    while _ended_during_error:
        tracking_uri, run_id, seen = _ended_during_error.pop()
        if seen == identity(uncaught) and (opened := find_or_adopt(tracking_uri, run_id)) and opened not in closing:
            closing.append(opened)
    for opened in closing:
        forget(opened)
    return closing


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    _parents.update(_open)
    _open.clear()
    _ended_during_error.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
