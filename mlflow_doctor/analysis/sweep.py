"""What the trials of a sweep say together: the objective, the best run, and the values of a param that work.

The ends of a range are values that were tried, and a pruned or failed trial counts as not having reached the result.
Params are judged one at a time, so a range that depends on another param may be missed.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from mlflow_doctor.analysis.significance import Split, is_telling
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
_LEAST_LOSS_SHARE = 0.25
"""It is also near within this share of the best loss, so that alike trials are not told apart by noise."""
_LEAST_SCORE_SHARE = 0.05
_MOST_SPLITS = 1e300
"""A count of splits stops here, short of overflowing."""
_MOST_RANGES = 5


@dataclass(frozen=True)
class Trial:
    """One run of a sweep."""

    run_id: str
    name: str
    state: str
    """`finished`, `running`, `pruned`, `failed` or `killed`."""
    params: Mapping[str, str]
    metrics: Mapping[str, float]
    """The final values."""
    direction: int = 0
    """1 or -1 if the run is tagged with the direction of its objective."""
    doubt: str = ""
    """The rule for which its result cannot be trusted, if there is one."""

    @property
    def title(self) -> str:
        return self.name or self.run_id


@dataclass(frozen=True)
class Objective:
    """The metric that trials are ranked by."""

    metric: str
    direction: int
    """1 if higher is better, and -1 if lower is."""

    def of(self, trial: Trial) -> float | None:
        """Return a trial's result, if it has one that can be trusted."""
        if trial.doubt:
            return None
        return self.claimed_by(trial)

    def claimed_by(self, trial: Trial) -> float | None:
        """Return the result that a trial logged. One that did not finish has a last value, but no result."""
        value = trial.metrics.get(self.metric, math.nan)
        if trial.state == "finished" and abs(value) < 1e300:
            return value
        return None

    def sort_key(self, trial: Trial) -> tuple[bool, float, str]:
        """Return the key that sorts the best trial first."""
        value = self.of(trial)
        return value is None, -self.direction * (value or 0), trial.name


@dataclass(frozen=True)
class Sweep:
    """The trials of a sweep, ranked, and what decides between them."""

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
    def passed_over(self) -> list[Trial]:
        """The trials that would be the best, or as good, if their results could be trusted."""
        objective = self.objective
        if objective is None:
            return []
        bar = -math.inf
        if self.best:
            bar = objective.direction * self.best.metrics[objective.metric]
        claims = [(trial, objective.claimed_by(trial)) for trial in self.trials if trial.doubt]
        return [trial for trial, value in claims if value is not None and objective.direction * value >= bar]

    @property
    def has_results(self) -> bool:
        return bool(self.best or self.passed_over)

    @property
    def caveat(self) -> str:
        """Words on the trials that were passed over, to follow `result`, or nothing."""
        names = [f"{trial.title} ({trial.doubt})" for trial in self.passed_over]
        if not names:
            return ""
        if self.best is None:
            return f"; in doubt: {listed(names)}"
        return f"; not counting {listed(names)}"

    @property
    def result(self) -> str:
        if self.best is None and self.passed_over:
            return "none has a result that can be trusted"
        if self.best is None or self.objective is None:
            return "none has a result to rank by"
        extreme = {1: "highest", -1: "lowest"}[self.objective.direction]
        value = number(self.best.metrics[self.objective.metric])
        return f"{self.best.title} has the {extreme} final {self.objective.metric}, {value}"

    @property
    def summary(self) -> str:
        others = ", ".join(f"{count:,} {state}" for state, count in self.states.items() if state != "finished")
        runs = counted(len(self.trials), "run")
        if others:
            runs += f" ({others})"
        return f"{runs}: {self.result}{self.caveat}"

    def to_dict(self) -> dict[str, object]:
        objective = self.objective
        best = None
        if self.best and objective:
            best = {
                "run_id": self.best.run_id,
                "name": self.best.name,
                "value": objective.of(self.best),
                "params": self.best_params,
            }
        return {
            "summary": self.summary,
            "states": self.states,
            "objective": objective and objective.metric,
            "direction": objective and {1: "maximize", -1: "minimize"}[objective.direction],
            "best": best,
            "ranges": self.ranges,
            "passed_over": [
                {"run_id": each.run_id, "name": each.name, "rule": each.doubt} for each in self.passed_over
            ],
        }

    @property
    def best_params(self) -> dict[str, str]:
        if self.best is None:
            return {}
        return {name: value for name, value in self.best.params.items() if name in self.varied}


