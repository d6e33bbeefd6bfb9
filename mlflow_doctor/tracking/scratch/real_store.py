"""Opens a store that the script names, without writing to it and without waiting long for it."""

from __future__ import annotations

import contextlib
import importlib
import logging
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, TypeVar

from mlflow.store.db.db_types import DATABASE_ENGINES
from mlflow.utils.uri import get_uri_scheme

from mlflow_doctor.core.errors import describe
from mlflow_doctor.core.secrets import without_secrets
from mlflow_doctor.tracking.scratch.locations import store_path, with_sqlite_file

Result = TypeVar("Result")
Store = Any
"""MLflow's tracking, registry and workspace stores share no base class."""

FIRST_ANSWER_SECONDS = 5.0
_READING_STATEMENTS = ("SELECT", "WITH", "PRAGMA", "SHOW", "DESCRIBE", "SET")

_logger = logging.getLogger("mlflow.doctor")  # MLflow prints what is logged under its name.
_opening = threading.local()


class RealStore:
    """A store that the script names. It is opened only if the script needs something from it."""

    def __init__(self, uri: str, silence_mark: Path) -> None:
        """`silence_mark` is a file that tells the script's other processes not to wait for this store again."""
        self._uri = uri
        self._path = store_path(uri)  # The script may change its working folder before the store is opened.
        self._silence_mark = silence_mark

    def open(
        self,
        build: Callable[[str], Store],
        read_folder: Callable[[Path], Store | None],
        greet: Callable[[Store], object],
    ) -> Store | None:
        """Return the store, or None if it does not exist or cannot be read.

        `build` is MLflow's way to open a URI, `read_folder` opens a file store, and `greet` makes a first request.
        """
        if self._silence_mark.exists():
            return None
        scheme = get_uri_scheme(self._uri)
        try:
            if scheme == "sqlite":
                if self._path is None or not self._path.exists():
                    return None
                return _open_database(with_sqlite_file(self._uri, self._path), build)
            if self._path is not None:
                return read_folder(self._path)
            if scheme in DATABASE_ENGINES:
                return _open_database(self._uri, build)
            return _open_server(self._uri, build, greet)
        except Exception as error:
            if isinstance(error, TimeoutError):
                self._silence_mark.touch()
            message = f"mlflow-doctor: {self._uri} cannot be read, so it counts as empty: {describe(error)}"
            _logger.warning(without_secrets(message))
            return None


def _open_server(uri: str, build: Callable[[str], Store], greet: Callable[[Store], object]) -> Store:
    if uri.startswith("databricks"):
        importlib.import_module("databricks.sdk")  # This takes seconds, which are not the server's.

    def first_contact() -> Store:
        store = build(uri)
        greet(store)
        return store

    with _one_retry():
        return _in_time(first_contact)


def _open_database(uri: str, build: Callable[[str], Store]) -> Store | None:
    import sqlalchemy

    engine = sqlalchemy.create_engine(uri, poolclass=sqlalchemy.NullPool)
    _in_time(lambda: engine.connect().close())  # MLflow would retry for over a minute.
    if not sqlalchemy.inspect(engine).has_table("runs"):
        return None

    from mlflow.store.db import utils

    if not utils._all_tables_exist(engine):
        utils._verify_schema(engine)  # MLflow would migrate a database of an older release.
    if not sqlalchemy.event.contains(sqlalchemy.Engine, "before_cursor_execute", _refuse_writes):
        sqlalchemy.event.listen(sqlalchemy.Engine, "before_cursor_execute", _refuse_writes)
    _opening.is_on = True
    try:
        return build(uri)
    finally:
        _opening.is_on = False


def _refuse_writes(connection: object, cursor: object, statement: str, *details: object) -> None:
    """Stop MLflow from adding what it finds missing in a database that it opens, such as the default experiment."""
    is_read = statement.lstrip().upper().startswith(_READING_STATEMENTS)
    if getattr(_opening, "is_on", False) and not is_read:
        raise PermissionError("MLflow would have to write to it first")


def _in_time(action: Callable[[], Result]) -> Result:
    """Do `action`, or raise TimeoutError. The thread is a daemon, so one that is left waiting holds up no exit."""
    outcome: Future[Result] = Future()

    def attempt() -> None:
        try:
            outcome.set_result(action())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=attempt, name="mlflow-doctor-first-contact", daemon=True).start()
    if wait([outcome], FIRST_ANSWER_SECONDS).not_done:
        raise TimeoutError(f"it did not answer in {FIRST_ANSWER_SECONDS:g} s")
    return outcome.result()


@contextlib.contextmanager
def _one_retry() -> Iterator[None]:
    """Let a refused connection fail at once. MLflow reads this setting only from the environment."""
    name = "MLFLOW_HTTP_REQUEST_MAX_RETRIES"
    before = os.environ.get(name)
    os.environ[name] = "1"
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = before
