"""Our threads, which are daemons whose names begin with `mlflow-doctor`.

A script that waits for `threading.active_count()` to fall to 1 inside a run would wait for ever.

The names of a live run's threads end in their jobs:

- `check` judges when a check is due, and prints. With `stop_on`, or in a `Doctor`, the user's thread does this.
- `write` writes to the store. If it is stuck at the end, a second writes the tags.
- `watchdog` looks for a hang once a second, and `ranks` exchanges values between ranks.
- `usage` samples memory, disks and GPUs while any run is open.
- `machine`, `source`, `references`, `importance` and `data` each gather their evidence, and then end.
- `import` imports the probe at the first step, out of the reach of signal handlers.
"""

from __future__ import annotations

import contextvars
import sys
import threading
from collections.abc import Callable
from importlib import import_module

from mlflow_doctor.core.signals import ignoring, reraise_if_from_signal

_IMPORT_SECONDS = 5.0
"""The wait has an end, since the caller may itself be halfway through importing something that the thread needs."""


class UnjoinableThread(threading.Thread):
    """A thread that lasts as long as a run. `join` returns at once, for scripts that join every thread."""

    def join(self, timeout: float | None = None) -> None:
        pass


def start_thread(
    work: Callable[[], None], name: str, kind: type[threading.Thread] = threading.Thread
) -> threading.Thread | None:
    """Start `work` with the caller's context variables. Return None if no thread can be started, as at exit."""
    thread = kind(target=contextvars.copy_context().run, args=(work,), name=name, daemon=True)
    try:
        thread.start()
    except RuntimeError:
        reraise_if_from_signal()
        return None
    return thread


def run_in_background(work: Callable[[], None], name: str) -> threading.Thread | None:
    """Start work that comes to an end. It is done in this thread if no other can be started."""
    thread = start_thread(work, name)
    if thread is None:
        work()
    return thread


def import_aside(*modules: str) -> None:
    """Import the modules in another thread and wait for it, so that no signal handler runs in the middle of that.

    Python's import machinery can swallow a handler's exception, and even leave its lock held for good. A module that
    fails here fails again in the caller's own import statement.
    """

    def work() -> None:
        with ignoring(Exception):
            for name in missing:
                import_module(name)

    missing = [name for name in modules if name not in sys.modules]
    if not missing:
        return
    thread = start_thread(work, "mlflow-doctor-import")
    if thread is not None:
        thread.join(_IMPORT_SECONDS)


def is_our_thread() -> bool:
    return threading.current_thread().name.startswith("mlflow-doctor")
