"""How a run's set-up differs from a reference's."""

from __future__ import annotations

from collections.abc import Mapping

from mlflow_doctor.analysis.compare.params import is_equal, kind_of_param
from mlflow_doctor.analysis.invariants.references import GoodRun, measured, packages
from mlflow_doctor.core.roles import words_of
from mlflow_doctor.core.run import Run

Changes = dict[str, tuple[str, str]]
"""By name: the reference's value, and this run's."""

_SWEEP_WORDS = frozenset({"trial", "sweep", "optuna", "hyperopt"})
_INCIDENTAL = ("seed", "bookkeeping", "speed", "version")
"""Params of these kinds do not bear on how well a run should learn."""


def is_trial(run: Run) -> bool:
    """Whether the run is one of a sweep, in which most are meant to be worse than the best."""
    if run.tags.get("mlflow.parentRunId") or {"number", "datetime_start"} <= run.tags.keys():  # the second is Optuna's
        return True
    return any(_SWEEP_WORDS.intersection(words_of(name)) for name in (run.name, *run.tags, *run.params))


def differing_params(run: Run, good: GoodRun) -> Changes:
    changes = _changes(good["params"], run.params) | _changes(good["measured"], measured(run.loop_record))
    return {name: (then, now) for name, (then, now) in changes.items() if kind_of_param(name, now, then)}


def differing_hyperparameters(run: Run, good: GoodRun) -> Changes:
    changes = differing_params(run, good).items()
    return {name: (then, now) for name, (then, now) in changes if kind_of_param(name, now, then) not in _INCIDENTAL}


def differing_packages(run: Run, good: GoodRun) -> Changes:
    return _changes(good["packages"], packages(run.machine))


def _changes(then: Mapping[str, str], now: Mapping[str, str]) -> Changes:
    shared = sorted(then.keys() & now.keys())
    return {name: (then[name], now[name]) for name in shared if not is_equal(then[name], now[name])}
