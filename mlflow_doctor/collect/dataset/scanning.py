"""Reads a dataset once, into a table of fingerprints."""

from __future__ import annotations

import bisect
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import duckdb

from mlflow_doctor.collect.dataset import fingerprints
from mlflow_doctor.collect.dataset.columns import Choices, Column, Plan, key_of, make_plan
from mlflow_doctor.collect.dataset.sources import MOST_COLUMNS, Delimited, Source
from mlflow_doctor.collect.dataset.tidy import Untidy
from mlflow_doctor.collect.files import reading
from mlflow_doctor.core.errors import InputError
from mlflow_doctor.core.text import listed

T = TypeVar("T")
Key = tuple[str, int]
"""A column's name without its spelling, and how many columns of that name came before it."""

_SAMPLE_CELLS = 40_000
_NESTED = re.compile(r"STRUCT|MAP|UNION|BLOB|\]$")


@dataclass(frozen=True)
class Scanned:
    name: str
    table: str
    plan: Plan
    rows: int
    starts: Sequence[tuple[int, str]]
    """The first `rowid` and the name of each file."""
    absent: Sequence[Column]
    """The columns of the plan that no file has."""

    def row_name(self, rowid: int) -> str:
        start, file = self.starts[bisect.bisect(self.starts, rowid, key=lambda each: each[0]) - 1]
        return f"{file}:{rowid - start + 1}" if len(self.starts) > 1 else str(rowid + 1)