def is_pruned(tags: Mapping[str, str]) -> bool:
    """Return whether a run was pruned. Optuna's MLflow callback says so in the tag `state`."""
    return tags.get(PRUNED_TAG) == "true" or tags.get("state", "").upper().endswith("PRUNED")


def named_objective(text: str) -> Objective:
    """Return the objective that is written as `METRIC`, `METRIC:max` or `METRIC:min`."""
    metric, _, way = text.rpartition(":")
    if metric and way in ("max", "min"):
        return Objective(metric, {"max": 1, "min": -1}[way])
    return Objective(text, score_direction(words_of(text)) or -1)


def summarise(trials: Sequence[Trial], wanted: Objective | None = None, hints: Sequence[str] = ()) -> Sweep:
    """Rank the trials. `hints` are the parent's metrics, of which one such as `best_val_loss` names the objective."""
    states = dict(Counter(trial.state for trial in trials).most_common())
    names = sorted({name for trial in trials for name in trial.params})
    varied = [name for name in names if len({t.params[name] for t in trials if name in t.params}) > 1]
    objective = wanted or guess_objective(trials, hints)
    if objective is None:
        return Sweep(states, varied=varied, trials=trials)
    ordered = sorted(trials, key=objective.sort_key)
    if objective.of(ordered[0]) is None:
        return Sweep(states, objective, varied=varied, trials=ordered)
    results = [value for value in map(objective.of, ordered) if value is not None]
    near = _near_best(results, objective)
    ended = [trial for trial in ordered if trial.state != "running"]
    bound = f"{objective.metric} of {number(results[near - 1])} or better"
    found = sorted(each for param in varied for each in _range(param, ended, near, bound, params=len(varied)))
    ranges = [text for _, text in found[:_MOST_RANGES]]
    return Sweep(states, objective, best=ordered[0], varied=varied, ranges=ranges, trials=ordered, near_best=near)


def guess_objective(trials: Sequence[Trial], hints: Sequence[str]) -> Objective | None:
    """Return the metric that most finished trials have, and that is likeliest to be what the sweep was for."""
    counts = Counter(name for trial in trials if trial.state == "finished" for name in trial.metrics)
    usual = [name for name, count in counts.items() if 2 * count > max(counts.values())]
    hinted = {tuple(word for word in words_of(hint) if word != "best") for hint in hints if "best" in words_of(hint)}
    tagged = next((trial.direction for trial in trials if trial.direction), 0)

    def direction(name: str) -> int:
        words = " ".join(word for word in words_of(name) if word not in ("best", "final"))
        if name in _OBJECTIVE_NAMES or (tagged and len(usual) == 1):
            return tagged or -1
        if recognise(words, {}).role in ("loss", "eval_loss"):
            return -1
        return score_direction(words_of(words))

    def preference(name: str) -> tuple[object, ...]:
        is_named = name in _OBJECTIVE_NAMES or words_of(name) in hinted
        is_opposed = bool(tagged) and direction(name) != tagged
        is_training = bool({"train", "training"}.intersection(words_of(name)))
        return not is_named, is_opposed, not is_of_validation(name), is_training, -direction(name), len(name), name

    name = min(filter(direction, usual), key=preference, default=None)
    if name is None:
        return None
    return Objective(name, direction(name))


def _near_best(results: Sequence[float], objective: Objective) -> int:
    gaps = np.abs(np.array(results) - results[0])
    if objective.direction > 0:
        least = _LEAST_SCORE_SHARE * abs(results[0])
    else:
        least = _LEAST_LOSS_SHARE * abs(results[0])
    # The worst trials may have diverged to any height, so the reach is at most the median gap.
    reach = max(least, min(_NEAR_SHARE * float(np.quantile(gaps, 0.75)), float(np.median(gaps))))
    return int((gaps <= reach).sum())


