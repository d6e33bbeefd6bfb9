"""What many runs say together: counts, time lost, and the param values that go with failure."""

from __future__ import annotations

import math
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from mlflow_doctor.analysis.sweep import MOST_TRIALS, Objective, Sweep, Trial, summarise
from mlflow_doctor.core.diagnosis import Severity
from mlflow_doctor.core.report import LABELS, STATUSES, WENT_WRONG, Report
from mlflow_doctor.core.text import number

MOST_ROWS = 200
"""The worst runs are kept for the table. The counts cover all."""
_MOST_VALUES = 64
"""A param with more values than this, such as a path or a seed, is kept only if it is a number."""
_SIGNIFICANCE = 0.05
_MOST_GROUPS, _DEEPEST = 10, 8
"""This many sweeps are described in words, and runs are shown nested to this depth."""


@dataclass(frozen=True)
class Outcome:
    """One run, as much as the overview needs."""

    trial: Trial
    experiment_id: str
    status: str
    label: str
    score: float
    summary: str
    rules: Sequence[str]
    doomed_seconds: float = 0.0
    parent: str | None = None
    url: str | None = None
    lost_seconds: Sequence[tuple[str, float]] = ()
    """With the rule that found each loss. A symptom's is left out, since it is its cause's too."""

    @classmethod
    def of(
        cls, report: Report, experiment_id: str, trial: Trial, parent: str | None = None, url: str | None = None
    ) -> Outcome:
        verdict = (report.status, report.label, report.health_score, report.summary, report.flagged_rules)
        causes = [each for each in report.diagnoses if each.severity > Severity.INFO and not each.explained_by]
        lost = [(each.rule, each.lost_seconds) for each in causes if each.lost_seconds]
        return cls(trial, experiment_id, *verdict, report.doomed_seconds or 0.0, parent, url, lost)

    @property
    def badness(self) -> tuple[int, float]:
        """The worst is lowest."""
        return LABELS.index(self.label), self.score if self.rules else 1.0


@dataclass(frozen=True)
class Group:
    """The runs under one parent, or an experiment's runs that have no parent and no children."""

    parent: Outcome | None
    experiment_id: str
    sweep: Sweep


