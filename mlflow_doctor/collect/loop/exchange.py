"""Carries small values between ranks through a key-value store, never through a collective.

Each rank overwrites one key of its own. All traffic is on a daemon thread with its own connection, and a key is
read only once it exists, so neither a silent rank nor a dead store can hold training up.
"""

from __future__ import annotations

import atexit
import json
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from mlflow_doctor.core.errors import describe

Messages = dict[str, Any]
"""What a rank has published lately, by a key that means the same moment on every rank."""
Reader = Callable[[int, Messages, Messages], None]

_KEPT = 16
_PATIENCE = 0.5
"""Seconds to wait for a rank that is a little behind."""
_POLL_SECONDS = 0.02


class RankExchange:
    def __init__(self, rank: int, connect: Callable[[], Any], is_connected: Callable[[], bool]) -> None:
        """`connect` returns a store with `set`, `check` and `get`."""
        self.failure: str | None = None
        self._rank, self._connect, self._is_connected = rank, connect, is_connected
        self._published: Messages = {}
        self._job: tuple[Sequence[int], Reader] | None = None
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        atexit.register(self.wait)  # A thread that is inside the store when Python exits aborts the process.

    def publish(self, key: str, message: Any, peers: Sequence[int], read: Reader) -> None:
        """Also call `read(peer, ours, theirs)` later, from another thread, for each peer that answers."""
        with self._lock:
            self._published = dict([*self._published.items(), (key, message)][-_KEPT:])
            self._job = peers, read
            if self._thread is None and self.failure is None:
                self._thread = threading.Thread(target=self._work, name="mlflow-doctor-ranks", daemon=True)
                self._thread.start()

    def wait(self) -> None:
        if (thread := self._thread) is not None:
            thread.join(4 * _PATIENCE)

    def _work(self) -> None:
        store = None
        while True:
            with self._lock:
                job, self._job, published = self._job, None, self._published
                if job is None or self.failure:
                    self._thread = None
                    return
            try:
                store = store or self._connect()
                self._exchange(store, published, *job)
            except Exception as error:
                if self._is_connected():
                    self.failure = f"the ranks' store could not be used: {describe(error)}"

    def _exchange(self, store: Any, ours: Messages, peers: Sequence[int], read: Reader) -> None:
        store.set(str(self._rank), json.dumps(ours))
        behind, deadline = list(peers), time.monotonic() + _PATIENCE
        while behind:
            for peer in [peer for peer in behind if store.check([str(peer)])]:  # A bare `get` would block.
                theirs = json.loads(store.get(str(peer)))
                read(peer, ours, theirs)
                if next(reversed(ours)) in theirs:
                    behind.remove(peer)
            if behind and (self._job is not None or time.monotonic() > deadline or not self._is_connected()):
                return
            time.sleep(_POLL_SECONDS if behind else 0)
