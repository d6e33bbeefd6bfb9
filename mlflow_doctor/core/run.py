"""Everything that is known about one run: the only thing that a rule sees."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from mlflow_doctor.core.curves import Curves
from mlflow_doctor.core.errors import InputError, NotChecked
from mlflow_doctor.core.evidence import loop_v1
from mlflow_doctor.core.evidence.loop import LoopRecord
from mlflow_doctor.core.evidence.measurement import Measurement
from mlflow_doctor.core.roles import ROLES
from mlflow_doctor.core.secrets import params_without_secrets
from mlflow_doctor.core.series import Series, empty
from mlflow_doctor.core.summary import Summary

T = TypeVar("T")
M = TypeVar("M", bound=Measurement)

# The built-in kinds of evidence, each with the reason that is listed for a rule that must do without it.
EVIDENCE_KINDS = {
    "ending": "the end of the process was not observed",
    "machine": "the machine was not observed",
    "usage": "resource use was not sampled",
    "data": "no dataset was given",
    "importance": "no feature importance was stored",
    "loop": "no PyTorch loop was observed",
    "experiments": "only `mlflow-doctor check` runs experiments",
    "references": "no reference run was named",
    "activity": "the run was not observed from outside while running",
}
_FEWEST_SCORES = 8
"""Fewer scores than this, with no loss beside them, are more likely folds than a curve."""


def unavailable(reason: str) -> dict[str, str]:
    """Evidence that says only why there is none. Rules that need it are skipped with this reason."""
    return {"unavailable": reason}


@dataclass(frozen=True, eq=False)
class Run:
    source: str = ""
    """The run id, or the path as it was typed."""
    name: str = ""
    curves: Curves = field(default_factory=Curves, repr=False)
    metrics: Mapping[str, Summary] = field(default_factory=dict, repr=False)
    """A summary of each logged metric, by the user's name for it."""
    params: Mapping[str, str] = field(default_factory=dict, repr=False)
    tags: Mapping[str, str] = field(default_factory=dict, repr=False)
    evidence: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """Plain data from collectors, by kind."""
    finished: bool = True
    """False while more points may come."""
    observed_at: float | None = None
    """When the evidence was gathered, in seconds since the epoch. Rules never read the clock."""
    _derived: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        self.__dict__.update(params=params_without_secrets(self.params))

    def series(self, role_or_name: str) -> Series:
        """The main series of that role or name. It is empty when there is none."""
        found = self.curves.main(role_or_name)
        return empty(role_or_name) if found is None else found

    def all_series(self, role_or_name: str) -> list[Series]:
        """Each series of that role, name or `*` pattern, the main one first."""
        return self.curves.all(role_or_name)

    @property
    def machine(self) -> Any:
        return self.observed("machine")

    @property
    def loop(self) -> Any:
        """The loop's evidence as the dictionary of version 1. `measurements` gives typed records."""
        return self.observed("loop")

    @property
    def loop_record(self) -> LoopRecord | None:
        """None if no loop was observed, or if its record is one that this release cannot read."""
        found = self.derive(_read_loop)
        return found if isinstance(found, LoopRecord) else None

    def require_loop(self) -> LoopRecord:
        """The loop's record. Raises `NotChecked` with the reason if there is none."""
        found = self.derive(_read_loop)
        if isinstance(found, str):
            raise NotChecked(found)
        return found

    def measurements(self, kind: type[M], *, required: bool = True) -> list[M]:
        """The records of that class from the loop's observers. If required, raises `NotChecked` when there is none."""
        if not required:
            return self.loop_record.all(kind) if self.loop_record else []
        loop = self.require_loop()
        if found := loop.all(kind):
            return found
        raise NotChecked(loop.why_unobserved(kind.kind) or f"no measurement of kind {kind.kind!r} was made")

    @property
    def references(self) -> Any:
        return self.observed("references")

    def observed(self, kind: str) -> Any:
        """The evidence of that kind, or None."""
        found = self.evidence.get(kind)
        if isinstance(found, Mapping) and "unavailable" in found:
            return None
        return self.derive(_loop_as_version_1) if kind == "loop" and found else found

    def lacks(self, need: str) -> str | None:
        """Why a role, metric or kind of evidence is missing, or None if it is there."""
        if need in self.evidence:
            found = self.evidence[need]
            return need if found is None else found.get("unavailable") if isinstance(found, Mapping) else None
        if need in EVIDENCE_KINDS:
            return EVIDENCE_KINDS[need]
        if self.curves.main(need) is None:
            return f"no {ROLES[need]} was logged" if need in ROLES else f"no metric named {need!r} was logged"
        return None

    def param(self, *names: str) -> str | None:
        """The first of these params that is set. Letter case, dashes and prefixes such as `trainer/` do not count."""
        by_last_word = self.derive(_params_by_last_word)
        return next((by_last_word[name] for name in names if name in by_last_word), None)

    def number(self, *names: str) -> float | None:
        """The first of these params that is a finite number."""
        for name in names:
            try:
                value = float(self.param(name) or "")
            except ValueError:
                continue
            if math.isfinite(value):
                return value
        return None

    def flag(self, *names: str) -> bool:
        """Whether any of these params is true."""
        return any((self.param(name) or "").lower() in ("true", "1", "yes") for name in names)

    def derive(self, function: Callable[[Run], T]) -> T:
        """`function(run)`, computed once however many rules ask."""
        if function not in self._derived:
            self._derived[function] = function(self)
        return self._derived[function]

    @property
    def has_training(self) -> bool:
        """A curve or a loop to judge. One closing score, as scikit-learn logs, is neither."""
        fewest = {
            "loss": 2,
            "eval_loss": 2,
            "grad_norm": 2,
            "train_score": _FEWEST_SCORES,
            "eval_score": _FEWEST_SCORES,
        }
        return not self.lacks("loop") or any(len(self.series(role)) >= count for role, count in fewest.items())


def _read_loop(run: Run) -> LoopRecord | str:
    """The record, or the reason why there is none."""
    try:
        return run.lacks("loop") or loop_v1.read(run.evidence["loop"])
    except InputError as error:
        return str(error)


def _loop_as_version_1(run: Run) -> Any:
    return loop_v1.as_version_1(run.evidence["loop"])


def _params_by_last_word(run: Run) -> dict[str, str]:
    found = {}
    for key in sorted(run.params, key=len, reverse=True):  # the shortest spelling wins
        value = str(run.params[key])
        if value not in ("", "None"):
            found[key.lower().replace("-", "_").replace("/", ".").rpartition(".")[2]] = value
    return found
