"""Everything that is known about one run: the only thing that a rule sees."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from mlflow_doctor.core.curves import Curves
from mlflow_doctor.core.evidence.measurement import Measurement
from mlflow_doctor.core.evidence.store import EvidenceStore
from mlflow_doctor.core.roles import ROLES
from mlflow_doctor.core.secrets import params_without_secrets
from mlflow_doctor.core.series import Series, empty
from mlflow_doctor.core.summary import Summary

T = TypeVar("T")
M = TypeVar("M", bound=Measurement)

Input = str | type[Measurement]
"""Something that a rule reads: a role, the name of a metric, or a class of records."""

_FEWEST_POINTS = {"loss": 2, "eval_loss": 2, "grad_norm": 2, "train_score": 8, "eval_score": 8}
"""The points that make a curve. A few scores with no loss beside them are more likely folds."""


@dataclass(frozen=True, eq=False)
class Run:
    """The curves, params, tags and evidence of one run, at one moment."""

    source: str = ""
    """The run id, or the path as it was typed."""
    name: str = ""
    curves: Curves = field(default_factory=Curves, repr=False)
    metrics: Mapping[str, Summary] = field(default_factory=dict, repr=False)
    """A summary of each logged metric, by the user's name for it."""
    params: Mapping[str, str] = field(default_factory=dict, repr=False)
    tags: Mapping[str, str] = field(default_factory=dict, repr=False)
    evidence: EvidenceStore = field(default_factory=EvidenceStore, repr=False)
    """What collectors, observers, experiments and readers have measured."""
    finished: bool = True
    """False while more points may come."""
    observed_at: float | None = None
    """When the evidence was gathered, in seconds since the epoch. Rules never read the clock."""
    _derived: dict[object, Any] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        self.__dict__.update(params=params_without_secrets(self.params))

    def series(self, role_or_name: str) -> Series:
        """Return the main series of that role or name. It is empty when there is none."""
        found = self.curves.main(role_or_name)
        if found is None:
            return empty(role_or_name)
        return found

    def all_series(self, role_or_name: str) -> list[Series]:
        """Return each series of that role, name or `*` pattern, the main one first."""
        return self.curves.all(role_or_name)

    def measurements(self, kind: type[M], *, required: bool = True) -> list[M]:
        """Return the records of that class. If they are required and there is none, raise `NotChecked`."""
        if required:
            return self.evidence.required(kind)
        return self.evidence.all(kind)

    def lacks(self, need: Input) -> str | None:
        """Return why a role, a metric or a class of records is missing, or None if it is there."""
        if not isinstance(need, str):
            return self.evidence.lacks(need)
        if self.curves.main(need) is not None:
            return None
        if need in ROLES:
            return f"no {ROLES[need]} was logged"
        return f"no metric named {need!r} was logged"

    def param(self, *names: str) -> str | None:
        """Return the first of these params that is set. Case, dashes and prefixes such as `trainer/` do not count."""
        by_last_word = self.derive(_params_by_last_word)
        return next((by_last_word[name] for name in names if name in by_last_word), None)

    def number(self, *names: str) -> float | None:
        """Return the first of these params that is a finite number."""
        for name in names:
            try:
                value = float(self.param(name) or "")
            except ValueError:
                continue
            if math.isfinite(value):
                return value
        return None

    def flag(self, *names: str) -> bool:
        """Return whether any of these params is true."""
        return any((self.param(name) or "").lower() in ("true", "1", "yes") for name in names)

    def derive(self, function: Callable[[Run], T]) -> T:
        """Return `function(run)`, which is computed once however many rules ask."""
        if function not in self._derived:
            self._derived[function] = function(self)
        return self._derived[function]

    @property
    def has_training(self) -> bool:
        """Whether there is a curve to judge, or evidence of training such as a loop. One closing score is neither."""
        has_curve = any(len(self.series(role)) >= count for role, count in _FEWEST_POINTS.items())
        return has_curve or self.evidence.shows_training


def _params_by_last_word(run: Run) -> dict[str, str]:
    found = {}
    for key in sorted(run.params, key=len, reverse=True):  # The shortest spelling comes last, and wins.
        value = str(run.params[key])
        if value not in ("", "None"):
            dotted = key.lower().replace("-", "_").replace("/", ".")
            found[dotted.rpartition(".")[2]] = value
    return found
