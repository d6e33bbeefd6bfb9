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
from dataclasses import dataclass
from typing import Any, Protocol

from mlflow_doctor.collect.loop.values import newest
from mlflow_doctor.core.errors import describe

Messages = dict[str, dict[str, Any]]
"""What a rank has published lately, by a key that means the same moment on every rank."""
Reader = Callable[[int, Messages, Messages], None]
"""Is given another rank's number, our messages and its messages."""

_KEPT_MESSAGES = 16
_PATIENCE = 0.5
"""The seconds to wait for a rank that is a little behind."""
_POLL_SECONDS = 0.02


class Store(Protocol):
    """The part of `torch.distributed.Store` that is used. Getting a key that does not exist blocks."""

    def set(self, key: str, value: str) -> None: ...

    def check(self, keys: list[str]) -> bool: ...

    def get(self, key: str) -> bytes: ...

    def multi_get(self, keys: list[str]) -> list[bytes]: ...


@dataclass(frozen=True)
class _Job:
    messages: Messages
    peers: Sequence[int]
    read: Reader


class RankExchange:
    """Publishes this rank's messages, and fetches those of other ranks."""

    def __init__(self, rank: int, connect: Callable[[], Store], is_connected: Callable[[], bool]) -> None:
        self.failure: str | None = None
        self._rank = rank
        self._connect = connect
        self._is_connected = is_connected
        self._published: Messages = {}
        self._next_job: _Job | None = None
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        atexit.register(self.wait)  # A thread that is inside the store when Python exits aborts the process.

    def publish(self, key: str, message: dict[str, Any], peers: Sequence[int], read: Reader) -> None:
        """Publish the message, and have `read` called from another thread for each of the peers that answers."""
        with self._lock:
            self._published = newest({**self._published, key: message}, _KEPT_MESSAGES)
            self._next_job = _Job(self._published, peers, read)
            if self._thread is None and self.failure is None:
                self._thread = threading.Thread(target=self._work, name="mlflow-doctor-ranks", daemon=True)
                self._thread.start()

    def wait(self) -> None:
        """Wait a moment for the exchange that is under way."""
        thread = self._thread
        if thread is not None:
            thread.join(4 * _PATIENCE)

    def _work(self) -> None:
        store = None
        while job := self._take_job():
            try:
                store = store or self._connect()
                self._exchange(store, job)
            except Exception as error:
                if self._is_connected():
                    self.failure = f"the ranks' store could not be used: {describe(error)}"

    def _take_job(self) -> _Job | None:
        """Return the next job. If there is none, the thread counts as ended, so that the next job starts another."""
        with self._lock:
            job = self._next_job
            self._next_job = None
            if job is None or self.failure:
                self._thread = None
                return None
            return job

    def _exchange(self, store: Store, job: _Job) -> None:
        store.set(str(self._rank), json.dumps(job.messages))
        deadline = time.monotonic() + _PATIENCE
        behind = _read_peers(store, job, job.peers)
        while behind and self._next_job is None and time.monotonic() <= deadline and self._is_connected():
            time.sleep(_POLL_SECONDS)
            behind = _read_peers(store, job, behind)


def _read_peers(store: Store, job: _Job, peers: Sequence[int]) -> list[int]:
    """Read what the peers have published, and return those that have not reached our latest message."""
    latest_key = next(reversed(job.messages))
    behind = []
    for peer in peers:
        theirs = {}
        if store.check([str(peer)]):
            theirs = json.loads(store.get(str(peer)))
            job.read(peer, job.messages, theirs)
        if latest_key not in theirs:
            behind.append(peer)
    return behind
