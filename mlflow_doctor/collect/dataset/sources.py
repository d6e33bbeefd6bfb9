"""Datasets as SQL that DuckDB can stream.

Columns are always called c0, c1... and paths and keys are parameters, so no text of the user's is ever SQL.
"""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from mlflow_doctor.collect.dataset import tidy
from mlflow_doctor.collect.dataset.columns import is_known
from mlflow_doctor.collect.dataset.margins import as_row, margins_of
from mlflow_doctor.collect.dialect import Dialect, sniff
from mlflow_doctor.collect.files import read_head, size_of
from mlflow_doctor.core.errors import InputError

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection
    from pandas import DataFrame

MOST_FILES = 10_000
MOST_COLUMNS = 2_000
LONGEST_ROW = 2 << 20
LONGEST_RECORD = 16 << 20
_CELLS_THAT_TELL_A_ROW = 16
_FRAME_CELLS = 500_000
_FEWEST_FRAME_ROWS = 2048
_UNKNOWN_TO_DUCKDB = ("period", "interval", "sparse", "complex")


class Query(NamedTuple):
    """An SQL query, with the values of its placeholders."""

    sql: str
    parameters: Sequence[object] = ()


class Source:
    """One file or frame."""

    name: str
    size: int = 1
    skips_empty_rows = False
    """A spreadsheet saves rows of bare separators, which are not data."""
    rows_left_out = 0
    """How many rows at its top and its bottom were taken for units, headings or totals."""

    def column_names(self, connection: DuckDBPyConnection) -> list[str]:
        """Return the user's names of the columns c0, c1..."""
        raise NotImplementedError

    def queries(self, connection: DuckDBPyConnection) -> Generator[Query, None, None]:
        """Yield the queries that give the rows, in one or more parts."""
        raise NotImplementedError

    def tidy(self, scratch: Path) -> bool:
        """Mend a source that DuckDB refused, and return whether it is worth another try. May raise a clearer error."""
        return False


def _aliases(count: int) -> str:
    return ", ".join(f"c{index}" for index in range(count))


class _File(Source):
    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = str(path)
        self.size = size_of(path)
        self._readable = path

    @property
    def _is_tidied(self) -> bool:
        return self._readable != self.path

    @property
    def _pattern(self) -> str:
        """The path for DuckDB: absolute, so that it is never taken for a URL, and with `[` and `*` escaped."""
        return glob.escape(os.path.abspath(self._readable))


class Delimited(_File):
    """A CSV or TSV file."""

    skips_empty_rows = True

    def __init__(self, path: Path, head: str) -> None:
        super().__init__(path)
        dialect = sniff(path, head, is_known)
        if _header_is_data(dialect):
            raise InputError(f"{path} has no header. Add a first line that names the columns.")
        self._dialect = dialect
        self._names = _names_in_use(dialect)
        self._margins = margins_of(path, dialect, len(self._names))
        self.rows_left_out = len(set(self._margins) - {as_row(dialect.names, len(self._names))})
        # DuckDB would keep the spaces, and count lines above the header in its own way.
        is_spaced = f"{dialect.separator} " in head.partition("\n")[0]
        has_empty_columns = len(self._names) < len(dialect.names)
        self._is_plain = not (is_spaced or dialect.rows_above or has_empty_columns)

    def column_names(self, connection: DuckDBPyConnection) -> list[str]:
        return self._names

    def queries(self, connection: DuckDBPyConnection) -> Generator[Query, None, None]:
        if not self._is_plain and not self._is_tidied:
            raise tidy.Untidy
        columns = ", ".join(f"'c{index}': 'VARCHAR'" for index in range(len(self._names)))
        separator = "," if self._is_tidied else self._dialect.separator
        is_data, cells = _is_none_of(self._margins)
        yield Query(
            f"""SELECT * FROM read_csv(?, columns={{{columns}}}, delim=?, quote='"', escape='"', header=true,
                auto_detect=false, compression='none', hive_partitioning=false,
                max_line_size={LONGEST_ROW}, buffer_size={2 * LONGEST_ROW}) WHERE {is_data}""",
            [self._pattern, separator, *cells],
        )

    def tidy(self, scratch: Path) -> bool:
        if self._is_tidied:
            return False
        self._readable = tidy.delimited(self.path, self._dialect, len(self._names), self._margins, scratch)
        return True


def _is_none_of(rows: Sequence[Sequence[str]]) -> Query:
    """Return the condition that a row of c0, c1... is none of these."""
    conditions = ["true"]
    cells = []
    for row in rows:
        filled_first = sorted(enumerate(row), key=lambda each: not each[1])[:_CELLS_THAT_TELL_A_ROW]
        differences = [f"trim(coalesce(c{index}, '')) <> ?" for index, _ in filled_first]
        conditions.append(f"({' OR '.join(differences)})")
        cells += [cell for _, cell in filled_first]
    return Query(" AND ".join(conditions), cells)


def _header_is_data(dialect: Dialect) -> bool:
    """Return whether the first row holds measurements, in all its cells but the last, which may be a label."""
    features = dialect.names[:-1]
    return bool(features) and all(re.fullmatch(r"-?\d+\.\d+(e.\d+)?", name) for name in features)


def _names_in_use(dialect: Dialect) -> list[str]:
    """Return the header without the columns at its end that have neither a name nor a value."""
    names = list(dialect.names)
    while names and not names[-1]:
        last = len(names) - 1
        if any(any(row[last:]) for row in dialect.sample):
            break
        names.pop()
    return names


