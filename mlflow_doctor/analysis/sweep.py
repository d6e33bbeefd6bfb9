"""What the trials of a sweep say together: the objective, the best run, and the values of a param that work."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from mlflow_doctor.core.roles import is_of_validation, recognise, words_of
from mlflow_doctor.core.scores import score_direction
from mlflow_doctor.core.text import counted, listed, number

PRUNED_TAG = "doctor.pruned"
MOST_TRIALS = 2000
"""Larger sweeps are not summarised, which bounds the memory of a scan."""
_OBJECTIVE_NAMES = ("objective", "value", "objective_value")
"""Optuna's MLflow callback logs `value`, and tags the run with the `direction`."""
_NEAR_SHARE = 0.25
"""A trial is near the best within this share of the way from the best to the start of the worst quarter."""
_LEAST_LOSS_SHARE, _LEAST_SCORE_SHARE = 0.25, 0.05
"""It is also near within these shares of the best value, so that alike trials are not told apart by noise."""
_FEWEST_RUNS = 3
"""A range, and what lies outside it, need this many runs each."""
_LEAST_CONTRAST = 0.5
"""The share of trials near the best must be this much higher inside a range than outside it."""
_SHUFFLES, _SIGNIFICANCE = 2000, 0.05
_MOST_RANGES = 5


@dataclass(frozen=True)
class Trial:
    run_id: str
    name: str
    state: str
    """`finished`, `running`, `pruned`, `failed` or `killed`."""
    params: Mapping[str, str]
    metrics: Mapping[str, float]
    """The final values."""
    direction: int = 0
    """1 or -1 if the run is tagged with the direction of its objective."""


@dataclass(frozen=True)
class Objective:
    metric: str
    direction: int
    """1 if higher is better, and -1 if lower is."""

    def of(self, trial: Trial) -> float | None:
        """A trial that did not finish has a last value, but no result."""
        value = trial.metrics.get(self.metric, math.nan)
        return value if trial.state == "finished" and abs(value) < 1e300 else None

    def sort_key(self, trial: Trial) -> tuple[bool, float, str]:
        """The best comes first."""
        value = self.of(trial)
        return value is None, -self.direction * (value or 0), trial.name


@dataclass(frozen=True)
class Sweep:
    states: Mapping[str, int]
    objective: Objective | None = None
    best: Trial | None = None
    varied: Sequence[str] = ()
    """The params that differ between the trials."""
    ranges: Sequence[str] = ()
    """A sentence for each param that decides the result."""
    trials: Sequence[Trial] = field(default=(), repr=False)
    """The best comes first."""
    near_best: int = 0
    """How many of the trials ended near the best."""

    @property
    def result(self) -> str:
        if self.best is None or self.objective is None:
            return "none has a result to rank by"
        extreme = "highest" if self.objective.direction > 0 else "lowest"
        value = number(self.best.metrics[self.objective.metric])
        return f"{self.best.name or self.best.run_id} has the {extreme} final {self.objective.metric}, {value}"

    @property
    def summary(self) -> str:
        others = ", ".join(f"{count:,} {state}" for state, count in self.states.items() if state != "finished")
        return f"{counted(len(self.trials), 'run')}{f' ({others})' * bool(others)}: {self.result}"

    def to_dict(self) -> dict[str, object]:
        best, objective = self.best, self.objective
        return {
            "summary": self.summary,
            "states": self.states,
            "objective": objective and objective.metric,
            "direction": objective and ("maximize" if objective.direction > 0 else "minimize"),
            "best": best
            and objective
            and {"run_id": best.run_id, "name": best.name, "value": objective.of(best), "params": self.best_params},
            "ranges": self.ranges,
        }

    @property
    def best_params(self) -> dict[str, str]:
        return {name: value for name, value in self.best.params.items() if name in self.varied} if self.best else {}


def is_pruned(tags: Mapping[str, str]) -> bool:
    """Optuna's MLflow callback sets the tag `state`."""
    return tags.get(PRUNED_TAG) == "true" or tags.get("state", "").upper().endswith("PRUNED")


def named_objective(text: str) -> Objective:
    """From `METRIC`, `METRIC:max` or `METRIC:min`."""
    metric, _, way = text.rpartition(":")
    if metric and way in ("max", "min"):
        return Objective(metric, 1 if way == "max" else -1)
    return Objective(text, score_direction(words_of(text)) or -1)


def summarise(trials: Sequence[Trial], wanted: Objective | None = None, hints: Sequence[str] = ()) -> Sweep:
    """`hints` are the parent's metrics, of which one such as `best_val_loss` names the objective."""
    states = dict(Counter(trial.state for trial in trials).most_common())
    names = sorted({name for trial in trials for name in trial.params})
    varied = [name for name in names if len({t.params[name] for t in trials if name in t.params}) > 1]
    objective = wanted or _objective(trials, hints)
    if objective is None:
        return Sweep(states, varied=varied, trials=trials)
    ordered = sorted(trials, key=objective.sort_key)
    if objective.of(ordered[0]) is None:
        return Sweep(states, objective, varied=varied, trials=ordered)
    results = [value for trial in ordered if (value := objective.of(trial)) is not None]
    near = _near_best(results, objective)
    ended = [trial for trial in ordered if trial.state != "running"]
    bound = f"{objective.metric} of {number(results[near - 1])} or better"
    found = sorted(each for param in varied for each in _range(param, ended, np.arange(len(ended)) < near, bound))
    ranges = [text for chance, text in found if chance * len(varied) <= _SIGNIFICANCE][:_MOST_RANGES]
    return Sweep(states, objective, ordered[0], varied, ranges, ordered, near)


