"""Keeps a fork from falling in the middle of one of our calls to a local store."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator

_FORK_WAIT = 2.0


class _ForkLock:
    """Makes a fork and our calls to the store wait for each other.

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
        """Hold forks back while the block runs."""
        me = threading.get_ident()
        # A fork inside the block resets both in the child, which must still leave the ones that it entered.
        changed = self._changed
        inside = self._inside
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


_lock = _ForkLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.before_fork, after_in_parent=_lock.after_fork, after_in_child=_lock.reset)


between_forks = _lock.held
