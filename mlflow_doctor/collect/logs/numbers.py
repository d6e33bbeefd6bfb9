"""A cell of a log as a number.

Empty cells, `NA`, `n/a`, `None`, `null` and `-` are gaps. `tensor(0.53, grad_fn=...)`, `np.float32(0.53)` and `[0.53]`
are 0.53. `1.234,5` is read by the decimal mark of the file's first rows, and `1,234` is refused where no other number
shows that mark. Other text among numbers, such as `#DIV/0!`, is left out with a note.
"""

import re
import unicodedata
from collections.abc import Iterable
from datetime import datetime, timezone

GAPS = frozenset({"", "na", "n/a", "none", "null", "-", "--"})

# What `str()` makes of a value that was logged without `.item()`.
_WRAPPED = re.compile(r"(?:tensor|tf\.Tensor|array|np\.float\d+)\(\[?([^,()\[\]]+)\]?(?:, *\w+=.*)?\)|\[([^,]+)\]")
_SPACE_BETWEEN_THOUSANDS = re.compile(r"(?<=\d)[ '\u00a0\u202f](?=\d{3}(?!\d))")
_WITH_POINT = re.compile(r"[+-]?([1-9]\d{0,2}(,\d{3})+|\d*)(\.\d*)?([eE][+-]?\d+)?")
_WITH_COMMA = re.compile(r"[+-]?([1-9]\d{0,2}(\.\d{3})+|\d*)(,\d*)?([eE][+-]?\d+)?")


class AmbiguousNumber(Exception):
    """Raised for a cell such as `1,234`, in a file that has no other number to show what its commas mean."""


def decimal_mark(cells: Iterable[str]) -> str | None:
    """Return the mark that these cells prove to be the decimal one, if they agree."""
    marks = set()
    for cell in cells:
        text = _SPACE_BETWEEN_THOUSANDS.sub("", cell)
        with_point = _WITH_POINT.fullmatch(text)
        with_comma = _WITH_COMMA.fullmatch(text)
        if with_point and not with_comma:
            marks.add(".")
        elif with_comma and not with_point:
            marks.add(",")
    if len(marks) != 1:
        return None
    return marks.pop()


def parse_number(cell: str, mark: str | None = ".") -> float | None:
    """Return the number in a cell, or None for a gap. Raises ValueError for other text."""
    text = unicodedata.normalize("NFKC", cell).strip().replace("\u2212", "-")
    if text.lower() in GAPS:
        return None
    wrapped = _WRAPPED.fullmatch(text)
    if wrapped:
        return float(wrapped[1] or wrapped[2])
    text = _SPACE_BETWEEN_THOUSANDS.sub("", text).removesuffix("%").rstrip()
    with_point = _WITH_POINT.fullmatch(text)
    with_comma = _WITH_COMMA.fullmatch(text)
    if with_point and with_comma and mark is None and "," in text:
        raise AmbiguousNumber(cell)
    if with_comma and (mark == "," or not with_point):
        return float(text.replace(".", "").replace(",", "."))
    if with_point:
        return float(text.replace(",", ""))
    return float(text)


def parse_moment(cell: str) -> float:
    """Return an ISO date and time as seconds since the epoch. One with no zone is taken as UTC."""
    text = cell.strip().replace("Z", "+00:00").replace(",", ".")
    moment = datetime.fromisoformat(text)
    if moment.tzinfo is None:
        moment = moment.replace(tzinfo=timezone.utc)
    return moment.timestamp()