def _objective(trials: Sequence[Trial], hints: Sequence[str]) -> Objective | None:
    counts = Counter(name for trial in trials if trial.state == "finished" for name in trial.metrics)
    usual = [name for name, count in counts.items() if 2 * count > max(counts.values())]
    hinted = {tuple(word for word in words_of(hint) if word != "best") for hint in hints if "best" in words_of(hint)}
    tagged = next((trial.direction for trial in trials if trial.direction), 0)

    def direction(name: str) -> int:
        words = " ".join(word for word in words_of(name) if word not in ("best", "final"))
        if name in _OBJECTIVE_NAMES or (tagged and len(usual) == 1):
            return tagged or -1
        return -1 if recognise(words, {}).role in ("loss", "eval_loss") else score_direction(words_of(words))

    def preference(name: str) -> tuple[object, ...]:
        is_named = name in _OBJECTIVE_NAMES or words_of(name) in hinted
        is_opposed = bool(tagged) and direction(name) != tagged
        is_training = bool({"train", "training"}.intersection(words_of(name)))
        return not is_named, is_opposed, not is_of_validation(name), is_training, -direction(name), len(name), name

    name = min(filter(direction, usual), key=preference, default=None)
    return None if name is None else Objective(name, direction(name))


def _near_best(results: Sequence[float], objective: Objective) -> int:
    gaps = np.abs(np.array(results) - results[0])
    least = (_LEAST_SCORE_SHARE if objective.direction > 0 else _LEAST_LOSS_SHARE) * abs(results[0])
    # The worst trials may have diverged to any height, so the reach is at most the median gap.
    reach = max(least, min(_NEAR_SHARE * float(np.quantile(gaps, 0.75)), float(np.median(gaps))))
    return int((gaps <= reach).sum())


def _range(param: str, trials: Sequence[Trial], is_near: np.ndarray, bound: str) -> Iterator[tuple[float, str]]:
    """The values with the most trials near the best, and how often shuffled results give so clear a range."""
    is_near = is_near[[param in trial.params for trial in trials]]
    texts = [trial.params[param] for trial in trials if param in trial.params]
    if len(texts) < 2 * _FEWEST_RUNS:
        return
    try:
        keys, is_numeric = np.array([float(text) for text in texts]), True
    except ValueError:
        keys, is_numeric = np.array(texts), False
    order = np.argsort(keys, kind="stable")
    _, starts, groups = np.unique(keys[order], return_index=True, return_inverse=True)
    is_near, texts = is_near[order], [texts[position] for position in order]
    surplus = np.add.reduceat(is_near - is_near.mean(), starts)
    chosen = surplus > 0
    if is_numeric:
        sums = np.r_[0, surplus.cumsum()]
        end = int((sums - np.minimum.accumulate(sums)).argmax())
        chosen = (np.arange(len(starts)) >= sums[: end + 1].argmin()) & (np.arange(len(starts)) < end)
    inside = chosen[groups]
    if min(inside.sum(), (~inside).sum()) < _FEWEST_RUNS:
        return
    if is_near[inside].mean() - is_near[~inside].mean() < _LEAST_CONTRAST:
        return
    shuffled = np.random.default_rng(0).permuted(np.tile(is_near, (_SHUFFLES, 1)), axis=1)
    by_chance = np.add.reduceat(shuffled - is_near.mean(), starts, axis=1)
    if is_numeric:
        sums = np.pad(by_chance.cumsum(axis=1), ((0, 0), (1, 0)))
        clearest = (sums - np.minimum.accumulate(sums, axis=1)).max(axis=1)
    else:
        clearest = by_chance.clip(0).sum(axis=1)
    chance = float((1 + (clearest >= surplus[chosen].sum() - 1e-9).sum()) / (1 + _SHUFFLES))

    def share(which: np.ndarray) -> str:
        return f"{is_near[which].sum()} of {which.sum()}"

    first, last = np.flatnonzero(inside)[[0, -1]]
    if is_numeric:
        values = (
            f"at {texts[first]}" if keys[order[first]] == keys[order[last]] else f"from {texts[first]} to {texts[last]}"
        )
        positions = np.arange(len(texts))
        sides = {"below": positions < first, "above": positions > last}
        rest = " and ".join(f"{side} ({share(which)})" for side, which in sides.items() if which.any())
    else:
        values = f"as {listed([texts[start] for start in starts[chosen]], 4)}"
        rest = f"as {listed([texts[start] for start in starts[~chosen]], 4)} ({share(~inside)})"
    yield chance, f"{param} works {values} ({share(inside)} runs reached {bound}), and fails {rest}"
