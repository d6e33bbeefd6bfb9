"""The runs that are open in this process. Importing this module imports no MLflow."""

from __future__ import annotations

import os
import threading
from collections import deque
from typing import TYPE_CHECKING, Any

from mlflow_doctor.tracking.endings import identity

if TYPE_CHECKING:
    from mlflow_doctor.tracking.session import Session

# A script that adds a score to each of a thousand old runs should not be left holding a thousand sessions.
_MOST_PASSIVE = 64
# Nor should a launcher that creates a thousand runs for other jobs get threads for each.
_MOST_IDLE = 8

_open: dict[str, Session] = {}
_parents: set[str] = set()
"""In a forked worker: the runs that belong to the process it was forked from."""
_suspects: deque[tuple[str, str, Any]] = deque(maxlen=16)
_lock = threading.RLock()


def find(run_id: str) -> Session | None:
    return _open.get(run_id)


def newest() -> Session | None:
    return next((session for session in reversed(list(_open.values())) if session.is_active), None)


def create(tracking_uri: str, run: Any) -> Session:
    from mlflow_doctor.tracking.session import Session

    _drop_oldest_passive()
    idle = sum(each.is_active and each.is_idle for each in list(_open.values()))
    session = _open[run.info.run_id] = Session(tracking_uri, run.info.run_id, created=run)
    if idle < _MOST_IDLE:
        session.activate(run)
    return session


def _drop_oldest_passive() -> None:
    for session in [each for each in list(_open.values()) if not each.is_active][:-_MOST_PASSIVE]:
        forget(session)


def find_or_adopt(tracking_uri: str, run_id: str) -> Session | None:
    """A run that we did not see created is taken up on its first write."""
    if run_id in _open or run_id in _parents:
        return _open.get(run_id)
    import mlflow

    from mlflow_doctor.tracking.session import Session

    with _lock:
        if run_id not in _open:
            _drop_oldest_passive()
            session = _open[run_id] = Session(tracking_uri, run_id)
            resumed = mlflow.active_run()
            if resumed is not None and resumed.info.run_id == run_id:
                session.activate(resumed)
        return _open.get(run_id)


def forget(session: Session) -> None:
    _open.pop(session.run_id, None)


def abandon_all() -> None:
    for session in list(_open.values()):
        forget(session)
        session.abandon()


def suspect(tracking_uri: str, run_id: str, error: BaseException) -> None:
    """Remember a run that was ended as FINISHED while this exception was in flight."""
    _suspects.append((tracking_uri, run_id, identity(error)))


def to_close_at_exit(uncaught: BaseException | None) -> list[Session]:
    active = [session for session in list(_open.values()) if session.is_active]
    for each in active:
        each.monitor.collect(wait=False)  # a loop may have been seen since the last look
    closing = [each for each in active if uncaught is not None or not each.is_idle]
    while _suspects:
        tracking_uri, run_id, seen = _suspects.pop()
        if seen == identity(uncaught) and (session := find_or_adopt(tracking_uri, run_id)) and session not in closing:
            closing.append(session)
    for session in closing:
        forget(session)
    return closing


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    _parents.update(_open)
    _open.clear()
    _suspects.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
