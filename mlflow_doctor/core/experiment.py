"""What many runs say together: counts, time lost, and the param values that go with failure."""

from __future__ import annotations

import math
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mlflow_doctor.core.report import STATUSES, Report
from mlflow_doctor.core.text import number

MOST_ROWS = 200
"""The worst runs are kept for the table. The counts cover all."""
_MOST_VALUES = 64
"""A param with more values than this, such as a path or a seed, is kept only if it is a number, and then rounded."""
_SIGNIFICANCE = 0.05


@dataclass(frozen=True)
class Outcome:
    """One run, as much as the overview needs."""

    run_id: str
    name: str
    experiment_id: str
    status: str
    score: float
    summary: str
    rules: Sequence[str]
    doomed_seconds: float
    params: Mapping[str, str]
    url: str | None

    @classmethod
    def of(cls, report: Report, experiment_id: str, params: Mapping[str, str], url: str | None) -> Outcome:
        verdict = (report.status, report.health_score, report.summary, report.flagged_rules)
        return cls(report.source, report.name, experiment_id, *verdict, report.doomed_seconds or 0.0, params, url)


@dataclass(frozen=True)
class Pattern:
    """Such as: 5 of 5 runs with lr of 0.01 or more had divergence; 0 of 12 below."""

    experiment_id: str
    param: str
    condition: str
    otherwise: str
    rule: str | None
    failed: int
    runs: int
    failed_otherwise: int
    runs_otherwise: int
    p_value: float

    def __str__(self) -> str:
        return (
            f"{self.failed} of {self.runs} runs with {self.param} {self.condition} had "
            f"{self.rule or 'a warning or worse'}; {self.failed_otherwise} of {self.runs_otherwise} {self.otherwise}"
        )


@dataclass
class _Tally:
    runs: int = 0
    failed: int = 0
    rules: Counter[str] = field(default_factory=Counter)

    def add(self, other: _Tally) -> _Tally:
        self.runs += other.runs
        self.failed += other.failed
        self.rules.update(other.rules)
        return self


class Overview:
    """Its memory does not grow with the number of runs."""

    def __init__(self) -> None:
        self.statuses: Counter[str] = Counter()
        self.rules: Counter[str] = Counter()
        self.doomed_seconds, self.doomed_runs = 0.0, 0
        self._worst: list[Outcome] = []
        self._tallies: dict[tuple[str, str], dict[str, _Tally] | None] = {}

    def add(self, outcome: Outcome) -> None:
        self.statuses[outcome.status] += 1
        self.rules.update(outcome.rules)
        self.doomed_seconds += outcome.doomed_seconds
        self.doomed_runs += outcome.doomed_seconds > 0
        self._worst.append(outcome)
        if len(self._worst) > 2 * MOST_ROWS:
            self._worst = self.worst()
        if outcome.status != "unknown":
            one = _Tally(1, int(bool(outcome.rules)), Counter(outcome.rules))
            for param, value in outcome.params.items():
                self._count((outcome.experiment_id, param), value, one)

    def _count(self, key: tuple[str, str], value: str, one: _Tally) -> None:
        tallies = self._tallies.setdefault(key, {})
        if tallies is not None:
            numeric = _as_number(value)
            tallies.setdefault(value if numeric is None else f"{numeric:.3g}", _Tally()).add(one)
            if len(tallies) > _MOST_VALUES * (1 if numeric is None else 100):
                self._tallies[key] = None

    def worst(self) -> list[Outcome]:
        return sorted(self._worst, key=lambda each: (STATUSES.index(each.status), each.score, each.name))[:MOST_ROWS]

    def patterns(self) -> list[Pattern]:
        """For each param the clearest split, if it would rarely arise by chance among all that were tried."""
        tried = {key: list(_splits(*key, tallies)) for key, tallies in self._tallies.items() if tallies}
        tries: Counter[str] = Counter()
        for (experiment_id, _), splits in tried.items():
            tries[experiment_id] += len(splits)
        best = [min(splits, key=lambda split: split.p_value) for splits in tried.values() if splits]
        clear = [
            split
            for split in best
            if split.failed >= 3
            and split.failed / split.runs - split.failed_otherwise / split.runs_otherwise >= 0.5
            and split.p_value * tries[split.experiment_id] / 2 <= _SIGNIFICANCE  # each split is tried both ways
        ]
        return sorted(clear, key=lambda split: split.p_value)[:5]

    def to_dict(self) -> dict[str, Any]:
        return {
            "statuses": {status: self.statuses[status] for status in STATUSES},
            "rules": dict(self.rules.most_common()),
            "doomed_hours": round(self.doomed_seconds / 3600, 4),
            "patterns": [{"text": str(pattern), **vars(pattern)} for pattern in self.patterns()],
        }


def _as_number(text: str) -> float | None:
    try:
        value = float(text)
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def _splits(experiment_id: str, param: str, tallies: Mapping[str, _Tally]) -> Iterator[Pattern]:
    total = _Tally()
    for tally in tallies.values():
        total.add(tally)
    if all(_as_number(value) is not None for value in tallies):
        ordered = sorted(tallies, key=float)
        sides = [(ordered[::-1], "of {} or more", "below"), (ordered, "of {} or less", "above")]
        groups = (
            (running.add(tallies[value]), wording.format(number(float(value))), otherwise)
            for values, wording, otherwise in sides
            for running in [_Tally()]
            for value in values
        )
    else:
        groups = ((tally, f"= {value}", "with another value") for value, tally in tallies.items())
    for group, condition, otherwise in groups:
        if min(group.runs, total.runs - group.runs) >= 3:
            # A rule is named if it accounts for every failure on both sides, so the counts hold for it too.
            rule = next((name for name, count in total.rules.most_common(1) if count == total.failed), None)
            counts = (group.failed, group.runs, total.failed - group.failed, total.runs - group.runs)
            yield Pattern(experiment_id, param, condition, otherwise, rule, *counts, _fisher(*counts))


def _fisher(failed: int, runs: int, failed_otherwise: int, runs_otherwise: int) -> float:
    """The chance of at least this many of the failures falling in the group, if the param made no difference."""
    if failed * runs_otherwise <= failed_otherwise * runs:
        return 1.0
    failures = failed + failed_otherwise
    whole = _log_choose(runs + runs_otherwise, failures)
    chance = 0.0
    for count in range(failed, min(runs, failures) + 1):
        term = math.exp(_log_choose(runs, count) + _log_choose(runs_otherwise, failures - count) - whole)
        chance += term
        if term <= chance * sys.float_info.epsilon:
            break
    return chance


def _log_choose(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)
