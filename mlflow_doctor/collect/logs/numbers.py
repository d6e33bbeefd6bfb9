"""A cell of a log as a number."""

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
    """As in `1,234`, in a file that has no other number to show what its commas mean."""


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark that these cells prove to be the decimal one, if they agree."""
    marks = set()
    for cell in cells:
        text = _SPACE_BETWEEN_THOUSANDS.sub("", cell)
        with_point, with_comma = _WITH_POINT.fullmatch(text), _WITH_COMMA.fullmatch(text)
        if bool(with_point) != bool(with_comma):
            marks.add("." if with_point else ",")
    return marks.pop() if len(marks) == 1 else None


def parse_number(cell: str, mark: str | None = ".") -> float | None:
    """The number in a cell, or None for a gap. Raises ValueError for other text."""
    text = unicodedata.normalize("NFKC", cell).strip().replace("\u2212", "-")
    if text.lower() in GAPS:
        return None
    if wrapped := _WRAPPED.fullmatch(text):
        return float(wrapped[1] or wrapped[2])
    text = _SPACE_BETWEEN_THOUSANDS.sub("", text).removesuffix("%").rstrip()
    with_point, with_comma = _WITH_POINT.fullmatch(text), _WITH_COMMA.fullmatch(text)
    if with_point and with_comma and mark is None and "," in text:
        raise AmbiguousNumber(cell)
    if with_comma and (mark == "," or not with_point):
        return float(text.replace(".", "").replace(",", "."))
    return float(text.replace(",", "") if with_point else text)


def parse_moment(cell: str) -> float:
    """An ISO date and time as seconds since the epoch. One with no zone is taken as UTC."""
    moment = datetime.fromisoformat(cell.strip().replace("Z", "+00:00").replace(",", "."))
    return (moment if moment.tzinfo else moment.replace(tzinfo=timezone.utc)).timestamp()
