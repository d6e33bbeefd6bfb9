"""Small pieces of wording that rules and displays share."""

import math
import re
import time
from collections.abc import Sequence

from mlflow_doctor.core.secrets import without_secrets

# Control characters and direction overrides: in a user's text they could redraw a terminal or reorder a line.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
# The first character of `::error::` or `##[error]`. GitHub Actions obeys such a command in whatever a job prints.
_START_OF_WORKFLOW_COMMAND = re.compile(r"(?<!\S):(?=:[a-z-]+(?: .*)?::)|#(?=#\[)", re.IGNORECASE)


def number(value: float) -> str:
    """Return three significant digits, without an exponent where people would not write one."""
    if math.isfinite(value) and 1000 <= abs(value) < 1e6:
        return f"{value:,.0f}"
    return re.sub(r"e\+?(-?)0*(?=\d)", r"e\1", f"{value or 0:.3g}")  # A negative zero loses its sign.


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, as in "1 step" or "1,200 steps"."""
    if count == 1:
        return f"{count:,} {noun}"
    return f"{count:,} {noun}s"


def ordinal(count: int) -> str:
    if count % 100 in (11, 12, 13):
        return f"{count:,}th"
    suffix = {1: "st", 2: "nd", 3: "rd"}.get(count % 10, "th")
    return f"{count:,}{suffix}"


def listed(names: Sequence[str], most: int = 3) -> str:
    """Return the names as in "a, b and c", or "a, b, c and 4 more"."""
    shown = list(names[:most])
    if len(names) > most:
        shown.append(f"{len(names) - most:,} more")
    all_but_the_last = ", ".join(shown[:-1])
    return " and ".join(filter(None, [all_but_the_last, *shown[-1:]]))


def duration(seconds: float) -> str:
    """Return a time in the unit that people would choose, from milliseconds to days."""
    for limit, length, unit in ((1, 1e-3, "ms"), (120, 1, "s"), (7200, 60, "min"), (172800, 3600, "h")):
        if seconds < limit:
            return f"{number(seconds / length)} {unit}"
    return f"{number(seconds / 86400)} days"


def moment(seconds: float) -> str:
    """Return a time since the epoch to the minute. It is in UTC, since it may be stored and read somewhere else."""
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(seconds))


def size(count: float) -> str:
    """Return a number of bytes in MiB, GiB or TiB."""
    for unit, scale in (("TiB", 1 << 40), ("GiB", 1 << 30)):
        if count >= scale:
            return f"{count / scale:.1f}".removesuffix(".0") + f" {unit}"
    return f"{count / (1 << 20):.0f} MiB"


def printable(text: str) -> str:
    """Return `text` on one line, without secrets, and with whatever a terminal would obey spelled out.

    All text for people passes through here: the console, pages, tags and descriptions.
    """
    return spelled_out(without_secrets(text))


def spelled_out(text: str) -> str:
    """Return `text` with an escape in place of each character that a terminal or a CI job would obey."""
    text = _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)
    return _START_OF_WORKFLOW_COMMAND.sub(lambda found: f"\\x{ord(found[0]):02x}", text)