class JsonRecords(_File):
    """A file of JSON Lines, or of one array of records."""

    def __init__(self, path: Path, head: str) -> None:
        super().__init__(path)
        self._is_array = head.lstrip().startswith("[")
        self._keys: list[str] = []

    def _records(self) -> str:
        layout = "array" if self._is_array else "newline_delimited"
        return f"read_json_objects(?, format='{layout}', hive_partitioning=false, maximum_object_size={LONGEST_RECORD})"

    def column_names(self, connection: DuckDBPyConnection) -> list[str]:
        """Return the keys of every record, since a key that first appears late still tells rows apart."""
        query = f"SELECT DISTINCT json_keys(json) FROM {self._records()} LIMIT 100000"
        rows = connection.execute(query, [self._pattern]).fetchall()
        shapes: list[list[str]] = [keys or [] for (keys,) in rows]
        if not all(shapes):
            if not self._is_tidied and not self._is_array:
                raise tidy.Untidy
            if not any(shapes):
                raise InputError(f'{self.path} holds no JSON objects. Each row is an object, such as {{"text": ...}}.')
        widest_first = sorted(shapes, key=lambda keys: (-len(keys), keys))
        self._keys = list(dict.fromkeys(key for keys in widest_first for key in keys))
        return self._keys

    def queries(self, connection: DuckDBPyConnection) -> Generator[Query, None, None]:
        pointers = ["/" + key.replace("~", "~0").replace("/", "~1") for key in self._keys]
        cells = ", ".join(f"cells[{index + 1}] AS c{index}" for index in range(len(pointers)))
        inner = f"SELECT json_extract_string(json, ?::VARCHAR[]) AS cells FROM {self._records()}"
        yield Query(f"SELECT {cells} FROM ({inner})", [pointers, self._pattern])

    def tidy(self, scratch: Path) -> bool:
        if self._is_tidied:
            return False
        self._readable = tidy.json_records(self.path, self._is_array, scratch)
        return True


class Parquet(_File):
    """A Parquet file."""

    _count = 0

    def column_names(self, connection: DuckDBPyConnection) -> list[str]:
        described = connection.execute("SELECT * FROM read_parquet(?) LIMIT 0", [self._pattern]).description
        self._count = len(described)
        return [column[0] for column in described]

    def queries(self, connection: DuckDBPyConnection) -> Generator[Query, None, None]:
        yield Query(f"SELECT * FROM read_parquet(?) AS file({_aliases(self._count)})", [self._pattern])


class Frame(Source):
    """A pandas DataFrame. It is read a slice at a time, and only ever through a copy."""

    def __init__(self, name: str, frame: DataFrame) -> None:
        self.name = name
        self._frame = frame.copy(deep=False)  # Columns that the script adds or drops later do not matter.

    def column_names(self, connection: DuckDBPyConnection) -> list[str]:
        return [str(name) for name in self._frame.columns]

    def queries(self, connection: DuckDBPyConnection) -> Generator[Query, None, None]:
        rows, width = self._frame.shape
        step = max(_FEWEST_FRAME_ROWS, _FRAME_CELLS // width)
        for start in range(0, rows, step):
            part = self._frame.iloc[start : start + step].copy()
            part.columns = [f"c{index}" for index in range(width)]
            for name, dtype in part.dtypes.items():
                type_of_values = str(getattr(dtype, "categories", dtype)).lower()
                if type_of_values.startswith(_UNKNOWN_TO_DUCKDB):
                    part[name] = part[name].astype(object).map(str, na_action="ignore")
            connection.register("frame", part)
            try:
                yield Query("SELECT * FROM frame")
            finally:
                connection.unregister("frame")


_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet", ".pq")


def open_file(path: Path) -> Source:
    """Return the source for a file, by its contents and its name."""
    size_of(path)  # This refuses a pipe, a device and an empty file.
    with path.open("rb") as file:
        if file.read(4) == b"PAR1":
            return Parquet(path)
    head = read_head(path)
    suffix = path.suffix.lower()
    if suffix in (".parquet", ".pq"):
        raise InputError(f"{path} is not a Parquet file, whatever its name says.")
    if suffix in (".jsonl", ".ndjson", ".json") or head.lstrip().startswith(('{"', '[{"')):
        return JsonRecords(path, head)
    return Delimited(path, head)


def find_files(given: Sequence[str | os.PathLike[str]]) -> list[Path]:
    """Return each file that is named, is in a named folder, or matches a pattern, once."""
    found: dict[str, Path] = {}
    for typed in (os.fspath(each) for each in given):
        for count, path in enumerate(_expand(os.path.expanduser(typed))):
            found.setdefault(os.path.realpath(path), path)
            if count >= MOST_FILES:
                raise InputError(f"{typed} holds more than {MOST_FILES:,} files, the limit.")
    return list(found.values())


def _expand(typed: str) -> list[Path]:
    if os.path.isdir(typed):
        paths = glob.iglob(os.path.join(glob.escape(typed), "**", "*"), recursive=True)
        files = sorted(Path(path) for path in paths if is_dataset_name(path) and os.path.isfile(path))
        if not files:
            raise InputError(f"{typed} holds no CSV, TSV, JSON Lines or Parquet file.")
        return files
    if os.path.exists(typed):
        return [Path(typed)]
    return sorted(map(Path, glob.glob(typed))) or [Path(typed)]


def is_dataset_name(path: str) -> bool:
    """Return whether a file's name says that it is a dataset."""
    return path.lower().endswith(_SUFFIXES)
