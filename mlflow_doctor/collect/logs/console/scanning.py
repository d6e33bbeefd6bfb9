"""Gathers the numbers of a whole file, layout by layout, in bounded memory.

Lines that differ only in their digits have the same shape. One line of each shape is parsed, and the numbers of all
the others are cut out by position, a chunk of the file at a time.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any, BinaryIO

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mlflow_doctor.collect.logs.console.lines import LONGEST_LINE, Layout, Place, Template, parse
from mlflow_doctor.core.series import Floats, Ints

MOST_CELLS = 4_000_000
"""Past this many numbers, the commonest layout keeps only every second line."""
_CHUNK = 1 << 20
_TAIL = 1 << 18
_MOST_SHAPES, _MOST_LAYOUTS = 50_000, 4000
_LONGEST_NUMBER = 32
_FIRST_BUDGET, _BUDGET_SHARE, _COST_OF_A_LINE = 1_500_000, 0.01, 50
"""Parsing is a hundred times slower than cutting, so it gets this many characters and this share of the file."""

_ESCAPE = re.compile(rb"\x1b(?:\[[0-9;?]{0,40}[A-Za-z]|\][^\x07\x1b\n]{0,400}(?:\x07|\x1b\\))")
_HINT = re.compile(rb"loss|epoch|\bnan\b")
_IN_NAME = np.array([(chr(byte).isalpha() and byte < 128) or chr(byte) in "_@" for byte in range(256)])


@dataclass
class Rows:
    """The lines of one layout. The columns are a line's place among all redraws, its number, and its fields."""

    blocks: list[Floats] = field(default_factory=list)
    seen: int = 0
    kept: int = 0
    stride: int = 1

    def add(self, block: Floats) -> None:
        self.blocks.append(_thinned(block, self.stride, -self.seen % self.stride))
        self.seen, self.kept = self.seen + len(block), self.kept + len(self.blocks[-1])

    def halve(self) -> None:
        self.blocks = [_thinned(self.whole(), 2, 0)]
        self.stride, self.kept = self.stride * 2, len(self.blocks[0])

    def whole(self) -> Floats:
        self.blocks = [np.concatenate(self.blocks)]
        return self.blocks[0]


def _thinned(block: Floats, stride: int, first: int) -> Floats:
    """The last row stays, and so does the first one that is not finite."""
    if stride == 1:
        return block
    keep = np.zeros(len(block), bool)
    keep[first::stride] = keep[-1] = True
    keep[np.flatnonzero(~np.isfinite(block).all(axis=1))[:1]] = True
    return block[keep]


