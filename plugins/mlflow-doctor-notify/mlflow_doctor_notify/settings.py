"""Settings: from `MLFLOW_DOCTOR_NOTIFY_*`, then `[tool.mlflow-doctor.plugins.notify]`."""

from __future__ import annotations

import math
import os
import re
from dataclasses import dataclass, field, fields

from mlflow_doctor import DoctorError, RunContext, Severity

_PREFIX = "MLFLOW_DOCTOR_NOTIFY_"
# A comma inside a URL, as in `?to=a,b`, is part of it. One that comes before the next scheme is not.
_BETWEEN_URLS = re.compile(r"[\s,;]+(?=[a-z][a-z0-9]*://)", re.IGNORECASE)


@dataclass(frozen=True)
class Settings:
    urls: tuple[str, ...] = field(repr=False)
    """Apprise URLs, as a list or separated by spaces or commas. They hold secrets."""
    severity: Severity = Severity.WARNING
    """The least severity that is sent."""
    interval: float = 60.0
    """The least number of seconds between two messages."""

    @classmethod
    def of(cls, context: RunContext) -> Settings | None:
        """None when there is nowhere to send to. An error quotes no value, since a URL may be in the wrong place."""
        names = [each.name for each in fields(cls)]
        given = dict(context.config.plugins.get("notify", {}))
        given.update({name: value for name in names if (value := os.environ.get(_PREFIX + name.upper()))})
        if given.keys() - set(names) or (_PREFIX + "URL" in os.environ and "urls" not in given):
            raise DoctorError(f"The notify settings are {', '.join(names)}, and another was given.")
        urls = given.get("urls", ())
        entries = urls.split() if isinstance(urls, str) else map(str, urls)
        urls = tuple(url for entry in entries for url in _BETWEEN_URLS.split(entry.strip(",; ")) if url)
        if not urls:
            return None
        try:
            severity = Severity(str(given.get("severity", cls.severity)).lower())
        except ValueError:
            raise DoctorError("The notify setting 'severity' takes info, warning or critical.") from None
        try:
            interval = float(given.get("interval", cls.interval))
        except (TypeError, ValueError):
            interval = math.nan
        if not 0 <= interval <= 86_400:
            raise DoctorError("The notify setting 'interval' takes a number of seconds, up to a day.")
        return cls(urls, severity, interval)