@dataclass(frozen=True)
class _Values:
    """The distinct values of a param, in order, with the trials of each and how many of those ended near the best."""

    texts: list[str]
    runs: NDArray[np.int64]
    hits: NDArray[np.int64]
    are_numbers: bool

    @property
    def surplus(self) -> NDArray[np.float64]:
        """How many more hits each value has than its share of all."""
        return self.hits - self.runs * self.hits.sum() / self.runs.sum()

    def split(self, chosen: NDArray[np.bool_]) -> Split:
        return Split(
            hits=int(self.hits[chosen].sum()),
            runs=int(self.runs[chosen].sum()),
            other_hits=int(self.hits[~chosen].sum()),
            other_runs=int(self.runs[~chosen].sum()),
        )

    def share(self, which: NDArray[np.bool_]) -> str:
        return f"{self.hits[which].sum()} of {self.runs[which].sum()}"


def _values(param: str, trials: Sequence[Trial], near: int) -> _Values:
    """Tally a param over trials that come best first, and of which the first `near` are near the best."""
    places = np.array([place for place, trial in enumerate(trials) if param in trial.params], np.int64)
    texts = [trials[place].params[param] for place in places]
    try:
        keys = np.array([float(text) for text in texts])
    except ValueError:
        keys = np.array(texts)
    _, firsts, groups = np.unique(keys, return_index=True, return_inverse=True)
    return _Values(
        texts=[texts[first] for first in firsts],
        runs=np.bincount(groups),
        hits=np.bincount(groups[places < near], minlength=len(firsts)),
        are_numbers=keys.dtype == np.float64,
    )


def _range(param: str, trials: Sequence[Trial], near: int, bound: str, params: int) -> Iterator[tuple[float, str]]:
    """Yield the values with the most trials near the best, in words and with their p-value, if they are telling."""
    values = _values(param, trials, near)
    if len(values.texts) < 2:
        return
    if values.are_numbers:
        chosen = _best_stretch(values.surplus)
        tried = _stretches_by_size(values.runs)
    else:
        chosen = values.surplus > 0
        tried = _subsets_by_size(values.runs)
    split = values.split(chosen)
    if is_telling(split, {size: float(count) for size, count in enumerate(tried) if count}, params):
        works, fails = _in_words(values, chosen)
        yield split.p_value, f"{param} works {works} ({values.share(chosen)} runs reached {bound}), and fails {fails}"


def _best_stretch(surplus: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Return the neighbouring values that together have the largest surplus."""
    sums = np.concatenate(([0], surplus.cumsum()))
    end = (sums - np.minimum.accumulate(sums)).argmax()
    start = sums[: end + 1].argmin()
    positions = np.arange(len(surplus))
    return (positions >= start) & (positions < end)


def _stretches_by_size(runs: NDArray[np.int64]) -> NDArray[np.float64]:
    """Return how many stretches of neighbouring values hold 0, 1, 2... trials."""
    edges = np.concatenate(([0], runs.cumsum()))
    counts = np.zeros(edges[-1] + 1)
    for position, start in enumerate(edges):
        counts[edges[position + 1 :] - start] += 1
    return counts


def _subsets_by_size(runs: NDArray[np.int64]) -> NDArray[np.float64]:
    """Return how many sets of values hold 0, 1, 2... trials."""
    counts = np.zeros(runs.sum() + 1)
    counts[0] = 1
    for size in runs:
        counts[size:] = np.minimum(counts[size:] + counts[:-size], _MOST_SPLITS)
    return counts


def _in_words(values: _Values, chosen: NDArray[np.bool_]) -> tuple[str, str]:
    """Return where a param works, and where it fails."""
    working = [values.texts[position] for position in np.flatnonzero(chosen)]
    if not values.are_numbers:
        failing = [values.texts[position] for position in np.flatnonzero(~chosen)]
        return f"as {listed(working, 4)}", f"as {listed(failing, 4)} ({values.share(~chosen)})"
    below = chosen.cumsum() == 0
    sides = {"below": below, "above": ~below & ~chosen}
    fails = " and ".join(f"{side} ({values.share(which)})" for side, which in sides.items() if which.any())
    if len(working) == 1:
        return f"at {working[0]}", fails
    return f"from {working[0]} to {working[-1]}", fails