class Scan:
    def __init__(self, file: BinaryIO) -> None:
        self.rows: dict[Layout, Rows] = {}
        self.tail = b""
        """The end of the file, without colour codes."""
        self.lines = 0
        """The line ends that were seen."""
        self.was_cut = False
        self.passed_over = 0
        """The lines that may hold a metric and were not parsed, for lack of budget."""
        self._pieces = 0
        self._shapes: dict[bytes, int] = {}
        self._numbers: dict[Template | None, int] = {None: 0}
        self._budget = float(_FIRST_BUDGET)
        rest = file.read(3).removeprefix(b"\xef\xbb\xbf")
        while data := file.read(_CHUNK):
            data = rest + data
            end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
            rest = data[end:][: 2 * LONGEST_LINE]
            self._add(data[:end])
        self._add(rest + b"\r", is_unended=True)

    def _add(self, data: bytes, is_unended: bool = False) -> None:
        data = (_ESCAPE.sub(b"", data) if b"\x1b" in data else data).translate(None, b"\b\0")
        data = data.replace("\u00a0".encode(), b" ")  # Text that is copied from a web page has no-break spaces.
        self.tail = (self.tail + data[-_TAIL:])[-_TAIL:]
        text = np.frombuffer(b"\r\r" + data + b"\r" * _LONGEST_NUMBER, np.uint8)
        starts, ends, shapes = _shapes(text)
        breaks = np.flatnonzero((text == ord("\n")) | (text == ord("\r")))
        # A number that ends the file may have lost its last digits, if no line of this shape came before.
        if is_unended and re.search(rb"[\d.][-+e]{0,2}\r\Z", data):
            self.was_cut = shapes[1] not in self._shapes or bool(re.search(rb"e[-+]0\r\Z", data))
            if self.was_cut:
                return
        numbers = self._template_numbers(shapes[:-1], text, breaks)
        lines = self.lines + 1 + np.cumsum(text[breaks] == ord("\n"))
        first_runs = starts.searchsorted(breaks)
        templates, order = list(self._numbers), np.argsort(numbers, kind="stable")
        blocks: dict[Layout, list[Floats]] = {}
        for pieces in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1):
            if template := templates[numbers[pieces[0]]]:
                values = _values(template, text, starts, ends, first_runs[pieces])
                block = np.column_stack((self._pieces + pieces, lines[pieces], values))
                blocks.setdefault(template.layout, []).append(block)
        for layout, parts in blocks.items():
            block = np.concatenate(parts)
            self.rows.setdefault(layout, Rows()).add(block[block[:, 0].argsort()] if len(parts) > 1 else block)
        self.lines, self._pieces = int(lines[-1]) - 1, self._pieces + len(breaks)
        self._keep_within_limits()

    def _template_numbers(self, shapes: list[bytes], text: Any, breaks: Ints) -> Ints:
        known = self._shapes
        numbers = np.fromiter(map(known.get, shapes, repeat(-1)), np.int64, len(shapes))
        new: dict[bytes, list[int]] = {}
        for piece in np.flatnonzero(numbers < 0).tolist():
            new.setdefault(shapes[piece], []).append(piece)
        self._budget += len(text) * _BUDGET_SHARE
        hinted = {shape for shape in new if _HINT.search(shape.lower())}
        for shape in sorted(new, key=lambda shape: (shape not in hinted, -len(new[shape]))):
            pieces, template = new[shape], None
            if len(shape) <= LONGEST_LINE and (shape in hinted or b"0" in shape or b"  " in shape.strip()):
                # Half of the first budget is kept for the lines that are likely to matter.
                if self._budget < (0 if shape in hinted else _FIRST_BUDGET / 2):
                    self.passed_over += len(pieces) * (shape in hinted)
                    numbers[pieces] = 0
                    continue
                self._budget -= len(shape) + _COST_OF_A_LINE
                template = parse(text[breaks[pieces[0]] + 1 : breaks[pieces[0] + 1]].tobytes().decode(errors="replace"))
            numbers[pieces] = known[shape] = self._numbers.setdefault(template, len(self._numbers))
        return numbers

    def _keep_within_limits(self) -> None:
        if len(self._shapes) > _MOST_SHAPES or sum(map(len, self._shapes)) > 16 * _CHUNK:
            self._shapes = {shape: number for shape, number in self._shapes.items() if number}
        if len(self._numbers) > _MOST_SHAPES // 2 or len(self._shapes) > _MOST_SHAPES:
            self._shapes, self._numbers = {}, {None: 0}
        if len(self.rows) > _MOST_LAYOUTS:
            by_use = sorted(self.rows.items(), key=lambda each: (each[1].seen, each[0].kind == "header"))
            self.rows = dict(by_use[-_MOST_LAYOUTS // 2 :])
        while True:
            cells = {layout: rows.kept * rows.blocks[0].shape[1] for layout, rows in self.rows.items()}
            if sum(cells.values()) <= MOST_CELLS:
                return
            self.rows[max(cells, key=cells.__getitem__)].halve()


def _shapes(text: Any) -> tuple[Ints, Ints, list[bytes]]:
    """Where each run of digits starts and ends, and the shape of the text after each line break."""
    is_digit = text - ord("0") < 10
    edges = np.flatnonzero(is_digit[1:] != is_digit[:-1]) + 1
    starts, ends = edges[::2].copy(), edges[1::2].copy()
    # One or two digits that end a word, as in `acc1` and `mAP50`, are part of a name.
    is_name = _IN_NAME[text[starts - 1]] & (ends - starts <= 2) & ~is_digit[starts - 2]
    shape, keep = text.copy(), ~is_digit
    shape[starts[~is_name]] = ord("0")
    keep[starts] = keep[ends[is_name] - 1] = True
    return starts, ends, shape[keep].tobytes().replace(b"\r", b"\n").split(b"\n")[1:]


def _values(template: Template, text: Any, starts: Ints, ends: Ints, first_runs: Ints) -> Floats:
    """A row of numbers for each line, given the position of its first run of digits among all."""
    values = np.empty((len(first_runs), len(template.places)))
    places = {column: place for column, place in enumerate(template.places) if isinstance(place, Place)}
    for column, place in enumerate(template.places):
        if isinstance(place, str):
            values[:, column] = float(place)
    if places:
        first, last, lead, has_commas = np.array(list(places.values())).T
        begins = starts[first_runs[:, None] + first] - lead
        widths = ends[first_runs[:, None] + last] - begins
        width = min(int(widths.max()), _LONGEST_NUMBER)
        cut = sliding_window_view(text, width)[begins]
        cut *= np.arange(width) < widths[..., None]
        cut[widths > width] = ord("0")
        cells = cut.view(f"S{width}")[..., 0]
        for column in np.flatnonzero(has_commas).tolist():
            cells[:, column] = [cell.replace(b",", b"") for cell in cells[:, column].tolist()]
        with np.errstate(over="ignore"):
            found = cells.astype(np.float64)
        for row, column in np.argwhere(widths > width):  # A diverged loss in fixed notation has dozens of digits.
            found[row, column] = float(text[begins[row, column] :][: widths[row, column]].tobytes().replace(b",", b""))
        values[:, list(places)] = found
    return values
