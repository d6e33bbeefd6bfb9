"""Gathers the numbers of a whole file, layout by layout, in bounded memory.

Lines that differ only in their digits have the same shape. One line of each shape is parsed, and the numbers of all
the others are cut out by position, a chunk of the file at a time.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import repeat
from typing import BinaryIO

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from mlflow_doctor.collect.logs.console.lines import LONGEST_LINE, Layout, Place, Template, parse
from mlflow_doctor.collect.logs.console.thinning import thin
from mlflow_doctor.core.series import Floats, Ints

MOST_CELLS = 4_000_000
"""Past this many numbers, the commonest layout keeps only every second line."""
_CHUNK = 1 << 20
_TAIL = 1 << 18
_MOST_SHAPES = 50_000
_MOST_CHUNKS_OF_SHAPES = 16
_MOST_LAYOUTS = 4000
_LONGEST_NUMBER = 32
_LONGEST_TITLE = 100

# Parsing is a hundred times slower than cutting, so it gets this many characters and this share of the file.
_FIRST_BUDGET = 1_500_000
_BUDGET_SHARE = 0.01
_COST_OF_A_LINE = 50

# Templates are known by their numbers. These two stand for a line with no fields, and for one of a new shape.
_NO_TEMPLATE = 0
_NEW_SHAPE = -1

_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_ESCAPE = re.compile(rb"\x1b(?:\[[0-9;?]{0,40}[A-Za-z]|\][^\x07\x1b\n]{0,400}(?:\x07|\x1b\\))")
_METRIC = rb"(?<![a-z])(?:acc|accuracy|auc|f1|reward|return|ppl|perplexity|nll|r?mse|mae|grad.?norm|gnorm)\w?\W{1,4}0"
_HINT = re.compile(rb"loss|epoch|\bnan\b|" + _METRIC)
_SPLIT = re.compile(rb"train|val|test")
_LOSS_WITH_VALUE = re.compile(rb"loss\W{1,4}(?:0|nan|inf)")
_IN_NAME = np.array([(chr(byte).isalpha() and byte < 128) or chr(byte) in "_@" for byte in range(256)])

_Bytes = NDArray[np.uint8]


@dataclass
class Rows:
    """The lines of one layout. The columns are a line's place among all redraws, its number, and its fields."""

    blocks: list[Floats] = field(default_factory=list)
    seen: int = 0
    kept: int = 0
    stride: int = 1
    lost_outliers: int = 0
    """The lines that stood out from those around them, and were too many to keep."""

    def add(self, block: Floats) -> None:
        """Add one in `stride` of these lines."""
        thinned = self._thinned(block, self.stride, first=-self.seen % self.stride)
        self.blocks.append(thinned)
        self.seen += len(block)
        self.kept += len(thinned)

    def halve(self) -> None:
        """Keep only every second line, of those so far and of those to come."""
        thinned = self._thinned(self.whole(), stride=2, first=0)
        self.blocks = [thinned]
        self.stride *= 2
        self.kept = len(thinned)

    def _thinned(self, block: Floats, stride: int, first: int) -> Floats:
        if stride == 1:
            return block
        kept, lost = thin(block, stride, first)
        self.lost_outliers += lost
        return kept

    def whole(self) -> Floats:
        """Return all the lines that were kept, as one block."""
        self.blocks = [np.concatenate(self.blocks)]
        return self.blocks[0]


class _Chunk:
    """Some lines of a file, with the places of their digits. A piece is a line, or one redraw of a line."""

    def __init__(self, data: bytes) -> None:
        self.text: _Bytes = np.frombuffer(b"\r\r" + data + b"\r" * _LONGEST_NUMBER, np.uint8)
        self.starts, self.ends, self.shapes = _shapes(self.text)
        self.breaks: Ints = np.flatnonzero((self.text == ord("\n")) | (self.text == ord("\r")))
        """The position of the line break before each piece."""

    def text_of(self, piece: int) -> str:
        start = self.breaks[piece] + 1
        end = self.breaks[piece + 1]
        return self.text[start:end].tobytes().decode(errors="replace")


