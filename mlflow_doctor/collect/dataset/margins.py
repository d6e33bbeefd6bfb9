"""Finds the rows at the top and the bottom of a CSV file that are not data: units, more headers and totals.

One such row would be a class of its own, or a row of gaps. A row that could be an example is left to be one.
"""

import contextlib
import csv
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from mlflow_doctor.collect.dataset.columns import Column, is_known
from mlflow_doctor.collect.dialect import Dialect
from mlflow_doctor.collect.files import open_text

Row = tuple[str, ...]

_MOST_ROWS = 3
"""This many rows at each end are doubted, and the others show what data is like."""
_FEWEST_ROWS_OF_DATA = 4
_TAIL_BYTES = 1 << 20
_TAIL_LINES = 200
_MOST_WORDS_IN_NAME = 3
_ROUNDING = 1e-6
_GAPS = ("", "nan", "null", "none", "na", "n/a", "#n/a", "?")
_FIGURE = re.compile(r"[-+($€£<>]*\.?\d[\d.,' ]*(e[-+]?\d+)?[ %)$€£]*", re.IGNORECASE)
_PLAIN_NUMBER = re.compile(r"-?\d+([.,]\d+)?(e[-+]?\d+)?")
_UNIT = re.compile(r"[(\[].*[)\]]|:?-+:?|str|string|categorical", re.IGNORECASE)
_TITLE_OF_TOTALS = re.compile(
    r"((grand |sub-?)?totals?|sum|average|mean|count)\W*(\d[\d.,]*( \w+)?\W*)?", re.IGNORECASE
)


def margins_of(path: Path, dialect: Dialect, width: int) -> list[Row]:
    """Return the rows that are not data, each as `width` cells without surrounding spaces.

    The header is among them, since it comes again wherever two files were joined.
    """
    if width < 2:
        return []
    header = as_row(dialect.names, width)
    first = [as_row(cells, width) for cells in dialect.sample]
    last = [as_row(cells, width) for cells in _last_lines(path, dialect)]
    margins = [*_headings(first), *_totals(path, dialect, [row for row in last if any(row)])]
    if _is_unlike_data(header, [row for row in first if row != header]):
        margins.append(header)
    return list(dict.fromkeys(margins))


def _is_unlike_data(header: Row, rows: Sequence[Row]) -> bool:
    """Return whether a header has a name that is no value of its column. That of pandas' `0,1` has none."""
    names = [(place, name) for place, name in enumerate(header) if name and not _FIGURE.fullmatch(name)]
    return any(all(row[place] != name for row in rows) for place, name in names)


def as_row(cells: Sequence[str], width: int) -> Row:
    padded = [*cells, *[""] * width]
    return tuple(cell.strip() for cell in padded[:width])


def _last_lines(path: Path, dialect: Dialect) -> Iterator[list[str]]:
    """Yield the cells of the last lines below the header. A line is read by itself, as it may lie inside a cell."""
    start = max(0, path.stat().st_size - _TAIL_BYTES)
    with path.open("rb") as file:
        file.seek(start)
        lines = file.read(_TAIL_BYTES).splitlines()
    # From the middle of a file, the first line is only the end of one.
    del lines[: 1 if start else dialect.lines_before_data]
    for line in lines[-_TAIL_LINES:]:
        text = line.decode(errors="backslashreplace").replace("\0", "")
        with contextlib.suppress(csv.Error):  # A cell that long is no total.
            yield from csv.reader([text], delimiter=dialect.separator, skipinitialspace=True)


def _columns(rows: Sequence[Row]) -> list[Column]:
    return [Column("", [cell for cell in cells if cell.lower() not in _GAPS]) for cells in zip(*rows, strict=True)]


def _headings(rows: Sequence[Row]) -> Iterator[Row]:
    """Yield those of the first rows that still belong to the header."""
    if len(rows) < _MOST_ROWS + _FEWEST_ROWS_OF_DATA:
        return
    columns = _columns(rows[_MOST_ROWS:])
    for row in rows[:_MOST_ROWS]:
        if not _is_heading(row, columns):
            return
        yield row


def _is_heading(row: Row, columns: Sequence[Column]) -> bool:
    """Return whether a row has nothing that the data has, but units and names, or words in the place of numbers."""
    filled = [(cell, column) for cell, column in zip(row, columns, strict=True) if cell.lower() not in _GAPS]
    if not filled or any(_FIGURE.fullmatch(cell) or cell in column.sample for cell, column in filled):
        return False
    if all(_is_unit(cell, column) or _is_name(cell) for cell, column in filled):
        return True
    # One word in the place of numbers, such as "unknown", marks a gap in a row that has anything else.
    words = [cell for cell, column in filled if column.is_number]
    return len(set(words)) > 1 or len(words) == len(filled) or any(map(_is_name, words))


