"""The cells of a log, column by column, whatever format they came in."""

from __future__ import annotations

from array import array
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mlflow_doctor.collect.dialect import MOST_COLUMNS
from mlflow_doctor.collect.logs import limits, names
from mlflow_doctor.collect.logs.numbers import AmbiguousNumber, parse_moment, parse_number
from mlflow_doctor.core.errors import InputError
from mlflow_doctor.core.secrets import data_without_secrets
from mlflow_doctor.core.series import Floats, Ints
from mlflow_doctor.core.text import counted

_MOST_TEXTS_TRIED = 1000
"""A column that begins with more texts than this is plainly one of text, and is parsed no further."""
_MOST_NOTED_COLUMNS = 3
_LONGEST_QUOTE = 40


class Column:
    """The cells of a column that hold a number. Only those are kept, so that a sparse log stays small."""

    __slots__ = ("first_text", "rows", "texts", "values")

    def __init__(self) -> None:
        self.rows = array("q")
        self.values = array("d")
        self.texts = 0
        """The number of cells that hold something else."""
        self.first_text = (0, "")
        """The row and the text of the first of those."""

    @property
    def is_numeric(self) -> bool:
        """Whether most cells hold a number."""
        return len(self.rows) > self.texts

    def arrays(self) -> tuple[Ints, Floats]:
        """Return the rows and their values, without copying them."""
        return np.frombuffer(self.rows, np.int64), np.frombuffer(self.values, np.float64)


