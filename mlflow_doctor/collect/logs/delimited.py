"""CSV and TSV, as scripts, Lightning, Keras, Ultralytics and spreadsheets write them.

Semicolons, tabs, `|`, a `sep=` line, title and comment rows, a byte-order mark, padding and any line end are accepted.
The last line counts as cut off if it has no line end, and either lacks cells or ends in a number much shorter than
those above it. So a cut that takes only the last digit or two cannot be seen. Console output that holds such a table is
read as one, and a traceback under it is then missed.
"""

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
_BATCH_CHARACTERS = 1 << 16
_RECENT_ROWS = 20
_FEWEST_RECENT_ROWS = 5
_STRAY_SHARE = 0.02
"""A few rows may be garbled by two writers. A fault that lasts shows in the others."""
_REMARKS = ("#", "```")
_NUMBER = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?|nan", re.IGNORECASE)


def is_delimited(path: Path, head: str) -> bool:
    """Return whether a text of unknown format is a table: a column holds numbers, under a header that holds none."""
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
    """Read a CSV or TSV file that begins with `head`."""
    dialect = sniff(path, head, names.is_known)
    if not _has_words(dialect.names):
        raise InputError(f"{path} has no header. Add a first line that names the columns, such as step,loss.")
    reader = _Reader(path, dialect)
    with open_text(path) as file:
        try:
            reader.read(file)
        except csv.Error as error:
            raise InputError(f"{path} is not valid CSV after row {reader.table.length:,}: {error}.") from error
    return reader.table


def _has_words(cells: Sequence[str]) -> bool:
    """Return whether the cells have letters other than those of numbers such as `1e-3` and `nan`."""
    text = "".join(cells).lower().replace("e", "").replace("nan", "")
    return any(map(str.isalpha, text))


class _Reader:
    """Fills a table from a file, a batch of rows at a time."""

    def __init__(self, path: Path, dialect: Dialect) -> None:
        self.dialect = dialect
        self.table = Table(path, decimal_mark(cell for row in dialect.sample for cell in row))
        self.too_wide = 0
        self._last_line = "\n"
        self._use_header(dialect.names)

    def _use_header(self, cells: Sequence[str]) -> None:
        self.header: list[str] = []
        seen: Counter[str] = Counter()
        for name in map(str.strip, cells):
            seen[name] += 1
            if name:
                if seen[name] > 1:
                    name = f"{name} ({seen[name]})"
                self.table.column(name)
                self.table.may_hide_nan.add(name)
            self.header.append(name)
        self._names = frozenset(filter(None, self.header))

    def read(self, file: TextIO) -> None:
        rows = csv.reader(self._lines(file), delimiter=self.dialect.separator, skipinitialspace=True)
        filled = filter(any, rows)
        batch = list(islice(filled, _BATCH_ROWS))
        before: Rows = []
        while batch:
            following = list(islice(filled, _BATCH_ROWS))
            ends_inside_line = not following and not self._last_line.endswith("\n")
            if ends_inside_line and self._is_cut(before + batch):
                batch.pop()
                self.table.notes.append("The last line was cut off, and was left out.")
            self._add(batch)
            before = batch
            batch = following
        if self.too_wide:
            self._report_wide_rows()

    def _report_wide_rows(self) -> None:
        problem = f"{counted(self.too_wide, 'row')} with more cells than the header's {len(self.header)}"
        if self.too_wide > self.table.length:
            raise InputError(
                f"{self.table.path} has {problem}. Name every column, and quote cells that hold "
                f"{self.dialect.separator!r}."
            )
        self.table.notes.append(f"Left out {problem}.")
        if self.too_wide > max(1, _STRAY_SHARE * self.table.length):
            self.table.unread.append(f"the reader left out {problem}")

    def _lines(self, file: TextIO) -> Iterator[str]:
        for _ in range(self.dialect.lines_before_data):
            file.readline()
        while lines := file.readlines(_BATCH_CHARACTERS):
            if "\0" in "".join(lines):  # A crash can leave a block of zeros behind.
                lines = [line.replace("\0", "") for line in lines]
            self._last_line = lines[-1]
            yield from lines

    def _is_cut(self, rows: Rows) -> bool:
        """Return whether a last line with no line end stopped early, and lacks cells or its last digits."""
        last = rows[-1]
        if len(last) != len(self.header):
            return len(last) < len(self.header) and not last[0].startswith(_REMARKS)
        earlier = [row[-1] for row in rows[-_RECENT_ROWS:-1] if len(row) == len(last)]
        return _lacks_digits(last[-1], earlier)

    def _add(self, rows: Rows) -> None:
        is_even = set(map(len, rows)) == {len(self.header)}
        if is_even:
            columns = _columns_of(rows)
            may_hold_header = any(cell.strip() in self._names for cell in set(columns[0]) if not cell[-1:].isdigit())
            if not may_hold_header:
                self._add_columns(columns)
                return
        self._add_one_by_one(rows)

    def _add_one_by_one(self, rows: Rows) -> None:
        even: Rows = []
        for row in rows:
            width = len(self.header)
            if self._is_header(row):  # Another run was appended.
                self._add_columns(_columns_of(even))
                even = []
                self._use_header(row)
            elif any(map(str.strip, row[width:])):
                self.too_wide += 1
            elif not row[0].startswith(_REMARKS):
                padded = row + [""] * width
                even.append(padded[:width])
        self._add_columns(_columns_of(even))

    def _is_header(self, row: list[str]) -> bool:
        return sum(cell.strip() in self._names for cell in row) >= min(2, len(self._names))

    def _add_columns(self, columns: Sequence[Sequence[str]]) -> None:
        if not columns:
            return
        table = self.table
        rows = range(table.length, table.length + len(columns[0]))
        every_row = np.arange(rows.start, rows.stop, dtype=np.int64).tobytes()
        for name, cells in zip(self.header, columns, strict=True):
            if not name:  # pandas writes its index so.
                continue
            values = None
            if names.plain(name) not in names.RUN_IDS:
                values = self._plain_numbers(cells)
            if values is None:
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
        """Return the numbers the quick way, if all cells are plain numbers or empty."""
        if self.table.decimal_mark == ",":
            if "." in "".join(cells):
                return None
            cells = [cell.replace(",", ".") for cell in cells]
        try:
            return list(map(float, filter(None, cells)))
        except ValueError:
            return None


def _columns_of(rows: Rows) -> list[tuple[str, ...]]:
    return list(zip(*rows, strict=True))


def _lacks_digits(cell: str, earlier: Sequence[str]) -> bool:
    """Return whether a number is far shorter than those above it, or lacks the exponent that they all have."""
    if len(earlier) < _FEWEST_RECENT_ROWS or cell.strip(" +-").lower() in ("nan", "inf"):
        return False
    shortest = min(map(len, earlier))
    spread = max(map(len, earlier)) - shortest
    if len(cell) < shortest - spread - 1:
        return True
    exponent = cell.partition("e-")[2].strip("0")
    return not exponent and all("e-" in each for each in earlier)
