"""How a run's set-up differs from a reference's."""

from __future__ import annotations

from collections.abc import Mapping

from mlflow_doctor.core.invariants.references import GoodRun, measured, packages
from mlflow_doctor.core.roles import words_of
from mlflow_doctor.core.run import Run

Changes = dict[str, tuple[str, str]]
"""By name: the reference's value, and this run's."""

# These tell runs apart, or say how they are logged and saved, without bearing on how well they should learn.
_INCIDENTAL = frozenset(
    {
        "seed", "dir", "directory", "folder", "output", "out", "run", "job", "id", "uuid", "time", "timestamp", "date",
        "host", "hostname", "port", "pid", "rank", "logging", "log", "save", "commit", "sha", "git", "version",
        "workers", "user", "notes", "comment", "description", "tag", "tags", "verbose",
    }
)  # fmt: skip
_SWEEP_WORDS = frozenset({"trial", "sweep", "optuna", "hyperopt"})
_EVEN_SO = frozenset({"lora", "dim", "size", "channels", "features", "model", "dataset", "data"})


def is_trial(run: Run) -> bool:
    """Whether the run is one of a sweep, in which most are meant to be worse than the best."""
    if run.tags.get("mlflow.parentRunId") or {"number", "datetime_start"} <= run.tags.keys():  # the second is Optuna's
        return True
    return any(_SWEEP_WORDS.intersection(words_of(name)) for name in (run.name, *run.tags, *run.params))


def differing_params(run: Run, good: GoodRun) -> Changes:
    return _changes(good["params"], run.params) | _changes(good["measured"], measured(run.loop_record))


def differing_hyperparameters(run: Run, good: GoodRun) -> Changes:
    return {name: change for name, change in differing_params(run, good).items() if not _is_incidental(name)}


def differing_packages(run: Run, good: GoodRun) -> Changes:
    return _changes(good["packages"], packages(run.machine))


def _is_incidental(name: str) -> bool:
    words = set(words_of(name))
    if words & {"seed"} or words in ({"name"}, {"random", "state"}):
        return True
    return bool(words & _INCIDENTAL) and not words & _EVEN_SO and words != {"rank"}


def _changes(then: Mapping[str, str], now: Mapping[str, str]) -> Changes:
    return {
        name: (then[name], now[name]) for name in sorted(then.keys() & now.keys()) if _differ(then[name], now[name])
    }


def _differ(then: str, now: str) -> bool:
    try:
        return then != now and float(then) != float(now)  # 1e-3 is 0.001
    except ValueError:
        return True
