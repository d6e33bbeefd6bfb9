"""The MLflow runs that are open in this process. Importing this module imports no MLflow.

A process that only evaluates, or only launches another, leaves the training process's evidence and settings in place. A
forked worker writes nothing to its parent's run, but runs that it creates itself are checked. A run that is only
created here, for a job elsewhere, is left alone. One that is still open when the script ends is reported at exit,
before Python shuts down the thread pools that an upload to S3 needs, and its status stays as it is.
"""

from __future__ import annotations

import os
import sys
import threading
from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING

from mlflow_doctor.engine.live_run import LiveRun
from mlflow_doctor.engine.ruleset import rules_in_force
from mlflow_doctor.tracking.endings import identity

if TYPE_CHECKING:
    from mlflow.entities import Run as MlflowRun

    from mlflow_doctor.tracking.live_store import LiveStore

_MOST_UNSTARTED = 64
"""A script that adds a score to each of a thousand old runs should not be left holding all of them."""
_MOST_IDLE = 8
"""A launcher that creates a thousand runs for other jobs should not get threads for each."""


@dataclass(frozen=True, eq=False)
class OpenRun:
    """An MLflow run that this process writes to, and the live run that judges it."""

    run_id: str
    live: LiveRun
    store: LiveStore
    opened_by: int
    """The thread that opened it."""
    handling_at_start: object
    """The exception that was being handled when it was created, which is not this run's crash."""

    def start(self, run: MlflowRun) -> None:
        self.store.remember(run)
        self.live.describe(name=run.info.run_name or "", url=self.store.url_of(run))
        self.live.record_tags(run.data.tags)
        self.live.start()


_open: dict[str, OpenRun] = {}
_parents: set[str] = set()
"""In a forked worker: the runs that belong to the process it was forked from."""
_ended_during_error: deque[tuple[str, str, object]] = deque(maxlen=16)
"""The tracking URI and the id of each run that was ended during an exception, and that exception's identity."""
_lock = threading.RLock()


def find(run_id: str) -> OpenRun | None:
    return _open.get(run_id)


def newest() -> OpenRun | None:
    """Return the run that was opened last, among those that have started."""
    for opened in reversed(_snapshot()):
        if opened.live.is_started:
            return opened
    return None


def _snapshot() -> list[OpenRun]:
    """Return the open runs, oldest first, in a list that no other thread changes."""
    return list(_open.values())


def create(tracking_uri: str, run: MlflowRun) -> OpenRun:
    """Open a run that MLflow has just created, and start it unless too many others are idle."""
    idle = sum(each.live.is_started and each.live.is_idle() for each in _snapshot())
    opened = _add(tracking_uri, run.info.run_id, is_resumed=False)
    if idle < _MOST_IDLE:
        opened.start(run)
    return opened


def find_or_adopt(tracking_uri: str, run_id: str) -> OpenRun | None:
    """Return the open run. One that we did not see created is taken up here, on its first write."""
    if run_id in _open or run_id in _parents:
        return _open.get(run_id)
    import mlflow

    with _lock:
        if run_id not in _open:
            opened = _add(tracking_uri, run_id, is_resumed=True)
            active = mlflow.active_run()
            if active is not None and active.info.run_id == run_id:
                opened.start(active)
        return _open.get(run_id)


def _add(tracking_uri: str, run_id: str, is_resumed: bool) -> OpenRun:
    from mlflow_doctor.tracking.live_store import LiveStore

    unstarted = [each for each in _snapshot() if not each.live.is_started]
    for oldest in unstarted[:-_MOST_UNSTARTED]:
        forget(oldest)
    store = LiveStore(tracking_uri, run_id, is_resumed)
    handling = None
    if not is_resumed:
        handling = identity(sys.exc_info()[1])
    opened = OpenRun(
        run_id=run_id,
        live=LiveRun(rules_in_force(), run_id, store),
        store=store,
        opened_by=threading.get_ident(),
        handling_at_start=handling,
    )
    _open[run_id] = opened
    return opened


def forget(opened: OpenRun) -> None:
    _open.pop(opened.run_id, None)


def abandon_all() -> None:
    for opened in _snapshot():
        forget(opened)
        opened.live.abandon()


def note_ended_during(tracking_uri: str, run_id: str, error: BaseException) -> None:
    """Note that a run was ended as FINISHED with this exception in flight. It crashed if that ends the process."""
    _ended_during_error.append((tracking_uri, run_id, identity(error)))


def to_close_at_exit(uncaught: BaseException | None) -> list[OpenRun]:
    """Forget and return the runs that need a closing report. `uncaught` is the exception that ends the process."""
    closing = [each for each in _snapshot() if each.live.is_started]
    if uncaught is None:
        closing = [each for each in closing if not each.live.is_idle(collect=True)]
    while _ended_during_error:
        tracking_uri, run_id, in_flight = _ended_during_error.pop()
        if in_flight != identity(uncaught):
            continue
        crashed = find_or_adopt(tracking_uri, run_id)
        if crashed and crashed not in closing:
            closing.append(crashed)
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