def _is_unit(cell: str, column: Column) -> bool:
    """Return whether a cell is written as a unit is, and not as the lists or tagged texts of some columns are."""
    return bool(_UNIT.fullmatch(cell)) and not any(map(_UNIT.fullmatch, column.sample))


def _is_name(cell: str) -> bool:
    words = cell.split()
    return len(words) <= _MOST_WORDS_IN_NAME and any(map(is_known, words))


def _totals(path: Path, dialect: Dialect, last: Sequence[Row]) -> list[Row]:
    """Return those of the last rows that sum up the others. The whole file is read only if some look as if they do."""
    if len(last) < _MOST_ROWS + _FEWEST_ROWS_OF_DATA:
        return []
    columns = _columns(last[:-_MOST_ROWS])
    suspects = [row for row in last[-_MOST_ROWS:] if _may_be_totals(row, columns)]
    if not suspects:
        return []
    tallies = _tally_columns(path, dialect, suspects)
    return [row for row in suspects if _sums_up(row, tallies)]


def _may_be_totals(row: Row, columns: Sequence[Column]) -> bool:
    """Return whether a row is unlike an example, and has a title of totals or numbers as large as sums."""
    words = [cell for cell in row if cell and not _FIGURE.fullmatch(cell)]
    if len(words) > 1 or _could_be_an_example(row, columns):
        return False
    if any(map(_TITLE_OF_TOTALS.fullmatch, words)):
        return True
    are_large = []
    for cell, column in zip(row, columns, strict=True):
        own = _number(cell)
        above = [number for number in map(_number, column.sample) if number is not None]
        if own is not None and above and min(above) >= 0:
            are_large.append(own > 2 * max(above))
    return bool(are_large) and all(are_large)


def _could_be_an_example(row: Row, columns: Sequence[Column]) -> bool:
    """Return whether some columns have few values, as a label has, and the row has a usual one in each of them."""
    choices = [
        (cell, column) for cell, column in zip(row, columns, strict=True) if column.sample and not column.is_varied
    ]
    return bool(choices) and all(cell in column.sample for cell, column in choices)


@dataclass
class _Tally:
    """What one column adds up to, without the rows that may be its totals."""

    total: float = 0
    numbers: int = 0
    cells: int = 0
    has_title: bool = False
    """A word such as "average" is one of its values."""

    def add(self, cell: str) -> None:
        number = _number(cell)
        self.cells += bool(cell)
        if number is not None:
            self.total += number
            self.numbers += 1
        elif _TITLE_OF_TOTALS.fullmatch(cell):
            self.has_title = True


def _tally_columns(path: Path, dialect: Dialect, suspects: Sequence[Row]) -> list[_Tally]:
    """Return a tally for each column. A suspect that is repeated is an example, so only its first copy is left out."""
    width = len(suspects[0])
    tallies = [_Tally() for _ in range(width)]
    unseen = set(suspects)
    header = as_row(dialect.names, width)
    with open_text(path) as file, contextlib.suppress(csv.Error):  # The reader of the rows says what is wrong.
        lines = itertools.islice(file, dialect.lines_before_data, None)
        for cells in csv.reader(lines, delimiter=dialect.separator, skipinitialspace=True):
            row = as_row(cells, width)
            if row in unseen:
                unseen.remove(row)
            elif row != header:
                for tally, cell in zip(tallies, row, strict=True):
                    tally.add(cell)
    return tallies


def _sums_up(row: Row, tallies: Sequence[_Tally]) -> bool:
    """Return whether each number of a row is its column's sum or, under a title, its mean or its count."""
    cells = list(zip(row, tallies, strict=True))
    titled = [tally for cell, tally in cells if _TITLE_OF_TOTALS.fullmatch(cell)]
    if any(tally.has_title for tally in titled):
        return False
    numbers = [(cell, tally) for cell, tally in cells if _number(cell) is not None]
    if not titled:
        return all(_is_rounded(cell, tally.total) for cell, tally in numbers)
    if any("total" in cell.lower() for cell in row):  # That needs no proof, and its figures may be stale or formatted.
        return True
    return bool(numbers) and all(_is_a_summary(cell, tally) for cell, tally in numbers)


def _is_a_summary(cell: str, tally: _Tally) -> bool:
    summaries: list[float] = [tally.cells]
    if tally.numbers:
        summaries += [tally.total, tally.total / tally.numbers]
    return any(_is_rounded(cell, value) for value in summaries)


def _is_rounded(cell: str, value: float) -> bool:
    """Return whether a cell shows this value, to its own last digit. The cells that were summed are rounded too."""
    decimals = len(cell.replace(",", ".").partition(".")[2])
    return math.isclose(_number(cell) or 0, value, rel_tol=_ROUNDING, abs_tol=10**-decimals / 2)


def _number(cell: str) -> float | None:
    if not _PLAIN_NUMBER.fullmatch(cell):
        return None
    return float(cell.replace(",", "."))
