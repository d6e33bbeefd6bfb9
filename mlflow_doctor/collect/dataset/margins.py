"""Finds the rows at the top and the bottom of a CSV file that are not data: units, more headers and totals.

One such row would be a class of its own, or a row of gaps. A row that could be an example is left to be one.
"""

import contextlib
import csv
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from mlflow_doctor.collect.dataset.columns import Column, is_known
from mlflow_doctor.collect.dialect import Dialect

Row = tuple[str, ...]

_MOST_ROWS = 3
"""This many rows at each end are doubted, and the others show what data is like."""
_FEWEST_ROWS_OF_DATA = 4
_FEWEST_ROWS_IN_A_SUM = 10
_TAIL_BYTES = 1 << 20
_TAIL_LINES = 200
_MOST_WORDS_IN_NAME = 3
_LEAST_SHARE_OF_SUM = 0.99
"""A total may have been rounded."""
_GAPS = ("", "nan", "null", "none", "na", "n/a", "#n/a", "?")
_FIGURE = re.compile(r"[-+($€£]*\d[\d.,' ]*(e[-+]?\d+)?[ %)$€£]*", re.IGNORECASE)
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
    margins = [*_headings(first), *_totals([row for row in last if any(row)])]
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
    """Return whether a row has nothing that the data has, and words in the place of numbers or else only names."""
    filled = [(cell, column) for cell, column in zip(row, columns, strict=True) if cell.lower() not in _GAPS]
    if not filled or any(_FIGURE.fullmatch(cell) or cell in column.sample for cell, column in filled):
        return False
    if all(_UNIT.fullmatch(cell) for cell, _ in filled):
        return True
    above_numbers = sum(column.is_number for _, column in filled)
    if above_numbers > 1:
        return True
    if any(len(cell.split()) > _MOST_WORDS_IN_NAME for cell in row):  # It may be a text with a mistyped label.
        return False
    return above_numbers == 1 or all(any(map(is_known, cell.split())) for cell in row)


def _totals(rows: Sequence[Row]) -> Iterator[Row]:
    """Yield those of the last rows that sum up the others."""
    if len(rows) < _MOST_ROWS + _FEWEST_ROWS_OF_DATA:
        return
    columns = _columns(rows[:-_MOST_ROWS])
    for row in rows[-_MOST_ROWS:]:
        words = [cell for cell in row if cell and not _FIGURE.fullmatch(cell)]
        if len(words) > 1 or _could_be_an_example(row, columns):
            continue
        if any(map(_TITLE_OF_TOTALS.fullmatch, words)) or _holds_sums(row, columns):
            yield row


def _could_be_an_example(row: Row, columns: Sequence[Column]) -> bool:
    """Return whether some columns have few values, as a label has, and the row has a usual one in each of them."""
    choices = [
        (cell, column) for cell, column in zip(row, columns, strict=True) if column.sample and not column.is_varied
    ]
    return bool(choices) and all(cell in column.sample for cell, column in choices)


def _holds_sums(row: Row, columns: Sequence[Column]) -> bool:
    """Return whether each number of a row is at least the sum of those above it, whatever its title and language."""
    reached = []
    for cell, column in zip(row, columns, strict=True):
        own = _numbers([cell])
        above = _numbers(column.sample)
        # The sum of a column with negative numbers, or with one that outweighs the rest, looks like any of them.
        if own and len(above) >= _FEWEST_ROWS_IN_A_SUM and min(above) >= 0 and sum(above) > 2 * max(above):
            reached.append(own[0] >= _LEAST_SHARE_OF_SUM * sum(above))
    return bool(reached) and all(reached)


def _numbers(cells: Sequence[str]) -> list[float]:
    return [float(cell.replace(",", ".")) for cell in cells if re.fullmatch(r"-?\d+([.,]\d+)?", cell)]