class Table:
    """The columns of a log, which its reader fills, and the notes on what was left out."""

    def __init__(self, path: Path, decimal_mark: str | None = ".") -> None:
        self.path = path
        self.decimal_mark = decimal_mark
        self.length = 0
        self.columns: dict[str, Column] = {}
        self.labels: dict[str, dict[str, array[int]]] = {}
        """The rows that hold each text, for the columns that name a split or a metric."""
        self.notes: list[str] = []
        self.unread: list[str] = []
        """Why rows were left out among which a fault could lie."""
        self.may_hide_nan: set[str] = set()
        """The columns in which NaN may have been saved as an empty cell or as `null`."""

    def column(self, name: str) -> Column:
        """Return the column of this name, which is made if it is new."""
        if name not in self.columns:
            if len(self.columns) >= MOST_COLUMNS:
                raise InputError(f"{self.path} has more than {MOST_COLUMNS:,} columns, the limit.")
            self.columns[name] = Column()
        return self.columns[name]

    def part(self, rows: Ints, renamed: Mapping[str, str]) -> Table:
        """Return a table of these rows, which are in order, and of these columns under new names."""
        part = Table(self.path, self.decimal_mark)
        part.length = len(rows)
        part.notes = list(self.notes)
        part.unread = self.unread
        for old, new in renamed.items():
            whole = self.columns[old]
            if old in self.may_hide_nan:
                part.may_hide_nan.add(new)
            if whole.is_numeric and _overlap(rows, whole.rows):
                own_rows, positions = _in_common(rows, whole.rows)
                if own_rows:  # Empty columns would take memory for runs times fields.
                    column = part.column(new)
                    column.rows = own_rows
                    column.values.frombytes(np.asarray(whole.values)[positions].tobytes())
            if old in self.labels and names.plain(old) not in (*names.RUN_IDS, *names.RUN_NAMES):
                part.labels[new] = _labels_within(rows, self.labels[old])
        return part

    def add_records(self, records: Iterable[Mapping[str, object]]) -> None:
        """Add a row for each record. A nested record gives columns such as `train/loss`."""
        for record in records:
            self._add_record(record, prefix="", depth=1)
            self.length += 1

    def _add_record(self, record: Mapping[str, Any], prefix: str, depth: int) -> None:
        if depth > limits.DEEPEST_NESTING:
            raise InputError(f"{self.path} is nested more than {limits.DEEPEST_NESTING} levels deep, the limit.")
        columns = self.columns
        row = self.length
        for key, value in record.items():
            name = prefix + key
            if type(value) is list and len(value) == 1:  # `scheduler.get_last_lr()` returns such a list.
                value = value[0]
            if type(value) is float:
                column = columns.get(name) or self.column(name)
                column.rows.append(row)
                column.values.append(value)
            elif type(value) is str:
                self.add_text(name, row, value)
            elif value is None:
                self.may_hide_nan.add(name)
            elif type(value) is dict and "_type" not in value:  # W&B marks images and histograms so.
                self._add_record(value, f"{name}/", depth + 1)

    def add_text(self, name: str, row: int, text: str) -> None:
        """Add a cell that came as text: a label, a number, or something that is only counted."""
        column = self.column(name)
        kind = names.plain(name)
        if kind in names.LABELS:
            text = text.strip()
            if text:
                rows_by_label = self.labels.setdefault(name, {})
                if text in rows_by_label or len(rows_by_label) < MOST_COLUMNS:
                    rows_by_label.setdefault(text, array("q")).append(row)
                return
        if column.texts > _MOST_TEXTS_TRIED and not column.rows:
            return
        try:
            value = self._parse(text, kind)
        except AmbiguousNumber:
            raise InputError(
                f"{self.path} has {text!r} in row {row + 1} of {name!r}, and that comma could mark decimals or "
                "thousands. Save the file with decimal points and no thousands separators."
            ) from None
        except ValueError:
            if not column.texts:
                column.first_text = (row, data_without_secrets(text, name))  # A note quotes its beginning.
            column.texts += 1
            return
        if value is not None:
            column.rows.append(row)
            column.values.append(value)

    def _parse(self, text: str, kind: str) -> float | None:
        if kind in names.CLOCKS and ":" in text:
            return parse_moment(text)
        if "/" in text and (kind in names.STEPS or kind in names.EPOCHS) and text.strip()[:1].isdigit():
            text = text.partition("/")[0]  # As in "3/100".
        return parse_number(text, self.decimal_mark)

    def numeric(self) -> dict[str, tuple[Ints, Floats]]:
        """Return the rows and values of each column that is mostly numbers, and note the text that was left out."""
        found = {name: column for name, column in self.columns.items() if column.is_numeric}
        self._note_cells_left_out(found)
        self._note_columns_left_out()
        return {name: column.arrays() for name, column in found.items()}

    def _note_cells_left_out(self, columns: Mapping[str, Column]) -> None:
        spoiled = Counter({name: column.texts for name, column in columns.items() if column.texts})
        for name, count in spoiled.most_common(_MOST_NOTED_COLUMNS):
            row, text = columns[name].first_text
            self.notes.append(
                f"{name} has {counted(count, 'cell')} with no number, left out. "
                f"The first is {text[:_LONGEST_QUOTE]!r} in row {row + 1}."
            )

    def _note_columns_left_out(self) -> None:
        for name, column in self.columns.items():
            if column.is_numeric or not column.texts:
                continue
            if names.is_known(name) or names.plain(name) in names.CLOCKS:
                _, text = column.first_text
                self.notes.append(f"{name} was left out, because it holds text such as {text[:_LONGEST_QUOTE]!r}.")


def _overlap(rows: Ints, others: array[int]) -> bool:
    return bool(len(rows) and others[0] <= rows[-1] and rows[0] <= others[-1])


def _in_common(rows: Ints, others: array[int]) -> tuple[array[int], Ints]:
    """Return the positions of the rows that are in both: first among `rows`, and then among `others`."""
    other_rows = np.asarray(others)
    positions = np.minimum(np.searchsorted(other_rows, rows), len(others) - 1)
    is_there = other_rows[positions] == rows
    own_positions = np.flatnonzero(is_there).astype(np.int64)
    return array("q", own_positions.tobytes()), positions[is_there]


def _labels_within(rows: Ints, rows_by_label: Mapping[str, array[int]]) -> dict[str, array[int]]:
    within = {}
    for label, its_rows in rows_by_label.items():
        own_rows, _ = _in_common(rows, its_rows)
        if own_rows:
            within[label] = own_rows
    return within
