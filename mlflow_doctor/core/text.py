"""Small pieces of wording that rules and displays share."""

import math
import re
from collections.abc import Sequence

from mlflow_doctor.core.secrets import without_secrets

# Control characters and direction overrides: in a user's text they could redraw a terminal or reorder a line.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def number(value: float) -> str:
    """Three significant digits, without an exponent where people would not write one."""
    if math.isfinite(value) and 1000 <= abs(value) < 1e6:
        return f"{value:,.0f}"
    return re.sub(r"e\+?(-?)0*(?=\d)", r"e\1", f"{value:.3g}")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def ordinal(count: int) -> str:
    return f"{count:,}{'th' if count % 100 in (11, 12, 13) else {1: 'st', 2: 'nd', 3: 'rd'}.get(count % 10, 'th')}"


def listed(names: Sequence[str], most: int = 3) -> str:
    """As in "a, b and c", or "a, b, c and 4 more"."""
    shown = [*names[:most], f"{len(names) - most:,} more"] if len(names) > most else list(names)
    return " and ".join(filter(None, (", ".join(shown[:-1]), *shown[-1:])))


def duration(seconds: float) -> str:
    for limit, size, unit in ((1, 1e-3, "ms"), (120, 1, "s"), (7200, 60, "min"), (172800, 3600, "h")):
        if seconds < limit:
            return f"{number(seconds / size)} {unit}"
    return f"{number(seconds / 86400)} days"


def printable(text: str) -> str:
    """Return `text` on one line, without secrets, and with whatever a terminal would obey spelled out.

    All text for people passes through here: the console, pages, tags and descriptions.
    """
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], without_secrets(text))
