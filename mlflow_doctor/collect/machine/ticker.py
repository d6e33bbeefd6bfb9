"""One slow clock for all the runs of a process. Its thread lives only while someone listens."""

import contextlib
import os
import threading
from collections.abc import Callable

from mlflow_doctor.core.threads import UnjoinableThread

SECONDS = 15.0


class _Ticker:
    """Calls each listener every `SECONDS`, on one thread."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget the listeners and the lock, as the child of a fork must."""
        self._lock = threading.Lock()
        self._listeners: dict[Callable[[], None], None] = {}
        self._stop = threading.Event()

    def add(self, listener: Callable[[], None]) -> None:
        with self._lock:
            if not self._listeners:
                self._stop = threading.Event()
                thread = UnjoinableThread(target=self._run, args=(self._stop,), name="mlflow-doctor-usage", daemon=True)
                thread.start()
            self._listeners[listener] = None

    def remove(self, listener: Callable[[], None]) -> None:
        with self._lock:
            self._listeners.pop(listener, None)
            if not self._listeners:
                self._stop.set()

    def _run(self, stop: threading.Event) -> None:
        while not stop.wait(SECONDS):
            with self._lock:
                listeners = list(self._listeners)
            for listener in listeners:
                # A reading that fails is a gap in the samples, and a rule with too few of them says so.
                with contextlib.suppress(Exception):
                    listener()


ticker = _Ticker()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=ticker.reset)
