"""Counts recompilations from torch's own record, which holds only the latest few and so is read often."""

from __future__ import annotations

import re
import threading
from dataclasses import replace

from mlflow_doctor.collect.loop.location import shown_path
from mlflow_doctor.collect.torch import compat
from mlflow_doctor.core.evidence.time import Recompilations

_MOST_FUNCTIONS = 64
_LONGEST_REASON = 200
_COMPILATION_NUMBER = re.compile(r"^\d+/\d+: ")
_COMPARED_TEXT = re.compile(r"""== [\[(]*b?['"].*""")


class Compilations:
    """The recompilations of each function since a moment. Any thread may use it."""

    def __init__(self, since: float) -> None:
        self._by_function: dict[tuple[str, str], Recompilations] = {}
        self._since = since
        self._lock = threading.Lock()

    def update(self) -> None:
        with self._lock:
            for recompilation in compat.recompilations(self._since):
                self._since = max(self._since, recompilation.began)
                self._add(recompilation)

    def measurements(self) -> list[Recompilations]:
        self.update()
        with self._lock:
            return list(self._by_function.values())

    def _add(self, latest: compat.Recompilation) -> None:
        location = f"{shown_path(latest.path) or latest.path}:{latest.line}"
        key = (latest.function, location)
        if key not in self._by_function:
            if len(self._by_function) >= _MOST_FUNCTIONS:
                return
            self._by_function[key] = Recompilations(latest.function, location, count=0, seconds=0.0, reason="")
        earlier = self._by_function[key]
        self._by_function[key] = replace(
            earlier,
            count=earlier.count + 1,
            seconds=round(earlier.seconds + latest.seconds, 3),
            reason=_shown(latest.reason),
        )


def _shown(reason: str) -> str:
    """Return the failed guard, without the source that torch appends, and without a text that may be a sample."""
    first_line = reason.strip().partition("\n")[0]
    guard = _COMPILATION_NUMBER.sub("", first_line).partition("  # ")[0]
    return _COMPARED_TEXT.sub("== (a text)", guard).strip()[:_LONGEST_REASON]
