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


class Column:
    """Only the cells that hold a number, so that a sparse log stays small."""

    __slots__ = ("first_text", "rows", "texts", "values")

    def __init__(self) -> None:
        self.rows, self.values = array("q"), array("d")
        self.texts = 0
        self.first_text = (0, "")

    def arrays(self) -> tuple[Ints, Floats]:
        return np.frombuffer(self.rows, np.int64), np.frombuffer(self.values, np.float64)


class Table:
    def __init__(self, path: Path, decimal_mark: str | None = ".") -> None:
        self.path = path
        self.decimal_mark = decimal_mark
        self.length = 0
        self.columns: dict[str, Column] = {}
        self.labels: dict[str, dict[str, array[int]]] = {}
        """The rows that hold each text, for the columns that name a split or a metric."""
        self.notes: list[str] = []

    def column(self, name: str) -> Column:
        if name not in self.columns:
            if len(self.columns) >= MOST_COLUMNS:
                raise InputError(f"{self.path} has more than {MOST_COLUMNS:,} columns, the limit.")
            self.columns[name] = Column()
        return self.columns[name]

    def part(self, rows: Ints, renamed: Mapping[str, str]) -> Table:
        """These rows, which are in order, of these columns under new names."""

        def overlaps(others: array[int]) -> bool:
            return bool(len(rows) and others[0] <= rows[-1] and rows[0] <= others[-1])

        def within(others: array[int]) -> tuple[array[int], Ints]:
            positions = np.minimum(np.searchsorted(np.asarray(others), rows), len(others) - 1)
            is_there = np.asarray(others)[positions] == rows
            return array("q", np.flatnonzero(is_there).astype(np.int64).tobytes()), positions[is_there]

        part = Table(self.path, self.decimal_mark)
        part.length, part.notes = len(rows), list(self.notes)
        for old, new in renamed.items():
            whole = self.columns[old]
            if len(whole.rows) > whole.texts and overlaps(whole.rows):
                own_rows, positions = within(whole.rows)
                if own_rows:  # Empty columns would take memory for runs times fields.
                    column = part.column(new)
                    column.rows = own_rows
                    column.values.frombytes(np.asarray(whole.values)[positions].tobytes())
            if old in self.labels and names.plain(old) not in (*names.RUN_IDS, *names.RUN_NAMES):
                part.labels[new] = {text: own for text, each in self.labels[old].items() if (own := within(each)[0])}
        return part

    def add_records(self, records: Iterable[Mapping[str, Any]]) -> None:
        for record in records:
            self._add_record(record, "", 1)
            self.length += 1

    def _add_record(self, record: Mapping[str, Any], prefix: str, depth: int) -> None:
        if depth > limits.DEEPEST_NESTING:
            raise InputError(f"{self.path} is nested more than {limits.DEEPEST_NESTING} levels deep, the limit.")
        columns, row = self.columns, self.length
        for key, value in record.items():
            name = prefix + key
            if type(value) is list and len(value) == 1:  # as `scheduler.get_last_lr()` returns
                value = value[0]
            if type(value) is float:
                column = columns.get(name) or self.column(name)
                column.rows.append(row)
                column.values.append(value)
            elif type(value) is str:
                self.add_text(name, row, value)
            elif type(value) is dict and "_type" not in value:  # W&B marks images and histograms so
                self._add_record(value, f"{name}/", depth + 1)

    def add_text(self, name: str, row: int, text: str) -> None:
        column = self.column(name)
        kind = names.plain(name)
        if kind in names.LABELS and (text := text.strip()):
            rows_by_label = self.labels.setdefault(name, {})
            if text in rows_by_label or len(rows_by_label) < MOST_COLUMNS:
                rows_by_label.setdefault(text, array("q")).append(row)
            return
        if column.texts > 1000 and not column.rows:  # plainly a text column: stop trying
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
            text = text.partition("/")[0]  # as in "3/100"
        return parse_number(text, self.decimal_mark)

    def numeric(self) -> dict[str, tuple[Ints, Floats]]:
        """The rows and values of each column that is mostly numbers. Notes the text that was left out of those."""
        found = {name: column for name, column in self.columns.items() if len(column.rows) > column.texts}
        spoiled = Counter({name: column.texts for name, column in found.items() if column.texts})
        for name, count in spoiled.most_common(3):
            row, text = found[name].first_text
            self.notes.append(
                f"{name} has {counted(count, 'cell')} with no number, left out. "
                f"The first is {text[:40]!r} in row {row + 1}."
            )
        for name, column in self.columns.items():
            if name not in found and column.texts and (names.is_known(name) or names.plain(name) in names.CLOCKS):
                self.notes.append(f"{name} was left out, because it holds text such as {column.first_text[1][:40]!r}.")
        return {name: column.arrays() for name, column in found.items()}
