"""Work on the store off the user's thread, in a way that survives a fork and the end of the interpreter."""

from __future__ import annotations

import contextlib
import contextvars
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

_FORK_WAIT = 2.0


class _ForkGate:
    """Keeps a fork from falling in the middle of one of our store calls.

    The child would inherit SQLite's lock without the thread that holds it, and could never write again.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._changed = threading.Condition()
        self._inside: list[int] = []
        self._forking = 0

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        me, changed, inside = threading.get_ident(), self._changed, self._inside
        with changed:
            changed.wait_for(lambda: not self._forking or me in inside, _FORK_WAIT)
            inside.append(me)
        try:
            yield
        finally:
            with changed:
                inside.remove(me)
                changed.notify_all()

    def before_fork(self) -> None:
        me = threading.get_ident()
        with self._changed:
            self._forking += 1
            self._changed.wait_for(lambda: all(thread == me for thread in self._inside), _FORK_WAIT)

    def after_fork(self) -> None:
        with self._changed:
            self._forking -= 1
            self._changed.notify_all()


_gate = _ForkGate()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_gate.before_fork, after_in_parent=_gate.after_fork, after_in_child=_gate.reset)


between_forks = _gate.held


def guarded(tracking_uri: str) -> contextlib.AbstractContextManager[None]:
    """Wrap each store call in this. A server needs no guard, and a dead one must not hold up every fork."""
    return contextlib.nullcontext() if tracking_uri.startswith(("http", "databricks")) else between_forks()


class GuardedClient:
    """An MlflowClient whose every call is `guarded`."""

    def __init__(self, client: Any) -> None:
        self._client = client

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._client, name)
        if not callable(found):
            return found

        def call(*args: Any, **kwargs: Any) -> Any:
            with guarded(self._client.tracking_uri):
                return found(*args, **kwargs)

        return call


def in_thread(
    work: Callable[[], None], name: str, kind: type[threading.Thread] = threading.Thread
) -> threading.Thread | None:
    """Start `work` in a daemon thread that sees the caller's MLflow workspace. Returns None if it ran here instead."""
    thread = kind(target=contextvars.copy_context().run, args=(work,), name=name, daemon=True)
    try:
        thread.start()
    except RuntimeError:  # Python 3.12 starts no thread at exit
        work()
        return None
    return thread