class Scanner:
    def __init__(self, connection: Any, scratch: Path, before_query: Callable[[Source], None]) -> None:
        self._connection, self._scratch, self._before_query = connection, scratch, before_query
        self._tables = 0

    def scan(self, name: str, sources: Sequence[Source], how: Choices | Plan) -> Scanned:
        """With the Plan of another dataset, the fingerprints of the two can be compared."""
        names = [self._try(source, self._names) for source in sources]
        _check_alike(sources, names)
        plan = how if isinstance(how, Plan) else make_plan(self._columns(sources, names), how, name)
        self._tables += 1
        table = f"rows{self._tables}"
        self._connection.execute(f"CREATE TABLE {table} {fingerprints.table_definition(plan)}")
        wanted = dict(zip(_keys([column.name for column in plan.columns]), plan.columns, strict=True))
        absent = set(plan.columns)
        starts, rows = [], 0
        for source, own_names in zip(sources, names, strict=True):
            positions = {wanted[key]: position for position, key in enumerate(_keys(own_names)) if key in wanted}
            absent -= positions.keys()
            starts.append((rows, source.name))
            if positions:
                rows += self._try(source, self._insert, table, plan, positions)
        if not rows and len(absent) < len(plan.columns):
            raise InputError(f"{name} has no rows of data.")
        return Scanned(name, table, plan, rows, starts, [column for column in plan.columns if column in absent])

    def draw(
        self, sources: Sequence[Source], plan: Plan, columns: Sequence[Column], count: int, whole: bool
    ) -> list[tuple[Any, ...]]:
        """About `count` rows, each as its hash and these cells as text: the first ones, or any of the whole dataset."""
        key_by_column = dict(zip(plan.columns, _keys([column.name for column in plan.columns]), strict=True))
        rows = []
        for source in sources if whole else sources[:1]:
            keys = _keys(self._try(source, self._names))
            cells = [f"c{keys.index(key)}" if (key := key_by_column[each]) in keys else "NULL" for each in columns]
            hashed = [f"c{keys.index(key)}" for each in plan.compared if (key := key_by_column[each]) in keys] or ["0"]
            select = f"hash({', '.join(hashed)}), " + ", ".join(f"trim(left({cell}::VARCHAR, 200))" for cell in cells)
            rows += self._try(source, self._draw, select, count // len(sources) + 1 if whole else count, whole)
        return rows

    def _draw(self, source: Source, select: str, count: int, whole: bool) -> list[tuple[Any, ...]]:
        rows: list[tuple[Any, ...]] = []
        with closing(source.queries(self._connection)) as queries:
            for sql, parameters in queries:
                self._before_query(source)
                # The lowest hashes are a random sample that is the same at every reading.
                pick = "ORDER BY 1" if whole else ""
                query = f"SELECT {'DISTINCT' * whole} {select} FROM ({sql}) {pick} LIMIT {count}"
                rows += self._connection.execute(query, parameters).fetchall()
                if not whole:
                    break
                rows = sorted(rows, key=lambda row: row[0])[:count]
        return rows

    def _try(self, source: Source, action: Callable[..., T], *arguments: Any) -> T:
        with reading(Path(source.name)):
            while True:
                try:
                    return action(source, *arguments)
                except (duckdb.InterruptException, duckdb.OutOfMemoryException):
                    raise
                except (Untidy, duckdb.Error) as error:
                    if not source.tidy(self._scratch):
                        raise InputError(f"{source.name} cannot be read: {_without_cells(error)}") from error

    def _names(self, source: Source) -> list[str]:
        self._before_query(source)
        names = source.column_names(self._connection)
        if not names:
            raise InputError(f"{source.name} has no rows of data.")
        if len(names) > MOST_COLUMNS:
            raise InputError(f"{source.name} has {len(names):,} columns, and the limit is {MOST_COLUMNS:,}.")
        return names

    def _columns(self, sources: Sequence[Source], names: Sequence[list[str]]) -> list[Column]:
        """Each is described by the first file that has it."""
        columns: dict[Key, Column] = {}
        for source, own_names in zip(sources, names, strict=True):
            if not columns.keys() >= set(keys := _keys(own_names)):
                sampled = self._try(source, self._sample, own_names)
                columns |= {key: column for key, column in zip(keys, sampled, strict=True) if key not in columns}
        return list(columns.values())

    def _sample(self, source: Source, names: list[str]) -> list[Column]:
        with closing(source.queries(self._connection)) as queries:
            for sql, parameters in queries:
                types = self._connection.execute(f"DESCRIBE {sql}", parameters).fetchall()
                nested = [bool(_NESTED.search(row[1])) for row in types]
                cells = ("NULL" if skip else f"trim(left(c{index}::VARCHAR, 200))" for index, skip in enumerate(nested))
                limit = min(2000, max(200, _SAMPLE_CELLS // len(names)))
                query = f"SELECT {', '.join(cells)} FROM ({sql}) LIMIT {limit}"
                rows = self._connection.execute(query, parameters).fetchall()
                return [
                    Column(name, [row[index] for row in rows if row[index]], nested[index])
                    for index, name in enumerate(names)
                ]
        raise InputError(f"{source.name} has no rows of data.")

    def _insert(self, source: Source, table: str, plan: Plan, positions: dict[Column, int]) -> int:
        added = 0
        with closing(source.queries(self._connection)) as queries:
            for sql, parameters in queries:
                self._before_query(source)
                select = fingerprints.select(plan, positions, sql, source.skips_empty_rows)
                added += self._connection.execute(f"INSERT INTO {table} {select}", parameters).fetchone()[0]
        return added


def _keys(names: Sequence[str]) -> list[Key]:
    seen: Counter[str] = Counter()
    keys = []
    for key in (key_of(name) or name for name in names):
        keys.append((key, seen[key]))
        seen[key] += 1
    return keys


def _check_alike(sources: Sequence[Source], names: Sequence[list[str]]) -> None:
    """JSON records may each leave out keys, but tables with other headers are other datasets."""
    first = set(_keys(names[0]))
    for source, own in zip(sources, names, strict=True):
        keys = set(_keys(own))
        if keys != first and (isinstance(source, Delimited) or not keys & first):
            raise InputError(
                f"{source.name} has the columns {listed([*map(repr, own)], 8)}, but {sources[0].name} has "
                f"{listed([*map(repr, names[0])], 8)}. Name only the files of one dataset."
            )


def _without_cells(error: Exception) -> str:
    """DuckDB quotes the offending line or value, and a message may be stored with the run."""
    lines = [line for line in str(error).splitlines() if line.strip()]
    reason = next((line for line in lines if line.startswith("Maximum line size")), lines[0] if lines else "")
    return re.sub(r"""(['"]).*\1""", "...", reason)[:200]
