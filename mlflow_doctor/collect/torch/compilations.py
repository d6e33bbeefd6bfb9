"""Counts recompilations from torch's own record, which holds only the latest few and so is read often."""

from __future__ import annotations

import re
import threading

from mlflow_doctor.collect.loop.location import shown_path
from mlflow_doctor.collect.torch import compat
from mlflow_doctor.core.evidence.time import Recompilations

_MOST_FUNCTIONS, _LONGEST_REASON = 64, 200
_COMPARED_TEXT = re.compile(r"""== [\[(]*b?['"].*""")


class Compilations:
    def __init__(self, since: float) -> None:
        self.by_function: dict[tuple[str, str], Recompilations] = {}
        self._since = since
        self._lock = threading.Lock()

    def update(self) -> None:
        with self._lock:
            for began, seconds, function, path, line, reason in compat.recompilations(self._since):
                self._since, key = max(self._since, began), (function, f"{shown_path(path) or path}:{line}")
                if key in self.by_function or len(self.by_function) < _MOST_FUNCTIONS:
                    before = self.by_function.get(key) or Recompilations(*key, 0, 0.0, "")
                    found = Recompilations(*key, before.count + 1, round(before.seconds + seconds, 3), _shown(reason))
                    self.by_function = {**self.by_function, key: found}


def _shown(reason: str) -> str:
    """The failed guard, without the source that torch appends, and without a text that may be a sample."""
    guard = re.sub(r"^\d+/\d+: ", "", reason.strip().partition("\n")[0]).partition("  # ")[0]
    return _COMPARED_TEXT.sub("== (a text)", guard).strip()[:_LONGEST_REASON]
