"""Reads the value of `--since`."""

import re
from datetime import datetime

from mlflow_doctor.core.errors import InputError

_DURATION = re.compile(r"(\d+(?:\.\d+)?) ?([a-z]+)")
_UNITS = {
    **dict.fromkeys(("s", "sec", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
    **dict.fromkeys(("w", "week", "weeks"), 7 * 86400),
}


def parse_since(text: str, now: float) -> float:
    """Return the moment that a duration or a date names, in seconds since the epoch. A date without a zone is local."""
    found = _DURATION.fullmatch(text.strip())
    if found and found[2] in _UNITS:
        return max(0.0, now - float(found[1]) * _UNITS[found[2]])
    try:
        moment = datetime.fromisoformat(text.strip().replace("Z", "+00:00")).timestamp()  # Python 3.10 takes no Z.
    except (ValueError, OverflowError):
        raise InputError(
            f"--since takes a duration such as 30m, 12h, 1d or 2w, or a date such as 2025-03-01 or 2025-03-01T09:00, "
            f"not {text!r}."
        ) from None
    if moment > now:
        raise InputError(f"--since {text} lies in the future.")
    return max(0.0, moment)
