"""A fast, read-only path to the metrics of a SQL store. `get_metric_history` builds two objects for each point."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import TYPE_CHECKING

from mlflow_doctor.tracking.client import direct_access

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from sqlalchemy import Engine, Select

_COLUMNS = {"run_uuid", "key", "timestamp", "step", "value", "is_nan"}
_BEFORE_ANY_TIMESTAMP = -(2**62)


def can_read(client: MlflowClient) -> bool:
    """Return whether the store is a database whose table of metrics we know."""
    with direct_access(client):
        engine = getattr(client._tracking_client.store, "engine", None)
        return engine is not None and _query(engine) is not None


def read_rows(client: MlflowClient, run_id: str, name: str, since: int | None) -> list[tuple[int, int, float]] | None:
    """Return the timestamp, step and value of each point, or None if this store needs the public API."""
    if not can_read(client):
        return None
    if since is None:
        since = _BEFORE_ANY_TIMESTAMP
    engine = client._tracking_client.store.engine
    with direct_access(client), engine.connect() as connection:
        arguments = {"run_id": run_id, "name": name, "since": since}
        # The driver's own cursor gives plain tuples, at half the cost of SQLAlchemy's rows.
        rows = connection.execute(_query(engine), arguments).cursor.fetchall()
    return [(time, step, math.nan if is_nan else value) for time, step, value, is_nan in rows]


@lru_cache(maxsize=8)
def _query(engine: Engine) -> Select | None:
    """Return the query for one metric of one run, or None unless the table is exactly the one that we know.

    A new column could change what a row means.
    """
    import sqlalchemy

    inspector = sqlalchemy.inspect(engine)
    if not inspector.has_table("metrics"):
        return None
    if {column["name"] for column in inspector.get_columns("metrics")} != _COLUMNS:
        return None
    table = sqlalchemy.table("metrics", *map(sqlalchemy.column, _COLUMNS)).c
    # Left to itself, SQLite takes the primary key, and walks this metric in every run of the store. Ordering by
    # step leads it to the index on run, key and step. Where MLflow 2 made none, a computed key leads it to the run's.
    is_indexed = any(index["column_names"] == ["run_uuid", "key", "step"] for index in inspector.get_indexes("metrics"))
    key = table.key
    if engine.name == "sqlite" and not is_indexed:
        key = key.concat("")
    return (
        sqlalchemy.select(table.timestamp, table.step, table.value, table.is_nan)
        .where(table.run_uuid == sqlalchemy.bindparam("run_id"), key == sqlalchemy.bindparam("name"))
        .where(table.timestamp + 0 > sqlalchemy.bindparam("since", type_=sqlalchemy.BigInteger))
        .order_by(table.step)
    )