class Scan:
    """Reads a file to its end, and holds the numbers of its lines by layout."""

    def __init__(self, file: BinaryIO) -> None:
        self.rows: dict[Layout, Rows] = {}
        self.tail = b""
        """The end of the file, without colour codes."""
        self.lines = 0
        """The line ends that were seen."""
        self.was_cut = False
        self.passed_over = 0
        """The lines that may hold a metric and were not parsed, or not kept, because too many of them differ."""
        self.too_long = 0
        """The lines that hold a loss, and were too long to parse."""
        self._pieces = 0
        self._shapes: dict[bytes, int] = {}
        self._numbers: dict[Template | None, int] = {None: _NO_TEMPLATE}
        self._budget = float(_FIRST_BUDGET)
        self._read(file)

    def _read(self, file: BinaryIO) -> None:
        rest = file.read(len(_BYTE_ORDER_MARK)).removeprefix(_BYTE_ORDER_MARK)
        while data := file.read(_CHUNK):
            data = rest + data
            end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
            rest = data[end:][: 2 * LONGEST_LINE]
            self._add(data[:end])
        self._add(rest + b"\r", is_unended=True)

    def _add(self, data: bytes, is_unended: bool = False) -> None:
        data = _plain_text(data)
        self.tail = (self.tail + data[-_TAIL:])[-_TAIL:]
        chunk = _Chunk(data)
        if is_unended and self._is_cut(data, chunk):
            self.was_cut = True
            return
        lines = self.lines + 1 + np.cumsum(chunk.text[chunk.breaks] == ord("\n"))
        for layout, parts in self._blocks(chunk, lines).items():
            block = np.concatenate(parts)
            if len(parts) > 1:
                block = block[block[:, 0].argsort()]
            self.rows.setdefault(layout, Rows()).add(block)
        self.lines = int(lines[-1]) - 1
        self._pieces += len(chunk.breaks)
        self._keep_within_limits()

    def _is_cut(self, data: bytes, chunk: _Chunk) -> bool:
        """Return whether a number that ends the file has lost its last digits.

        It may have, if no line of this shape came before.
        """
        ends_in_number = re.search(rb"[\d.][-+e]{0,2}\r\Z", data)
        if not ends_in_number:
            return False
        ends_in_exponent = bool(re.search(rb"e[-+]0\r\Z", data))
        return chunk.shapes[1] not in self._shapes or ends_in_exponent

    def _blocks(self, chunk: _Chunk, lines: Ints) -> dict[Layout, list[Floats]]:
        """Return the rows of a chunk by layout, with one block for each template."""
        numbers = self._template_numbers(chunk)
        templates = list(self._numbers)
        first_runs = chunk.starts.searchsorted(chunk.breaks)
        order = np.argsort(numbers, kind="stable")
        changes = np.flatnonzero(np.diff(numbers[order])) + 1
        blocks: dict[Layout, list[Floats]] = {}
        for pieces in np.split(order, changes):
            template = templates[numbers[pieces[0]]]
            if template:
                values = _values(template, chunk, first_runs[pieces])
                block = np.column_stack((self._pieces + pieces, lines[pieces], values)).astype(np.float64, copy=False)
                blocks.setdefault(template.layout, []).append(block)
        return blocks

    def _template_numbers(self, chunk: _Chunk) -> Ints:
        """Return the number of each piece's template. One piece of each new shape is parsed, while the budget lasts."""
        shapes = chunk.shapes[:-1]
        numbers = np.fromiter(map(self._shapes.get, shapes, repeat(_NEW_SHAPE)), np.int64, len(shapes))
        new: dict[bytes, list[int]] = {}
        for piece in np.flatnonzero(numbers == _NEW_SHAPE).tolist():
            new.setdefault(shapes[piece], []).append(piece)
        self._budget += len(chunk.text) * _BUDGET_SHARE
        hinted = {shape for shape in new if _HINT.search(shape.lower())}
        for shape in sorted(new, key=lambda shape: (shape not in hinted, -len(new[shape]))):
            numbers[new[shape]] = self._learn(shape, new[shape], chunk, is_hinted=shape in hinted)
        return numbers

    def _learn(self, shape: bytes, pieces: list[int], chunk: _Chunk, is_hinted: bool) -> int:
        """Return the number of a new shape's template, and remember it unless the budget was too low to parse it."""
        if len(shape) > LONGEST_LINE and _LOSS_WITH_VALUE.search(shape.lower()):
            self.too_long += len(pieces)
            return _NO_TEMPLATE
        template = None
        may_hold_fields = is_hinted or b"0" in shape or b"  " in shape.strip() or _may_be_title(shape)
        if may_hold_fields and len(shape) <= LONGEST_LINE:
            # Half of the first budget is kept for the lines that are likely to matter.
            reserve = 0 if is_hinted else _FIRST_BUDGET / 2
            if self._budget < reserve:
                if is_hinted:
                    self.passed_over += len(pieces)
                return _NO_TEMPLATE
            self._budget -= len(shape) + _COST_OF_A_LINE
            template = parse(chunk.text_of(pieces[0]))
        number = self._numbers.setdefault(template, len(self._numbers))
        self._shapes[shape] = number
        return number

    def _keep_within_limits(self) -> None:
        self._forget_shapes()
        if len(self.rows) > _MOST_LAYOUTS:
            by_use = sorted(self.rows.items(), key=lambda each: (each[1].seen, each[0].kind == "header"))
            self.rows = dict(by_use[-_MOST_LAYOUTS // 2 :])
            dropped = by_use[: -_MOST_LAYOUTS // 2]
            self.passed_over += sum(rows.seen for layout, rows in dropped if "loss" in " ".join(layout.names).lower())
        while True:
            cells = {layout: rows.kept * rows.blocks[0].shape[1] for layout, rows in self.rows.items()}
            if sum(cells.values()) <= MOST_CELLS:
                return
            largest = max(cells, key=cells.__getitem__)
            self.rows[largest].halve()

    def _forget_shapes(self) -> None:
        """Forget shapes if there are too many: first those with no fields, then all."""
        if len(self._shapes) > _MOST_SHAPES or sum(map(len, self._shapes)) > _MOST_CHUNKS_OF_SHAPES * _CHUNK:
            self._shapes = {shape: number for shape, number in self._shapes.items() if number != _NO_TEMPLATE}
        if len(self._numbers) > _MOST_SHAPES // 2 or len(self._shapes) > _MOST_SHAPES:
            self._shapes = {}
            self._numbers = {None: _NO_TEMPLATE}


def _may_be_title(shape: bytes) -> bool:
    return len(shape) <= _LONGEST_TITLE and bool(_SPLIT.search(shape.lower()))


def texts_of(file: BinaryIO, spans: Iterable[tuple[int, int]]) -> Iterator[bytes]:
    """Yield the text from the first to the last line of each span, without colour codes. Spans come in order.

    Of a long span only the beginning is kept, and of a long line only the end, where a traceback follows a bar.
    """
    number = 0
    line = b""
    for first, last in spans:
        text = bytearray(line * (number >= first))
        while number < last:
            line = _next_line(file)
            number += 1
            if number >= first and len(text) < _TAIL:
                text += line
        yield _plain_text(bytes(text))


def _next_line(file: BinaryIO) -> bytes:
    line = piece = file.readline(LONGEST_LINE)
    while piece and not piece.endswith(b"\n"):
        piece = file.readline(LONGEST_LINE)
        line = line[-LONGEST_LINE:] + piece
    return line


def _plain_text(data: bytes) -> bytes:
    """Return text without colour codes, backspaces and zero bytes."""
    if b"\x1b" in data:
        data = _ESCAPE.sub(b"", data)
    data = data.translate(None, b"\b\0")
    return data.replace("\u00a0".encode(), b" ")  # Text that is copied from a web page has no-break spaces.


def _shapes(text: _Bytes) -> tuple[Ints, Ints, list[bytes]]:
    """Return where each run of digits starts and ends, and the shape of the text after each line break."""
    is_digit = text - ord("0") < 10
    edges = np.flatnonzero(is_digit[1:] != is_digit[:-1]) + 1
    starts = edges[::2].copy()
    ends = edges[1::2].copy()
    # One or two digits that end a word, as in `acc1` and `mAP50`, are part of a name.
    is_name = _IN_NAME[text[starts - 1]] & (ends - starts <= 2) & ~is_digit[starts - 2]
    shape = text.copy()
    shape[starts[~is_name]] = ord("0")
    keep = ~is_digit
    keep[starts] = True
    keep[ends[is_name] - 1] = True
    shapes = shape[keep].tobytes().replace(b"\r", b"\n").split(b"\n")
    return starts, ends, shapes[1:]


def _values(template: Template, chunk: _Chunk, first_runs: Ints) -> Floats:
    """Return a row of numbers for each line, given the position of its first run of digits among all."""
    values = np.empty((len(first_runs), len(template.places)))
    places: dict[int, Place] = {}
    for column, place in enumerate(template.places):
        if isinstance(place, Place):
            places[column] = place
        else:
            values[:, column] = float(place)
    if places:
        values[:, list(places)] = _cut_out(list(places.values()), chunk, first_runs)
    return values


def _cut_out(places: list[Place], chunk: _Chunk, first_runs: Ints) -> Floats:
    """Return the numbers at these places of each line. They are cut out at one width, and converted all at once."""
    first, last, lead, has_commas = np.array(places).T
    begins = chunk.starts[first_runs[:, None] + first] - lead
    widths = chunk.ends[first_runs[:, None] + last] - begins
    width = min(int(widths.max()), _LONGEST_NUMBER)
    is_too_wide = widths > width

    cut = sliding_window_view(chunk.text, width)[begins]
    cut *= np.arange(width) < widths[..., None]
    cut[is_too_wide] = ord("0")
    cells = cut.view(f"S{width}")[..., 0]
    for column in np.flatnonzero(has_commas).tolist():
        cells[:, column] = [cell.replace(b",", b"") for cell in cells[:, column].tolist()]
    with np.errstate(over="ignore"):
        numbers = cells.astype(np.float64)

    # A diverged loss in fixed notation has dozens of digits.
    for row, column in np.argwhere(is_too_wide):
        begin = begins[row, column]
        digits = chunk.text[begin : begin + widths[row, column]].tobytes()
        numbers[row, column] = float(digits.replace(b",", b""))
    return numbers
