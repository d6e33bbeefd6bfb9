"""How a live run reaches its tracking store without disturbing the user's own use of it."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from mlflow_doctor.core.threads import is_our_thread, run_in_background
from mlflow_doctor.tracking import workspaces
from mlflow_doctor.tracking.dialects import is_server
from mlflow_doctor.tracking.forks import between_forks

_POOLS_FOR_THREADS = ("QueuePool", "NullPool")
"""SQLAlchemy's other pools hand one connection to every thread, or close one thread's connection from another."""


class RunClient:
    """An MlflowClient whose calls stay in the run's workspace, clear of forks, and on threads that are safe."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self._workspace = workspaces.current()
        self.allows_threads = _allows_threads(client)

    def in_workspace(self) -> contextlib.AbstractContextManager[Any]:
        return workspaces.using(self._workspace)

    @contextlib.contextmanager
    def access(self) -> Iterator[None]:
        if not self.allows_threads and is_our_thread():
            raise RuntimeError("this tracking store cannot be used from a second thread")
        # A server holds no lock that a fork could inherit, and a dead one must not hold up every fork.
        with self.in_workspace(), contextlib.nullcontext() if is_server(self._client.tracking_uri) else between_forks():
            yield

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._client, name)
        if not callable(found):
            return found

        def call(*args: Any, **kwargs: Any) -> Any:
            with self.access():
                return found(*args, **kwargs)

        return call


def direct_access(client: Any) -> contextlib.AbstractContextManager[None]:
    """Wrap in this whatever reaches the store other than through the client's methods."""
    return client.access() if isinstance(client, RunClient) else contextlib.nullcontext()


def _allows_threads(client: Any) -> bool:
    engine = getattr(client._tracking_client.store, "engine", None)
    if engine is None:
        return True
    # An in-memory database belongs to one connection, whatever the pool.
    url = engine.url
    in_memory = engine.name == "sqlite" and (
        ":memory:" in (url.database or ":memory:") or "memory" in url.query.values()
    )
    return type(engine.pool).__name__ in _POOLS_FOR_THREADS and not in_memory


@dataclass(frozen=True, eq=False)
class TrackedRun:
    """A live run's address in its tracking store."""

    client: RunClient
    run_id: str
    tracking_uri: str
    known: Any = None
    """The run as MLflow returned it, if we saw that. Otherwise the store is asked on first use."""

    @cached_property
    def _info(self) -> Any:
        return (self.known or self.client.get_run(self.run_id)).info

    @property
    def experiment_id(self) -> str:
        return self._info.experiment_id

    @property
    def artifact_uri(self) -> str:
        return self._info.artifact_uri

    def in_background(self, work: Callable[[], None], name: str) -> threading.Thread | None:
        """Do work that uses the store in a new thread, or in this one if the store allows no other."""

        def in_workspace() -> None:
            with self.client.in_workspace():
                work()

        if self.client.allows_threads:
            return run_in_background(in_workspace, name)
        in_workspace()
        return None
