"""A fast, read-only path to the metrics of a SQL store. `get_metric_history` builds two objects for each point."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any

from mlflow_doctor.tracking.background import guarded

_COLUMNS = {"run_uuid", "key", "timestamp", "step", "value", "is_nan"}


def can_read(client: Any) -> bool:
    with guarded(client.tracking_uri):
        engine = getattr(client._tracking_client.store, "engine", None)
        return engine is not None and _query(engine) is not None


def read_rows(client: Any, run_id: str, name: str, since: int | None) -> list[tuple[int, int, float]] | None:
    """Timestamp, step and value of each point, or None if this store must be read through the public API."""
    if not can_read(client):
        return None
    engine = client._tracking_client.store.engine
    with guarded(client.tracking_uri), engine.connect() as connection:
        arguments = {"run_id": run_id, "name": name, "since": -(2**62) if since is None else since}
        # The driver's own cursor gives plain tuples, at half the cost of SQLAlchemy's rows.
        rows = connection.execute(_query(engine), arguments).cursor.fetchall()
    return [(time, step, math.nan if is_nan else value) for time, step, value, is_nan in rows]


@lru_cache(maxsize=8)
def _query(engine: Any) -> Any:
    """None unless the table is exactly the one that we know. A new column could change what a row means."""
    import sqlalchemy

    try:
        columns = {column["name"] for column in sqlalchemy.inspect(engine).get_columns("metrics")}
    except sqlalchemy.exc.NoSuchTableError:
        return None
    if columns != _COLUMNS:
        return None
    table = sqlalchemy.table("metrics", *map(sqlalchemy.column, _COLUMNS)).c
    return sqlalchemy.select(table.timestamp, table.step, table.value, table.is_nan).where(
        table.run_uuid == sqlalchemy.bindparam("run_id"),
        table.key == sqlalchemy.bindparam("name"),
        # The `+ 0` keeps the planner off the primary key, where it would walk this metric in every run.
        table.timestamp + 0 > sqlalchemy.bindparam("since", type_=sqlalchemy.BigInteger),
    )
