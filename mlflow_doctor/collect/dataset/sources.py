"""Datasets as SQL that DuckDB can stream.

Columns are always called c0, c1... and paths and keys are parameters, so no text of the user's is ever SQL.
"""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mlflow_doctor.collect.dataset import tidy
from mlflow_doctor.collect.dataset.columns import is_known
from mlflow_doctor.collect.dialect import sniff
from mlflow_doctor.collect.files import read_head, size_of
from mlflow_doctor.core.errors import InputError

MOST_FILES = 10_000
MOST_COLUMNS = 2_000
LONGEST_ROW = 2 << 20
LONGEST_RECORD = 16 << 20
_FRAME_CELLS = 500_000
_UNKNOWN_TO_DUCKDB = ("period", "interval", "sparse", "complex")


class Query(NamedTuple):
    sql: str
    parameters: Sequence[Any] = ()


class Source:
    """One file or frame."""

    name: str
    size: int = 1
    skips_empty_rows = False
    """A spreadsheet saves rows of bare separators, which are not data."""

    def column_names(self, connection: Any) -> list[str]:
        raise NotImplementedError

    def queries(self, connection: Any) -> Generator[Query, None, None]:
        """The rows, in one or more parts."""
        raise NotImplementedError

    def tidy(self, scratch: Path) -> bool:
        """Called when DuckDB refuses the source. True if it is worth another try. May raise a clearer error."""
        return False


def _aliases(count: int) -> str:
    return ", ".join(f"c{index}" for index in range(count))


class _File(Source):
    def __init__(self, path: Path) -> None:
        self.path, self.name, self.size = path, str(path), size_of(path)
        self._readable = path

    @property
    def _pattern(self) -> str:
        """Absolute, so that it is never taken for a URL, and with `[` and `*` meaning themselves."""
        return glob.escape(os.path.abspath(self._readable))


class Delimited(_File):
    skips_empty_rows = True

    def __init__(self, path: Path, head: str) -> None:
        super().__init__(path)
        self._dialect = dialect = sniff(path, head, is_known)
        self._names = list(dialect.names)
        while (
            self._names and not self._names[-1] and not any(any(row[len(self._names) - 1 :]) for row in dialect.sample)
        ):
            self._names.pop()
        if len(dialect.names) > 1 and all(re.fullmatch(r"-?\d+\.\d+(e.\d+)?", name) for name in dialect.names[:-1]):
            raise InputError(f"{path} has no header. Add a first line that names the columns.")
        # DuckDB would keep the spaces, and count lines above the header in its own way.
        spaced = f"{dialect.separator} " in head.partition("\n")[0]
        self._is_plain = not (spaced or dialect.rows_above or len(self._names) < len(dialect.names))

    def column_names(self, connection: Any) -> list[str]:
        return self._names

    def queries(self, connection: Any) -> Generator[Query, None, None]:
        is_tidied = self._readable != self.path
        if not (self._is_plain or is_tidied):
            raise tidy.Untidy
        columns = ", ".join(f"'c{index}': 'VARCHAR'" for index in range(len(self._names)))
        yield Query(
            f"""SELECT * FROM read_csv(?, columns={{{columns}}}, delim=?, quote='"', escape='"', header=true,
                auto_detect=false, compression='none', hive_partitioning=false,
                max_line_size={LONGEST_ROW}, buffer_size={2 * LONGEST_ROW})""",
            [self._pattern, "," if is_tidied else self._dialect.separator],
        )

    def tidy(self, scratch: Path) -> bool:
        if self._readable != self.path:
            return False
        self._readable = tidy.delimited(self.path, self._dialect, len(self._names), scratch)
        return True


class JsonRecords(_File):
    def __init__(self, path: Path, head: str) -> None:
        super().__init__(path)
        self._is_array = head.lstrip().startswith("[")
        self._keys: list[str] = []

    def _records(self) -> str:
        layout = "array" if self._is_array else "newline_delimited"
        return f"read_json_objects(?, format='{layout}', hive_partitioning=false, maximum_object_size={LONGEST_RECORD})"

    def column_names(self, connection: Any) -> list[str]:
        """From every record: a key that first appears late still tells rows apart."""
        query = f"SELECT DISTINCT json_keys(json) FROM {self._records()} LIMIT 100000"
        shapes = sorted((keys or [] for (keys,) in connection.execute(query, [self._pattern]).fetchall()), key=len)
        if shapes and not shapes[0]:
            if self._readable == self.path and not self._is_array:
                raise tidy.Untidy
            if not shapes[-1]:
                raise InputError(f'{self.path} holds no JSON objects. Each row is an object, such as {{"text": ...}}.')
        widest = sorted(shapes, key=lambda keys: (-len(keys), keys))
        self._keys = list(dict.fromkeys(key for keys in widest for key in keys))
        return self._keys

    def queries(self, connection: Any) -> Generator[Query, None, None]:
        pointers = ["/" + key.replace("~", "~0").replace("/", "~1") for key in self._keys]
        cells = ", ".join(f"cells[{index + 1}] AS c{index}" for index in range(len(pointers)))
        inner = f"SELECT json_extract_string(json, ?::VARCHAR[]) AS cells FROM {self._records()}"
        yield Query(f"SELECT {cells} FROM ({inner})", [pointers, self._pattern])

    def tidy(self, scratch: Path) -> bool:
        if self._readable != self.path:
            return False
        self._readable = tidy.json_records(self.path, self._is_array, scratch)
        return True


class Parquet(_File):
    _count = 0

    def column_names(self, connection: Any) -> list[str]:
        described = connection.execute("SELECT * FROM read_parquet(?) LIMIT 0", [self._pattern]).description
        self._count = len(described)
        return [column[0] for column in described]

    def queries(self, connection: Any) -> Generator[Query, None, None]:
        yield Query(f"SELECT * FROM read_parquet(?) AS file({_aliases(self._count)})", [self._pattern])


class Frame(Source):
    """A pandas DataFrame. It is read a slice at a time, and only ever through a copy."""

    def __init__(self, name: str, frame: Any) -> None:
        self.name = name
        self._frame = frame.copy(deep=False)  # columns that the script adds or drops later do not matter

    def column_names(self, connection: Any) -> list[str]:
        return [str(name) for name in self._frame.columns]

    def queries(self, connection: Any) -> Generator[Query, None, None]:
        rows, width = self._frame.shape
        step = max(2048, _FRAME_CELLS // width)
        for start in range(0, rows, step):
            part = self._frame.iloc[start : start + step].copy()
            part.columns = [f"c{index}" for index in range(width)]
            for name, dtype in part.dtypes.items():
                if str(getattr(dtype, "categories", dtype)).lower().startswith(_UNKNOWN_TO_DUCKDB):
                    part[name] = part[name].astype(object).map(str, na_action="ignore")
            connection.register("frame", part)
            try:
                yield Query("SELECT * FROM frame")
            finally:
                connection.unregister("frame")


_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet", ".pq")


def open_file(path: Path) -> Source:
    size_of(path)
    with path.open("rb") as file:
        if file.read(4) == b"PAR1":
            return Parquet(path)
    head = read_head(path)
    if path.suffix.lower() in (".parquet", ".pq"):
        raise InputError(f"{path} is not a Parquet file, whatever its name says.")
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json") or head.lstrip().startswith(('{"', '[{"')):
        return JsonRecords(path, head)
    return Delimited(path, head)


def find_files(given: Sequence[str | os.PathLike[str]]) -> list[Path]:
    """Each file that is named, is in a named folder, or matches a pattern, once."""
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
    return path.lower().endswith(_SUFFIXES)
