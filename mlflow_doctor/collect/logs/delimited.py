"""CSV and TSV, as scripts, Lightning, Keras, Ultralytics and spreadsheets write them."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import compress, islice
from pathlib import Path
from typing import TextIO

import numpy as np

from mlflow_doctor.collect.dialect import Dialect, sniff
from mlflow_doctor.collect.files import open_text
from mlflow_doctor.collect.logs import names
from mlflow_doctor.collect.logs.numbers import decimal_mark
from mlflow_doctor.collect.logs.table import Table
from mlflow_doctor.core.errors import InputError
from mlflow_doctor.core.text import counted

Rows = list[list[str]]

# Few enough that a batch dies young, before the garbage collector has looked at it twice.
_BATCH_ROWS = 500
_RECENT_ROWS = 20
_NUMBER = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?|nan", re.IGNORECASE)


def is_delimited(path: Path, head: str) -> bool:
    """Whether a text of unknown format is a table: a column holds numbers, under a header that holds none."""
    try:
        dialect = sniff(path, head, names.is_known)
    except InputError:
        return False
    if any(re.search(r"[\s:=]-?\d*\.\d", name) for name in dialect.names):
        return False
    numbers = Counter(column for row in dialect.sample for column, cell in enumerate(row) if _NUMBER.fullmatch(cell))
    named = [column for column, name in enumerate(dialect.names) if any(map(str.isalpha, name))]
    return any(2 * numbers[column] > len(dialect.sample) for column in named or numbers)


def read_delimited(path: Path, head: str) -> Table:
    dialect = sniff(path, head, names.is_known)
    if not any(map(str.isalpha, "".join(dialect.names).lower().replace("e", "").replace("nan", ""))):
        raise InputError(f"{path} has no header. Add a first line that names the columns, such as step,loss.")
    reader = _Reader(path, dialect)
    with open_text(path) as file:
        try:
            reader.read(file)
        except csv.Error as error:
            raise InputError(f"{path} is not valid CSV after row {reader.table.length:,}: {error}.") from error
    return reader.table


class _Reader:
    def __init__(self, path: Path, dialect: Dialect) -> None:
        self.dialect = dialect
        self.table = Table(path, decimal_mark(cell for row in dialect.sample for cell in row))
        self.too_wide = 0
        self._use_header(dialect.names)

    def _use_header(self, cells: Sequence[str]) -> None:
        self.header: list[str] = []
        seen: dict[str, int] = {}
        for name in map(str.strip, cells):
            seen[name] = seen.get(name, 0) + 1
            self.header.append(f"{name} ({seen[name]})" if name and seen[name] > 1 else name)
            if name:
                self.table.column(self.header[-1])
        self._names = frozenset(filter(None, self.header))

    def read(self, file: TextIO) -> None:
        rows = csv.reader(self._lines(file), delimiter=self.dialect.separator, skipinitialspace=True)
        filled = filter(any, rows)
        batch = list(islice(filled, _BATCH_ROWS))
        before: Rows = []
        while batch:
            following = list(islice(filled, _BATCH_ROWS))
            if not following and not self._last_line.endswith("\n") and self._is_cut(before + batch):
                batch.pop()
                self.table.notes.append("The last line was cut off, and was left out.")
            self._add(batch)
            before, batch = batch, following
        if self.too_wide:
            problem = f"{counted(self.too_wide, 'row')} with more cells than the header's {len(self.header)}"
            if self.too_wide > self.table.length:
                raise InputError(
                    f"{self.table.path} has {problem}. Name every column, and quote cells that hold "
                    f"{self.dialect.separator!r}."
                )
            self.table.notes.append(f"Left out {problem}.")

    def _lines(self, file: TextIO) -> Iterator[str]:
        self._last_line = "\n"
        for _ in range(self.dialect.lines_before_data):
            file.readline()
        while lines := file.readlines(1 << 16):
            if "\0" in "".join(lines):  # a crash can leave a block of zeros behind
                lines = [line.replace("\0", "") for line in lines]
            self._last_line = lines[-1]
            yield from lines

    def _is_cut(self, rows: Rows) -> bool:
        """Whether a last line that has no line end stopped early: it lacks cells, or its last number lacks digits."""
        last = rows[-1]
        if len(last) != len(self.header):
            return len(last) < len(self.header) and not last[0].startswith(("#", "```"))
        earlier = [row[-1] for row in rows[-_RECENT_ROWS:-1] if len(row) == len(last)]
        if len(earlier) < 5 or last[-1].strip(" +-").lower() in ("nan", "inf"):
            return False
        shortest, longest = min(map(len, earlier)), max(map(len, earlier))
        has_exponents = all("e-" in cell for cell in earlier)
        return len(last[-1]) < 2 * shortest - longest - 1 or (
            has_exponents and not last[-1].partition("e-")[2].strip("0")
        )

    def _add(self, rows: Rows) -> None:
        if set(map(len, rows)) == {len(self.header)}:
            columns = list(zip(*rows, strict=True))
            if not any(cell.strip() in self._names for cell in set(columns[0]) if not cell[-1:].isdigit()):
                self._add_columns(columns)
                return
        even: Rows = []
        for row in rows:
            if self._is_header(row):  # another run was appended
                self._add_columns(list(zip(*even, strict=True)))
                even = []
                self._use_header(row)
            elif any(map(str.strip, row[len(self.header) :])):
                self.too_wide += 1
            elif not row[0].startswith(("#", "```")):
                even.append((row + [""] * len(self.header))[: len(self.header)])
        self._add_columns(list(zip(*even, strict=True)))

    def _is_header(self, row: list[str]) -> bool:
        return sum(cell.strip() in self._names for cell in row) >= min(2, len(self._names))

    def _add_columns(self, columns: Sequence[Sequence[str]]) -> None:
        if not columns:
            return
        table = self.table
        rows = range(table.length, table.length + len(columns[0]))
        every_row = np.arange(rows.start, rows.stop, dtype=np.int64).tobytes()
        for name, cells in zip(self.header, columns, strict=True):
            if not name:  # pandas writes its index so
                continue
            if names.plain(name) in names.RUN_IDS or (values := self._plain_numbers(cells)) is None:
                for row, cell in zip(rows, cells, strict=True):
                    table.add_text(name, row, cell)
                continue
            column = table.columns[name]
            column.values.fromlist(values)
            if len(values) == len(cells):
                column.rows.frombytes(every_row)
            else:
                column.rows.extend(compress(rows, cells))
        table.length = rows.stop

    def _plain_numbers(self, cells: Sequence[str]) -> list[float] | None:
        """The quick way, for cells that are all plain numbers or empty."""
        if self.table.decimal_mark == ",":
            if "." in "".join(cells):
                return None
            cells = [cell.replace(",", ".") for cell in cells]
        try:
            return list(map(float, filter(None, cells)))
        except ValueError:
            return None