@dataclass(frozen=True)
class Row:
    run: Outcome
    depth: int = 0
    result: str = ""
    """The objective and its final value."""
    standing: str = ""
    """Among the runs of its group: "best", "far behind" or nothing."""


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
            f"{self.rule or 'a problem'}; {self.failed_otherwise} of {self.runs_otherwise} {self.otherwise}"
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
    """Beyond `MOST_TRIALS` runs it keeps only counts and the worst runs, so its memory is bounded."""

    def __init__(self, objective: Objective | None = None) -> None:
        self.statuses: Counter[str] = Counter()
        self.labels: Counter[str] = Counter()
        self.states: Counter[str] = Counter()
        self.rules: Counter[str] = Counter()
        self.doomed_seconds, self.doomed_runs = 0.0, 0
        self.lost_seconds: dict[str, float] = {}
        self._objective = objective
        self._runs: list[Outcome] = []
        self._groups: list[Group] | None = None
        self._tallies: dict[tuple[str, str], dict[str, _Tally] | None] = {}

    def time_lost(self) -> list[tuple[str, float]]:
        """The seconds by rule, most first."""
        return sorted(self.lost_seconds.items(), key=lambda each: -each[1])

    def add(self, outcome: Outcome) -> None:
        for rule, seconds in outcome.lost_seconds:
            self.lost_seconds[rule] = self.lost_seconds.get(rule, 0.0) + seconds
        self.statuses[outcome.status] += 1
        self.labels[outcome.label] += 1
        self.states[outcome.trial.state] += 1
        self.rules.update(outcome.rules)
        self.doomed_seconds += outcome.doomed_seconds
        self.doomed_runs += outcome.doomed_seconds > 0
        self._runs.append(outcome)
        self._groups = None
        if len(self._runs) > MOST_TRIALS:
            self._runs = self.worst()
        failures = outcome.rules or [f"the status {outcome.label.upper()}"] * (outcome.label in WENT_WRONG)
        if outcome.status != "unknown" or failures:
            one = _Tally(1, int(bool(failures)), Counter(failures))
            for param, value in outcome.trial.params.items():
                self._count((outcome.experiment_id, param), value, one)

    def _count(self, key: tuple[str, str], value: str, one: _Tally) -> None:
        tallies = self._tallies.setdefault(key, {})
        if tallies is not None:
            numeric = _as_number(value)
            tallies.setdefault(value if numeric is None else repr(numeric).removesuffix(".0"), _Tally()).add(one)
            if len(tallies) > _MOST_VALUES * (1 if numeric is None else 100):
                self._tallies[key] = None

    @property
    def went_wrong(self) -> int:
        return sum(self.labels[label] for label in WENT_WRONG)

    def worst(self) -> list[Outcome]:
        return sorted(self._runs, key=lambda each: (each.badness, each.trial.name))[:MOST_ROWS]

    def groups(self) -> list[Group]:
        if self._groups is None:
            self._groups = list(self._find_groups()) if len(self._runs) == self.statuses.total() else []
        return self._groups

    def _find_groups(self) -> Iterator[Group]:
        by_id = {run.trial.run_id: run for run in self._runs}
        parents = {run.parent for run in self._runs if run.parent != run.trial.run_id} & by_id.keys()
        members: dict[tuple[str, str], list[Trial]] = {}
        for run in self._runs:
            if run.parent in parents or run.trial.run_id not in parents:
                key = run.experiment_id, run.parent if run.parent and run.parent in parents else ""
                members.setdefault(key, []).append(run.trial)
        for (experiment_id, parent_id), trials in members.items():
            parent = by_id.get(parent_id)
            hints = list(parent.trial.metrics) if parent else []
            yield Group(parent, experiment_id, summarise(trials, self._objective, hints))

    def rankings(self) -> list[Group]:
        """The groups in which a best run means something."""
        ranked = [group for group in self.groups() if group.sweep.best and len(group.sweep.trials) > 1]
        return sorted(ranked, key=lambda group: -len(group.sweep.trials))[:_MOST_GROUPS]

    def rows(self) -> list[Row]:
        """The worst runs, worst first, each followed by its nested runs, best first. Parents and best runs are kept."""
        rows = {run.trial.run_id: Row(run) for run in self._runs}
        places: dict[str, int] = {}
        under: dict[str, list[str]] = {}
        for group in self.groups():
            sweep, objective = group.sweep, group.sweep.objective
            for place, trial in enumerate(sweep.trials):
                value = trial.metrics.get(objective.metric) if objective else None
                result = f"{objective.metric} {number(value)}" if objective and value is not None else ""
                is_behind = group.parent and sweep.best and trial.state == "finished" and place >= sweep.near_best
                standing = "best" if trial is sweep.best and len(sweep.trials) > 1 else "far behind" * bool(is_behind)
                rows[trial.run_id], places[trial.run_id] = Row(rows[trial.run_id].run, 0, result, standing), place
            if group.parent:
                under.setdefault(group.parent.trial.run_id, []).extend(trial.run_id for trial in sweep.trials)

        def order(run_id: str) -> tuple[Any, ...]:
            return rows[run_id].run.badness, places.get(run_id, 0), rows[run_id].run.trial.name

        kept = set(sorted(rows, key=order)[:MOST_ROWS]) | {each.sweep.trials[0].run_id for each in self.rankings()}
        seen: set[str] = set()

        def family(run_id: str, depth: int) -> list[Row]:
            if run_id in seen:
                return []
            seen.add(run_id)
            below = [row for child in under.get(run_id, ()) if depth < _DEEPEST for row in family(child, depth + 1)]
            return [replace(rows[run_id], depth=depth), *below] if below or run_id in kept else []

        # Nested runs come last, and are listed here only if their parents form a circle or are too deep.
        nested = {child for children in under.values() for child in children}
        families = [family(run_id, 0) for run_id in sorted(rows, key=lambda each: (each in nested, order(each)))]
        ordered = sorted(filter(None, families), key=lambda each: min(row.run.badness for row in each))
        return [row for each in ordered for row in each]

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
            "went_wrong": self.went_wrong,
            "states": dict(self.states.most_common()),
            "sweeps": [
                {"parent": each.parent and each.parent.trial.run_id, "experiment_id": each.experiment_id}
                | each.sweep.to_dict()
                for each in self.groups()
            ],
            "rules": dict(self.rules.most_common()),
            "doomed_hours": round(self.doomed_seconds / 3600, 4),
            "lost_hours": {rule: round(seconds / 3600, 4) for rule, seconds in self.time_lost()},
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
            (running.add(tallies[value]), wording.format(value), otherwise)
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
