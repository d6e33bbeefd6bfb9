"""The layout of a CSV file as scripts and spreadsheets save it: its separator, and where its header is."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from mlflow_doctor.collect.files import HEAD_CHARACTERS
from mlflow_doctor.core.errors import InputError

MOST_COLUMNS = 10_000
_SEPARATORS = ",\t;|"
_SAMPLE_ROWS = 200
_MOST_ROWS_ABOVE_HEADER = 50
_MOST_WORDS_IN_NAME = 4
_NEARBY_ROWS = 8
"""The rows below a row that are looked at, to tell whether it is the header."""


@dataclass(frozen=True)
class Dialect:
    """How a CSV file is laid out."""

    separator: str
    names: Sequence[str]
    """The header's cells without surrounding spaces. A name may be empty or repeated."""
    rows_above: int
    """Titles, comments and empty rows above the header."""
    lines_before_data: int
    sample: Sequence[Sequence[str]]
    """The first rows of data."""


class _Row(NamedTuple):
    cells: list[str]
    last_line: int

    @property
    def filled(self) -> int:
        """The number of cells that are not empty."""
        return sum(map(bool, self.cells))

    @property
    def is_remark(self) -> bool:
        return not self.filled or self.cells[0].startswith(("# ", "##", "```", "sep=")) or self.cells == ["#"]


class _Body(NamedTuple):
    """What a usual row of data is like: its number of cells, and how many of those are filled."""

    width: int
    filled: int


class _Fit(NamedTuple):
    """How well a separator explains the rows. The greater is the better."""

    splits_header: bool
    share_as_wide_as_header: float
    header_is_first: bool


_NO_FIT = _Fit(splits_header=False, share_as_wide_as_header=0.0, header_is_first=False)


def sniff(path: Path, head: str, knows: Callable[[str], bool]) -> Dialect:
    """Return the layout of the table that begins with `head`. `knows` tells the names that the caller expects."""
    if len(head) >= HEAD_CHARACTERS and "\n" not in head:
        raise InputError(f"The first line of {path} is longer than {HEAD_CHARACTERS:,} characters, the limit.")
    declared = re.match(r'"?sep=(.)', head)
    separators = declared[1] if declared else _SEPARATORS
    readings = {mark: _rows(head, mark) for mark in separators}
    separator = max(readings, key=lambda mark: _fit(readings[mark], knows))
    rows = readings[separator]
    position = _header_position(rows, knows)
    if position is None:
        raise InputError(f"{path} has no header row in its first {_MOST_ROWS_ABOVE_HEADER} rows.")
    header = rows[position]
    if len(header.cells) > MOST_COLUMNS:
        raise InputError(f"{path} has {len(header.cells):,} columns, and the limit is {MOST_COLUMNS:,}.")
    return Dialect(
        separator=separator,
        names=header.cells,
        rows_above=position,
        lines_before_data=header.last_line,
        sample=[row.cells for row in rows[position + 1 :] if row.filled],
    )


def _rows(head: str, separator: str) -> list[_Row]:
    """Return the first whole rows of a text."""
    reader = csv.reader(io.StringIO(head.replace("\0", "")), delimiter=separator, skipinitialspace=True)
    rows = []
    try:
        for cells in islice(reader, _SAMPLE_ROWS):
            rows.append(_Row([cell.strip() for cell in cells], reader.line_num))
    except csv.Error:  # A cell is very long, and the rows before it are sample enough.
        return rows
    is_cut = len(head) >= HEAD_CHARACTERS and 1 < len(rows) < _SAMPLE_ROWS
    if is_cut:
        rows.pop()
    return rows


def _fit(rows: list[_Row], knows: Callable[[str], bool]) -> _Fit:
    position = _header_position(rows, knows)
    if position is None:
        return _NO_FIT
    header = rows[position].cells
    if len(header) < 2:
        return _NO_FIT
    if position > 0 and not any(map(knows, header)) and _is_prose(header):
        return _NO_FIT
    widths = [len(row.cells) for row in rows[position:] if row.filled]
    share = widths.count(len(header)) / len(widths)
    return _Fit(splits_header=True, share_as_wide_as_header=round(share, 1), header_is_first=position == 0)


def _is_prose(cells: Sequence[str]) -> bool:
    return any(len(cell.split()) > _MOST_WORDS_IN_NAME for cell in cells)


def _header_position(rows: list[_Row], knows: Callable[[str], bool]) -> int | None:
    candidates = [index for index, row in enumerate(rows[:_MOST_ROWS_ABOVE_HEADER]) if not row.is_remark]
    if not candidates:
        return None
    # The lower half is data, however long the title is.
    data = [row for row in rows[len(rows) // 2 :] if row.filled]
    body = _body_of(data or [rows[candidates[-1]]])
    for index in candidates:
        row = rows[index]
        fewest_known = 2 if row.filled < body.filled else 1
        if sum(map(knows, row.cells)) >= fewest_known and not _is_detail(row):
            return index
        below = rows[index + 1 : index + 1 + _NEARBY_ROWS]
        if not _is_above_header(row, below, body, knows):
            return index
    return candidates[0]


def _body_of(data: list[_Row]) -> _Body:
    widths = Counter(len(row.cells) for row in data)
    commonest_width, _ = widths.most_common(1)[0]
    median_filled = sorted(row.filled for row in data)[len(data) // 2]
    return _Body(width=commonest_width, filled=median_filled)


def _is_detail(row: _Row) -> bool:
    """Return whether a row is a name and a value, as in `Exported:,2024-05-01` or `lr,0.001`."""
    if row.filled != 2:
        return False
    return row.cells[0].endswith(":") or bool(re.fullmatch(r"[\d.,:/e +-]+", row.cells[1]))


def _is_above_header(row: _Row, below: list[_Row], body: _Body, knows: Callable[[str], bool]) -> bool:
    """Return whether a row is a title, an export detail or a row of group names.

    It could also be a header that the data has outgrown.
    """
    first = row.cells[0]
    is_wide = body.width > 2
    fewest_known = 2 if is_wide else 1
    names_follow = any(sum(map(knows, other.cells)) >= fewest_known for other in below)
    precedes_gap = any(not other.filled for other in below)

    is_lone_cell = row.filled == 1 and body.filled > 1
    if is_lone_cell and (first or is_wide):
        return names_follow or len(row.cells) > 1 or not knows(first)

    # A header's first cell may be empty, above an index.
    filled_with_index = row.filled if first else row.filled + 1
    if filled_with_index >= body.filled:
        return names_follow and not any(map(knows, row.cells[1:])) and precedes_gap

    is_sparse = len(row.cells) >= body.width and row.filled <= body.filled / 2
    return is_sparse or names_follow or precedes_gap
