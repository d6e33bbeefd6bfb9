"""Carries checksums between ranks through torch.distributed's key-value store, never through a collective.

Each rank overwrites one key of its own. All traffic is on a daemon thread with its own connection, and a key is
read only once it exists, so neither a silent rank nor a dead store can hold training up.
"""

from __future__ import annotations

import atexit
import itertools
import json
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from mlflow_doctor.core.errors import describe

Letters = dict[str, Any]
"""What a rank has seen lately, by a key that means the same moment on every rank."""

_generations = itertools.count()
_KEPT = 16
_PATIENCE = 0.5  # seconds to wait for a rank that is a little behind


class Mailbox:
    def __init__(self) -> None:
        # torchrun's store outlives a process group and a restart, and what was left in it must not be read again.
        self._prefix = f"mlflow-doctor/1/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_generations)}"
        self.rank = dist.get_rank()
        self.failure: str | None = None
        self._outbox: Letters = {}
        self._job: tuple[Sequence[int], Callable[[int, Letters, Letters], None]] | None = None
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._connection: Any = None
        atexit.register(self.wait)  # a thread that is inside the store when Python exits aborts the process

    def post(self, key: str, letter: Any, peers: Sequence[int], read: Callable[[int, Letters, Letters], None]) -> None:
        """Publish, and later call `read(peer, ours, theirs)` from another thread for each peer that answers."""
        with self._lock:
            self._outbox = dict([*self._outbox.items(), (key, letter)][-_KEPT:])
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
                job, self._job, outbox = self._job, None, self._outbox
                if job is None or self.failure:
                    self._thread = None
                    return
            try:
                store = store or self._connect()
                self._exchange(store, outbox, *job)
            except Exception as error:
                if dist.is_initialized():
                    self.failure = f"the ranks' store could not be used: {describe(error)}"

    def _connect(self) -> Any:
        if self._connection is not None:
            return self._connection
        shared = dist.distributed_c10d._get_default_store()
        store = dist.PrefixStore(self._prefix, shared.clone())
        # A FileStore removes its file only when nobody holds it, and a later group may use the same path.
        if isinstance(getattr(shared, "_underlying_non_prefix_store", None), dist.TCPStore):
            self._connection = store
        return store

    def _exchange(self, store: Any, ours: Letters, peers: Sequence[int], read: Any) -> None:
        store.set(str(self.rank), json.dumps(ours))
        behind, deadline = list(peers), time.monotonic() + _PATIENCE
        while behind:
            for peer in [peer for peer in behind if store.check([str(peer)])]:  # a bare `get` would block
                theirs = json.loads(store.get(str(peer)))
                read(peer, ours, theirs)
                if next(reversed(ours)) in theirs:
                    behind.remove(peer)
            if behind and (self._job is not None or time.monotonic() > deadline or not dist.is_initialized()):
                return
            time.sleep(0.02 if behind else 0)
