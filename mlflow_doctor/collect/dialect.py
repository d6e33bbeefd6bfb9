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


@dataclass(frozen=True)
class Dialect:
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
        return sum(map(bool, self.cells))

    @property
    def is_remark(self) -> bool:
        return not self.filled or self.cells[0].startswith(("# ", "##", "```", "sep=")) or self.cells == ["#"]


def sniff(path: Path, head: str, knows: Callable[[str], bool]) -> Dialect:
    """The layout of the table that begins with `head`. `knows` tells the column names that the caller expects."""
    if len(head) >= HEAD_CHARACTERS and "\n" not in head:
        raise InputError(f"The first line of {path} is longer than {HEAD_CHARACTERS:,} characters, the limit.")
    declared = re.match(r'"?sep=(.)', head)
    readings = {mark: _rows(head, mark) for mark in (declared[1] if declared else _SEPARATORS)}
    separator = max(readings, key=lambda mark: _fit(readings[mark], knows))
    rows = readings[separator]
    position = _header_position(rows, knows)
    if position is None:
        raise InputError(f"{path} has no header row in its first {_MOST_ROWS_ABOVE_HEADER} rows.")
    header = rows[position]
    if len(header.cells) > MOST_COLUMNS:
        raise InputError(f"{path} has {len(header.cells):,} columns, and the limit is {MOST_COLUMNS:,}.")
    sample = [row.cells for row in rows[position + 1 :] if row.filled]
    return Dialect(separator, header.cells, position, header.last_line, sample)


def _rows(head: str, separator: str) -> list[_Row]:
    reader = csv.reader(io.StringIO(head.replace("\0", "")), delimiter=separator, skipinitialspace=True)
    rows = []
    try:
        for cells in islice(reader, _SAMPLE_ROWS):
            rows.append(_Row([cell.strip() for cell in cells], reader.line_num))
    except csv.Error:  # a very long cell: the rows before it are sample enough
        return rows
    is_cut = len(head) >= HEAD_CHARACTERS and 1 < len(rows) < _SAMPLE_ROWS
    return rows[:-1] if is_cut else rows


def _fit(rows: list[_Row], knows: Callable[[str], bool]) -> tuple[bool, float, bool]:
    """How well a separator explains the rows: it splits the header, and the rows below are as wide."""
    position = _header_position(rows, knows)
    if position is None:
        return False, 0.0, False
    header = rows[position].cells
    widths = [len(row.cells) for row in rows[position:] if row.filled]
    if len(header) < 2 or (position and not any(map(knows, header)) and _is_prose(header)):
        return False, 0.0, False
    return True, round(widths.count(len(header)) / len(widths), 1), position == 0


def _is_prose(cells: Sequence[str]) -> bool:
    return any(len(cell.split()) > 4 for cell in cells)


def _header_position(rows: list[_Row], knows: Callable[[str], bool]) -> int | None:
    candidates = [index for index, row in enumerate(rows[:_MOST_ROWS_ABOVE_HEADER]) if not row.is_remark]
    if not candidates:
        return None
    # The lower half is data, however long the title is.
    body = [row for row in rows[len(rows) // 2 :] if row.filled] or [rows[candidates[-1]]]
    width = Counter(len(row.cells) for row in body).most_common(1)[0][0]
    filled = sorted(row.filled for row in body)[len(body) // 2]
    for index in candidates:
        row = rows[index]
        if sum(map(knows, row.cells)) > (row.filled < filled) and not _is_detail(row):
            return index
        if not _is_above_header(row, rows[index + 1 :], width, filled, knows):
            return index
    return candidates[0]


def _is_detail(row: _Row) -> bool:
    """As in `Exported:,2024-05-01` or `lr,0.001`."""
    return row.filled == 2 and (row.cells[0].endswith(":") or bool(re.fullmatch(r"[\d.,:/e +-]+", row.cells[1])))


def _is_above_header(row: _Row, below: list[_Row], width: int, filled: int, knows: Callable[[str], bool]) -> bool:
    """Whether a row is a title, an export detail or a row of group names, and not a header that data has outgrown."""
    names_follow = any(sum(map(knows, other.cells)) > (width > 2) for other in below[:8])
    if row.filled == 1 < filled and (row.cells[0] or width > 2):
        return names_follow or len(row.cells) > 1 or not knows(row.cells[0])
    if row.filled + (not row.cells[0]) >= filled:
        return names_follow and not any(map(knows, row.cells[1:])) and _precedes_gap(below)
    return (len(row.cells) >= width and row.filled <= filled / 2) or names_follow or _precedes_gap(below)


def _precedes_gap(below: list[_Row]) -> bool:
    return any(not row.filled for row in below[:8])
