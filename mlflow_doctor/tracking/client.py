"""How a live run reaches its tracking store without disturbing the user's own use of it."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from mlflow_doctor.core.threads import is_our_thread, run_in_background
from mlflow_doctor.tracking import workspaces
from mlflow_doctor.tracking.dialects import is_server
from mlflow_doctor.tracking.forks import between_forks

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run as MlflowRun
    from mlflow.entities import RunInfo

_POOLS_FOR_THREADS = ("QueuePool", "NullPool")
"""SQLAlchemy's other pools hand one connection to every thread, or close one thread's connection from another."""


class RunClient:
    """An MlflowClient whose calls stay in the run's workspace, clear of forks, and on threads that are safe."""

    def __init__(self, client: MlflowClient) -> None:
        self._client = client
        self._workspace = workspaces.current()
        self.allows_threads = _allows_threads(client)

    def in_workspace(self) -> contextlib.AbstractContextManager[Any]:
        return workspaces.using(self._workspace)

    @contextlib.contextmanager
    def access(self) -> Iterator[None]:
        """Enter the workspace of the run and hold forks back. Raise if this thread may not use the store."""
        if not self.allows_threads and is_our_thread():
            raise RuntimeError("this tracking store cannot be used from a second thread")
        fork_guard: contextlib.AbstractContextManager[None]
        if is_server(self._client.tracking_uri):
            # A server holds no lock that a fork could inherit, and a dead one must not hold up every fork.
            fork_guard = contextlib.nullcontext()
        else:
            fork_guard = between_forks()
        with self.in_workspace(), fork_guard:
            yield

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._client, name)
        if not callable(found):
            return found

        def call(*args: Any, **kwargs: Any) -> Any:
            with self.access():
                return found(*args, **kwargs)

        return call


def direct_access(client: MlflowClient | RunClient) -> contextlib.AbstractContextManager[None]:
    """Return the context for whatever reaches the store other than through the client's methods."""
    if isinstance(client, RunClient):
        return client.access()
    return contextlib.nullcontext()


def _allows_threads(client: MlflowClient) -> bool:
    engine = getattr(client._tracking_client.store, "engine", None)
    if engine is None:
        return True
    if engine.name == "sqlite":
        database = engine.url.database or ":memory:"
        if ":memory:" in database or "memory" in engine.url.query.values():
            return False  # An in-memory database belongs to one connection, whatever the pool.
    return type(engine.pool).__name__ in _POOLS_FOR_THREADS


@dataclass(frozen=True, eq=False)
class TrackedRun:
    """A live run's address in its tracking store."""

    client: RunClient
    run_id: str
    tracking_uri: str
    known: MlflowRun | None = None
    """The run as MLflow returned it, if we saw that. Otherwise the store is asked on first use."""

    @cached_property
    def _info(self) -> RunInfo:
        run = self.known or self.client.get_run(self.run_id)
        return run.info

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
