"""A fast, read-only path to the metrics of a SQL store. `get_metric_history` builds two objects for each point."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any

from mlflow_doctor.tracking.client import direct_access

_COLUMNS = {"run_uuid", "key", "timestamp", "step", "value", "is_nan"}


def can_read(client: Any) -> bool:
    with direct_access(client):
        engine = getattr(client._tracking_client.store, "engine", None)
        return engine is not None and _query(engine) is not None


def read_rows(client: Any, run_id: str, name: str, since: int | None) -> list[tuple[int, int, float]] | None:
    """Timestamp, step and value of each point, or None if this store must be read through the public API."""
    if not can_read(client):
        return None
    engine = client._tracking_client.store.engine
    with direct_access(client), engine.connect() as connection:
        arguments = {"run_id": run_id, "name": name, "since": -(2**62) if since is None else since}
        # The driver's own cursor gives plain tuples, at half the cost of SQLAlchemy's rows.
        rows = connection.execute(_query(engine), arguments).cursor.fetchall()
    return [(time, step, math.nan if is_nan else value) for time, step, value, is_nan in rows]


@lru_cache(maxsize=8)
def _query(engine: Any) -> Any:
    """None unless the table is exactly the one that we know. A new column could change what a row means."""
    import sqlalchemy

    inspector = sqlalchemy.inspect(engine)
    if not inspector.has_table("metrics") or {each["name"] for each in inspector.get_columns("metrics")} != _COLUMNS:
        return None
    table = sqlalchemy.table("metrics", *map(sqlalchemy.column, _COLUMNS)).c
    # Left to itself, SQLite takes the primary key, and walks this metric in every run of the store. Ordering by
    # step leads it to the index on run, key and step. Where MLflow 2 made none, a computed key leads it to the run's.
    is_indexed = any(each["column_names"] == ["run_uuid", "key", "step"] for each in inspector.get_indexes("metrics"))
    key = table.key.concat("") if engine.name == "sqlite" and not is_indexed else table.key
    return (
        sqlalchemy.select(table.timestamp, table.step, table.value, table.is_nan)
        .where(table.run_uuid == sqlalchemy.bindparam("run_id"), key == sqlalchemy.bindparam("name"))
        .where(table.timestamp + 0 > sqlalchemy.bindparam("since", type_=sqlalchemy.BigInteger))
        .order_by(table.step)
    )
