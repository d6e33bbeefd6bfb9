"""Opens a tracking store for a command: quickly, without creating one, and with one clear line if it cannot."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from mlflow_doctor.core.errors import InputError, describe, did_you_mean
from mlflow_doctor.core.signals import reraise_if_from_signal
from mlflow_doctor.core.text import listed
from mlflow_doctor.tracking.dialects import is_azure, is_hosted

_FIRST_ANSWER_SECONDS = 8.0
_PAGE = 500


def connect(uri: str | None) -> Any:
    """An MlflowClient for `uri`, or for the store that MLflow would choose."""
    # MLflow's own defaults retry a dead server for minutes.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "1")
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")  # MLflow 3 refuses old stores otherwise.
    os.environ.pop("MLFLOW_SQLALCHEMYSTORE_POOLCLASS", None)  # Commands use threads, which some pools do not allow.
    import mlflow

    logging.getLogger("mlflow").setLevel(logging.ERROR)
    uri = uri or mlflow.get_tracking_uri()
    _check_exists(uri)
    outcome: list[Any] = []

    def first_contact() -> None:
        try:
            _check_database(uri)
            client = mlflow.MlflowClient(uri)
            client.search_experiments(max_results=1)
            outcome.append(client)
        except Exception as error:
            reraise_if_from_signal()
            outcome.append(error)

    thread = threading.Thread(target=first_contact, daemon=True)
    thread.start()
    thread.join(None if uri.startswith("sqlite") else _FIRST_ANSWER_SECONDS * (1 if uri.startswith("http") else 3))
    if not outcome or isinstance(outcome[0], Exception):
        why = _innermost(outcome[0]) if outcome else "it did not answer"
        raise InputError(f"Cannot open the tracking store {uri}: {why}")
    return outcome[0]


def _check_exists(uri: str) -> None:
    """MLflow would create an empty store here."""
    parts = urlsplit(uri)
    if parts.scheme.startswith("sqlite"):
        path = Path(uri.partition(":///")[2].partition("?")[0])
    elif parts.scheme in ("", "file") and not is_hosted(uri):
        path = Path(unquote(parts.path) if parts.scheme else uri)
        if path.is_file():
            raise InputError(f"{uri} is a file. For a SQLite store, use --tracking-uri sqlite:///{path}")
    else:
        return
    if not (path.exists() or Path(unquote(str(path))).exists()):
        raise InputError(f"There is no tracking store at {path}. Name one with --tracking-uri or MLFLOW_TRACKING_URI.")


def _check_database(uri: str) -> None:
    """MLflow retries a database that refuses it for over a minute, and creates its tables in any that does not."""
    if uri.startswith(("sqlite", "postgresql", "mysql", "mssql")):
        import sqlalchemy

        if not sqlalchemy.inspect(sqlalchemy.create_engine(uri, poolclass=sqlalchemy.NullPool)).has_table("runs"):
            raise InputError("the database holds no MLflow tables.")


def _innermost(error: BaseException) -> str:
    """Such as "Connection refused", rather than three libraries' accounts of it."""
    inner: BaseException | None = error
    while inner is not None:
        if isinstance(inner, OSError) and inner.strerror and inner.errno:
            return str(inner.strerror)
        inner = inner.__cause__ or inner.__context__
    return describe(error)


def find_experiments(client: Any, wanted: Sequence[str] | None) -> list[Any]:
    """Experiments by name or id; all of them for None."""
    everything = list(_pages(lambda token: client.search_experiments(max_results=_PAGE, page_token=token)))
    if wanted is None:
        return everything
    known = {each.experiment_id: each for each in everything} | {each.name: each for each in everything}
    for name in wanted:
        if name not in known:
            names = [each.name for each in everything]
            hint = did_you_mean(name, names) or f" The store has {listed(names, 8)}."
            raise InputError(f"There is no experiment {name!r}.{hint}")
    return list({known[name].experiment_id: known[name] for name in wanted}.values())


def active_run(client: Any, run_id: str) -> Any:
    try:
        run = client.get_run(run_id)
    except Exception as error:
        reraise_if_from_signal()
        unknown = getattr(error, "error_code", "") in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE")
        raise InputError(f"There is no run with the id {run_id}." if unknown else describe(error)) from error
    if run.info.lifecycle_stage != "active":
        raise InputError(f"The run {run_id} is deleted.")
    return run


def find_runs(client: Any, experiment_ids: Sequence[str], filter_string: str = "") -> Iterator[Any]:
    """The matching runs, a page in memory at a time."""
    from mlflow.exceptions import MlflowException

    try:
        for start in range(0, len(experiment_ids), 100):
            yield from _runs_of(client, experiment_ids[start : start + 100], filter_string)
    except MlflowException as error:
        if error.error_code == "INVALID_PARAMETER_VALUE":
            raise InputError(f"The filter is not valid: {error.message}") from error
        raise InputError(f"The runs could not be listed: {_innermost(error)}") from error


def _runs_of(client: Any, experiment_ids: Sequence[str], filter_string: str) -> Iterator[Any]:
    """Pages go by start time. MLflow's own go by offset, and would skip runs as our tags change what a filter finds."""
    if is_azure(client.tracking_uri):  # It cannot page by start time, so all runs are listed before any is tagged.
        yield from list(_pages(lambda token: client.search_runs(experiment_ids, filter_string, page_token=token)))
        return
    start: int | None = None
    seen_at_start: set[str] = set()
    while True:
        clauses = [filter_string, "" if start is None else f"attributes.start_time >= {start}"]
        size = min(50_000, _PAGE + len(seen_at_start))
        page = client.search_runs(
            experiment_ids, " AND ".join(filter(None, clauses)), max_results=size, order_by=["start_time ASC"]
        )
        fresh = [run for run in page if run.info.run_id not in seen_at_start]
        yield from fresh
        if not fresh or not page.token:
            return
        if fresh[-1].info.start_time != start:
            start, seen_at_start = fresh[-1].info.start_time, set()
        seen_at_start |= {run.info.run_id for run in fresh if run.info.start_time == start}


def _pages(fetch: Any) -> Iterator[Any]:
    token = None
    while True:
        page = fetch(token)
        yield from page
        if not (token := page.token):
            return
