"""Opens a tracking store for a command: quickly, without creating one, and with one clear line if it cannot."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urlsplit

from mlflow_doctor.core.errors import InputError, describe, did_you_mean
from mlflow_doctor.core.signals import reraise_if_from_signal
from mlflow_doctor.core.text import listed
from mlflow_doctor.tracking.dialects import is_azure, is_hosted

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Experiment
    from mlflow.entities import Run as MlflowRun
    from mlflow.store.entities import PagedList

_FIRST_ANSWER_SECONDS = 8.0
_SLOW_STORE_FACTOR = 3
"""A store that is neither SQLite nor a plain server gets this many times as long to answer."""
_PAGE = 500
_LARGEST_PAGE = 50_000
_EXPERIMENTS_A_SEARCH = 100
_MOST_NAMES_HINTED = 8


def connect(uri: str | None) -> MlflowClient:
    """Return a client for `uri`, or for the store that MLflow would choose."""
    _prepare_environment()
    import mlflow

    logging.getLogger("mlflow").setLevel(logging.ERROR)
    uri = uri or mlflow.get_tracking_uri()
    require_store(uri)
    clients: list[MlflowClient] = []
    failures: list[Exception] = []

    def first_contact() -> None:
        try:
            _check_database(uri)
            client = mlflow.MlflowClient(uri)
            client.search_experiments(max_results=1)
            clients.append(client)
        except Exception as error:
            reraise_if_from_signal()
            failures.append(error)

    thread = threading.Thread(target=first_contact, daemon=True)
    thread.start()
    thread.join(_seconds_to_answer(uri))
    if clients:
        return clients[0]
    why = "it did not answer"
    if failures:
        why = _innermost(failures[0])
    raise InputError(f"Cannot open the tracking store {uri}: {why}")


def _prepare_environment() -> None:
    # MLflow's own defaults retry a dead server for minutes.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "1")
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")  # MLflow 3 refuses old stores otherwise.
    os.environ.pop("MLFLOW_SQLALCHEMYSTORE_POOLCLASS", None)  # Commands use threads, which some pools do not allow.


def _seconds_to_answer(uri: str) -> float | None:
    """Return how long to wait for the store's first answer, or None to wait for as long as it takes."""
    if uri.startswith("sqlite"):
        return None
    if uri.startswith("http"):
        return _FIRST_ANSWER_SECONDS
    return _FIRST_ANSWER_SECONDS * _SLOW_STORE_FACTOR


def require_store(uri: str) -> None:
    """Raise InputError if a local store is missing. MLflow would create an empty one there."""
    parts = urlsplit(uri)
    if parts.scheme.startswith("sqlite"):
        path_and_query = uri.partition(":///")[2]
        if ":memory:" in path_and_query:
            return
        path = Path(path_and_query.partition("?")[0])
    elif parts.scheme == "file":
        path = Path(unquote(parts.path))
    elif not parts.scheme and not is_hosted(uri):
        path = Path(uri)
    else:
        return
    if not parts.scheme.startswith("sqlite") and path.is_file():
        raise InputError(f"{uri} is a file. For a SQLite store, use --tracking-uri sqlite:///{path}")
    if not (path.exists() or Path(unquote(str(path))).exists()):
        raise InputError(f"There is no tracking store at {path}. Name one with --tracking-uri or MLFLOW_TRACKING_URI.")


def _check_database(uri: str) -> None:
    """Raise if a database refuses us, or is not MLflow's.

    MLflow retries a database that refuses it for over a minute, and creates its tables in any that does not.
    """
    if not uri.startswith(("sqlite", "postgresql", "mysql", "mssql")):
        return
    import sqlalchemy

    engine = sqlalchemy.create_engine(uri, poolclass=sqlalchemy.NullPool)
    if not sqlalchemy.inspect(engine).has_table("runs"):
        raise InputError("the database holds no MLflow tables.")


def _innermost(error: BaseException) -> str:
    """Return the system's own words, such as "Connection refused", rather than three libraries' accounts of them."""
    inner: BaseException | None = error
    while inner is not None:
        if isinstance(inner, OSError) and inner.strerror and inner.errno:
            return str(inner.strerror)
        inner = inner.__cause__ or inner.__context__
    return describe(error)


def find_experiments(client: MlflowClient, wanted: Sequence[str] | None) -> list[Experiment]:
    """Return the experiments with these names or ids, each once, or all of them for None."""
    everything = list(_pages(lambda token: client.search_experiments(max_results=_PAGE, page_token=token)))
    if wanted is None:
        return everything
    by_id = {experiment.experiment_id: experiment for experiment in everything}
    by_name = {experiment.name: experiment for experiment in everything}
    known = by_id | by_name
    found: dict[str, Experiment] = {}
    for name in wanted:
        if name not in known:
            names = [experiment.name for experiment in everything]
            hint = did_you_mean(name, names) or f" The store has {listed(names, _MOST_NAMES_HINTED)}."
            raise InputError(f"There is no experiment {name!r}.{hint}")
        found[known[name].experiment_id] = known[name]
    return list(found.values())


def find_runs(client: MlflowClient, experiment_ids: Sequence[str], filter_string: str = "") -> Iterator[MlflowRun]:
    """Yield the matching runs, with one page of them in memory at a time."""
    from mlflow.exceptions import MlflowException

    try:
        for start in range(0, len(experiment_ids), _EXPERIMENTS_A_SEARCH):
            some_ids = experiment_ids[start : start + _EXPERIMENTS_A_SEARCH]
            yield from _runs_of(client, some_ids, filter_string)
    except MlflowException as error:
        if error.error_code == "INVALID_PARAMETER_VALUE":
            raise InputError(f"The filter is not valid: {error.message}") from error
        raise InputError(f"The runs could not be listed: {_innermost(error)}") from error


def _runs_of(client: MlflowClient, experiment_ids: Sequence[str], filter_string: str) -> Iterator[MlflowRun]:
    """Yield the matching runs, in pages that go by start time.

    MLflow's own pages go by offset, and would skip runs as our tags change what a filter finds.
    """
    if is_azure(client.tracking_uri):  # It cannot page by start time, so all runs are listed before any is tagged.
        yield from list(_pages(lambda token: client.search_runs(experiment_ids, filter_string, page_token=token)))
        return
    start: int | None = None
    seen_at_start: set[str] = set()
    while True:
        clauses = [filter_string]
        if start is not None:
            clauses.append(f"attributes.start_time >= {start}")
        page = client.search_runs(
            experiment_ids,
            " AND ".join(filter(None, clauses)),
            max_results=min(_LARGEST_PAGE, _PAGE + len(seen_at_start)),
            order_by=["start_time ASC"],
        )
        fresh = [run for run in page if run.info.run_id not in seen_at_start]
        yield from fresh
        if not fresh or not page.token:
            return
        if fresh[-1].info.start_time != start:
            start = fresh[-1].info.start_time
            seen_at_start = set()
        seen_at_start |= {run.info.run_id for run in fresh if run.info.start_time == start}


def _pages(fetch: Callable[[str | None], PagedList]) -> Iterator[Any]:
    """Yield the items of every page. `fetch` takes the token of a page, which is None for the first."""
    token: str | None = None
    while True:
        page = fetch(token)
        yield from page
        token = page.token
        if not token:
            return
