"""Reads a dataset once, into a table of fingerprints."""

from __future__ import annotations

import bisect
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import duckdb
import numpy as np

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
_FEWEST_SAMPLE_ROWS = 200
_MOST_SAMPLE_ROWS = 2000
_LONGEST_CELL = 200
_LONGEST_REASON = 200
_MOST_COLUMNS_SHOWN = 8
_NESTED = re.compile(r"STRUCT|MAP|UNION|BLOB|\]$")


@dataclass(frozen=True)
class Scanned:
    """A dataset that was read, and the name of the table that holds its fingerprints."""

    name: str
    table: str
    plan: Plan
    rows: int
    starts: Sequence[tuple[int, str]]
    """The first `rowid` and the name of each file."""
    absent: Sequence[Column]
    """The columns of the plan that no file has."""

    def row_name(self, rowid: int) -> str:
        """Return a row's number from 1, after the name of its file if there are several."""
        if len(self.starts) == 1:
            return str(rowid + 1)
        following = bisect.bisect(self.starts, rowid, key=lambda each: each[0])
        start, file = self.starts[following - 1]
        return f"{file}:{rowid - start + 1}"


class Scanner:
    """Reads datasets through one connection. A file that DuckDB refuses is tried again as a tidied copy."""

    def __init__(
        self, connection: duckdb.DuckDBPyConnection, scratch: Path, before_query: Callable[[Source], None]
    ) -> None:
        self._connection = connection
        self._scratch = scratch
        self._before_query = before_query
        self._tables = 0

    def scan(self, name: str, sources: Sequence[Source], how: Choices | Plan) -> Scanned:
        """Read a dataset into a new table. With the Plan of another dataset, the two can be compared."""
        names = [self._try(source, self._names) for source in sources]
        _check_alike(sources, names)
        if isinstance(how, Plan):
            plan = how
        else:
            plan = make_plan(self._columns(sources, names), how, name)
        table = self._create_table(plan)

        absent = set(plan.columns)
        starts = []
        rows = 0
        for source, own_names in zip(sources, names, strict=True):
            positions = _positions(plan, own_names)
            absent -= positions.keys()
            starts.append((rows, source.name))
            if positions:
                rows += self._try(source, self._insert, table, plan, positions)
        if not rows and len(absent) < len(plan.columns):
            raise InputError(f"{name} has no rows of data.")
        absent_in_order = [column for column in plan.columns if column in absent]
        return Scanned(name=name, table=table, plan=plan, rows=rows, starts=starts, absent=absent_in_order)

    def _create_table(self, plan: Plan) -> str:
        self._tables += 1
        table = f"rows{self._tables}"
        self._connection.execute(f"CREATE TABLE {table} {fingerprints.table_definition(plan)}")
        return table

    def draw(self, sources: Sequence[Source], data: Scanned, columns: Sequence[Column], count: int) -> list[np.ndarray]:
        """Return the hashes of about `count` rows, and then these columns of them.

        The rows come in their order from all over the dataset, and are the same at every reading.
        """
        parts: list[list[np.ndarray]] = []
        for source in sources:
            positions = _positions(data.plan, self._try(source, self._names))
            if positions:
                parts += self._try(source, self._draw_parts, data, positions, columns, count, len(parts))
        return [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]

    def _draw_parts(
        self,
        source: Source,
        data: Scanned,
        positions: dict[Column, int],
        columns: Sequence[Column],
        count: int,
        first_part: int,
    ) -> list[list[np.ndarray]]:
        parts = []
        with closing(source.queries(self._connection)) as queries:
            for part, (sql, parameters) in enumerate(queries, first_part):
                self._before_query(source)
                kept = f"hash(position + {part * data.rows}) % {data.rows} < {count}"
                select = fingerprints.select_sample(data.plan, positions, sql, source.skips_empty_rows, columns, kept)
                arrays = self._connection.execute(select, parameters).fetchnumpy()
                parts.append([np.asarray(each) for each in arrays.values()])
        return parts

    def _try(self, source: Source, action: Callable[..., T], *arguments: object) -> T:
        """Return what an action makes of a source, which is tidied and tried again if DuckDB refuses it."""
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
        """Return the columns of all the sources. Each is described by the first file that has it."""
        columns: dict[Key, Column] = {}
        for source, own_names in zip(sources, names, strict=True):
            keys = _keys(own_names)
            if all(key in columns for key in keys):
                continue
            sampled = self._try(source, self._sample, own_names)
            for key, column in zip(keys, sampled, strict=True):
                columns.setdefault(key, column)
        return list(columns.values())

    def _sample(self, source: Source, names: list[str]) -> list[Column]:
        """Return the columns of a source, each with its first values."""
        limit = min(_MOST_SAMPLE_ROWS, max(_FEWEST_SAMPLE_ROWS, _SAMPLE_CELLS // len(names)))
        with closing(source.queries(self._connection)) as queries:
            for sql, parameters in queries:
                described = self._connection.execute(f"DESCRIBE {sql}", parameters).fetchall()
                nested = [bool(_NESTED.search(row[1])) for row in described]
                cells = ["NULL" if is_nested else _as_text(f"c{index}") for index, is_nested in enumerate(nested)]
                query = f"SELECT {', '.join(cells)} FROM ({sql}) LIMIT {limit}"
                rows = self._connection.execute(query, parameters).fetchall()
                return [
                    Column(name, sample=[row[index] for row in rows if row[index]], is_nested=nested[index])
                    for index, name in enumerate(names)
                ]
        raise InputError(f"{source.name} has no rows of data.")

    def _insert(self, source: Source, table: str, plan: Plan, positions: dict[Column, int]) -> int:
        """Add the fingerprints of a source's rows to a table, and return how many they were."""
        added = 0
        with closing(source.queries(self._connection)) as queries:
            for sql, parameters in queries:
                self._before_query(source)
                select = fingerprints.select(plan, positions, sql, source.skips_empty_rows)
                [(count,)] = self._connection.execute(f"INSERT INTO {table} {select}", parameters).fetchall()
                added += count
        return added


def _keys(names: Sequence[str]) -> list[Key]:
    seen: Counter[str] = Counter()
    keys = []
    for name in names:
        key = key_of(name) or name
        keys.append((key, seen[key]))
        seen[key] += 1
    return keys


def _positions(plan: Plan, names: Sequence[str]) -> dict[Column, int]:
    """Return the position among these names of each column of the plan that is there."""
    keys = _keys([column.name for column in plan.columns])
    wanted = dict(zip(keys, plan.columns, strict=True))
    return {wanted[key]: position for position, key in enumerate(_keys(names)) if key in wanted}


def _as_text(cell: str) -> str:
    return f"trim(left({cell}::VARCHAR, {_LONGEST_CELL}))"


def _check_alike(sources: Sequence[Source], names: Sequence[list[str]]) -> None:
    """Raise InputError unless the sources are parts of one dataset.

    JSON records may each leave out keys, but tables with other headers are other datasets.
    """
    first = set(_keys(names[0]))
    for source, own in zip(sources, names, strict=True):
        keys = set(_keys(own))
        if keys == first:
            continue
        if isinstance(source, Delimited) or keys.isdisjoint(first):
            raise InputError(
                f"{source.name} has the columns {_quoted(own)}, but {sources[0].name} has "
                f"{_quoted(names[0])}. Name only the files of one dataset."
            )


def _quoted(names: Sequence[str]) -> str:
    return listed([repr(name) for name in names], _MOST_COLUMNS_SHOWN)


def _without_cells(error: Exception) -> str:
    """Return the reason for an error, without what it quotes.

    DuckDB quotes the offending line or value, and a message may be stored with the run.
    """
    lines = [line for line in str(error).splitlines() if line.strip()]
    if not lines:
        return ""
    reason = next((line for line in lines if line.startswith("Maximum line size")), lines[0])
    return re.sub(r"""(['"]).*\1""", "...", reason)[:_LONGEST_REASON]
