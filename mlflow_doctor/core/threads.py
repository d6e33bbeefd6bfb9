"""Our threads, which are daemons whose names begin with `mlflow-doctor`."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable

from mlflow_doctor.core.signals import reraise_if_from_signal


class UnjoinableThread(threading.Thread):
    """For a thread that lasts as long as a run. A script that joins every thread would wait for it for ever."""

    def join(self, timeout: float | None = None) -> None:
        pass


def start_thread(
    work: Callable[[], None], name: str, kind: type[threading.Thread] = threading.Thread
) -> threading.Thread | None:
    """Start `work` with the caller's context variables. Returns None if no thread can be started, as at exit."""
    thread = kind(target=contextvars.copy_context().run, args=(work,), name=name, daemon=True)
    try:
        thread.start()
    except RuntimeError:
        reraise_if_from_signal()
        return None
    return thread


def run_in_background(work: Callable[[], None], name: str) -> threading.Thread | None:
    """For work that comes to an end. It is done in this thread if no other can be started."""
    thread = start_thread(work, name)
    if thread is None:
        work()
    return thread


def is_our_thread() -> bool:
    return threading.current_thread().name.startswith("mlflow-doctor")
