"""What many runs say together: counts, time lost, and the param values that go with failure."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from mlflow_doctor.analysis.compare.params import as_number
from mlflow_doctor.analysis.significance import Split, is_telling
from mlflow_doctor.analysis.sweep import MOST_TRIALS, Objective, Sweep, Trial, summarise
from mlflow_doctor.core.diagnosis import Severity
from mlflow_doctor.core.report import LABELS, STATUSES, WENT_WRONG, Report
from mlflow_doctor.core.text import number

MOST_ROWS = 200
"""The worst runs are kept for the table. The counts cover all."""
_MOST_VALUES = 64
"""A param with more values than this, such as a path or a seed, is kept only if it is a number."""
_MOST_NUMBERS = 6400
_MOST_PATTERNS = 5
_MOST_GROUPS = 10
"""This many sweeps are described in words."""
_DEEPEST = 8
"""Runs are shown nested to this depth."""


@dataclass(frozen=True)
class Outcome:
    """One run, as much as the overview needs."""

    trial: Trial
    experiment_id: str
    status: str
    label: str
    score: float | None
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
        causes = [each for each in report.diagnoses if each.severity > Severity.INFO and not each.explained_by]
        return cls(
            trial=trial,
            experiment_id=experiment_id,
            status=report.status,
            label=report.label,
            score=report.health_score,
            summary=report.summary,
            rules=report.flagged_rules,
            doomed_seconds=report.doomed_seconds or 0.0,
            parent=parent,
            url=url,
            lost_seconds=[(each.rule, each.lost_seconds) for each in causes if each.lost_seconds],
        )

    @property
    def badness(self) -> tuple[int, float]:
        """The key that sorts the worst run first."""
        if self.rules and self.score is not None:
            return LABELS.index(self.label), self.score
        return LABELS.index(self.label), 1.0


@dataclass(frozen=True)
class Group:
    """The runs under one parent, or an experiment's runs that have no parent and no children."""

    parent: Outcome | None
    experiment_id: str
    sweep: Sweep


@dataclass(frozen=True)
class Row:
    """One line of the table of runs."""

    run: Outcome
    depth: int = 0
    result: str = ""
    """The objective and its final value."""
    standing: str = ""
    """Among the runs of its group: "best", "far behind" or nothing."""


@dataclass(frozen=True)
class Pattern:
    """Values of a param that go with failure: 5 of 5 runs with lr of 0.01 or more had divergence; 0 of 12 below."""

    experiment_id: str
    param: str
    condition: str
    otherwise: str
    rule: str | None
    split: Split

    def __str__(self) -> str:
        split = self.split
        return (
            f"{split.hits} of {split.runs} runs with {self.param} {self.condition} had "
            f"{self.rule or 'a problem'}; {split.other_hits} of {split.other_runs} {self.otherwise}"
        )

    def to_dict(self) -> dict[str, object]:
        return {
            "text": str(self),
            "experiment_id": self.experiment_id,
            "param": self.param,
            "condition": self.condition,
            "otherwise": self.otherwise,
            "rule": self.rule,
            "failed": self.split.hits,
            "runs": self.split.runs,
            "failed_otherwise": self.split.other_hits,
            "runs_otherwise": self.split.other_runs,
            "p_value": self.split.p_value,
        }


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
    """Sums up the runs of a scan. Beyond `MOST_TRIALS` it keeps only counts and the worst, so its memory is bounded."""

    def __init__(self, objective: Objective | None = None) -> None:
        self.statuses: Counter[str] = Counter()
        self.labels: Counter[str] = Counter()
        self.states: Counter[str] = Counter()
        self.rules: Counter[str] = Counter()
        self.doomed_seconds = 0.0
        self.doomed_runs = 0
        self.lost_seconds: dict[str, float] = {}
        self._objective = objective
        self._runs: list[Outcome] = []
        self._groups: list[Group] | None = None
        self._tallies: dict[tuple[str, str], dict[str, _Tally] | None] = {}

    def time_lost(self) -> list[tuple[str, float]]:
        """Return the seconds by rule, most first."""
        return sorted(self.lost_seconds.items(), key=lambda each: -each[1])

    def add(self, outcome: Outcome) -> None:
        for rule, seconds in outcome.lost_seconds:
            self.lost_seconds[rule] = self.lost_seconds.get(rule, 0.0) + seconds
        self.statuses[outcome.status] += 1
        self.labels[outcome.label] += 1
        self.states[outcome.trial.state] += 1
        self.rules.update(outcome.rules)
        self.doomed_seconds += outcome.doomed_seconds
        if outcome.doomed_seconds > 0:
            self.doomed_runs += 1
        self._runs.append(outcome)
        self._groups = None
        if len(self._runs) > MOST_TRIALS:
            self._runs = self.worst()
        failures = outcome.rules
        if not failures and outcome.label in WENT_WRONG:
            failures = [f"the status {outcome.label.upper()}"]
        if outcome.status != "unknown" or failures:
            one = _Tally(1, int(bool(failures)), Counter(failures))
            for param, value in outcome.trial.params.items():
                self._count((outcome.experiment_id, param), value, one)

    def _count(self, key: tuple[str, str], value: str, one: _Tally) -> None:
        tallies = self._tallies.setdefault(key, {})
        if tallies is None:
            return
        most = _MOST_VALUES
        numeric = as_number(value)
        if numeric is not None:
            value = repr(numeric).removesuffix(".0")
            most = _MOST_NUMBERS
        tallies.setdefault(value, _Tally()).add(one)
        if len(tallies) > most:
            self._tallies[key] = None

    @property
    def went_wrong(self) -> int:
        return sum(self.labels[label] for label in WENT_WRONG)

    def worst(self) -> list[Outcome]:
        return sorted(self._runs, key=lambda each: (each.badness, each.trial.name))[:MOST_ROWS]

    def groups(self) -> list[Group]:
        if self._groups is None:
            self._groups = []
            if len(self._runs) == self.statuses.total():
                self._groups += self._find_groups()
        return self._groups

    def _find_groups(self) -> Iterator[Group]:
        by_id = {run.trial.run_id: run for run in self._runs}
        parents = {run.parent for run in self._runs if run.parent != run.trial.run_id} & by_id.keys()
        members: dict[tuple[str, str], list[Trial]] = {}
        for run in self._runs:
            if run.parent and run.parent in parents:
                members.setdefault((run.experiment_id, run.parent), []).append(run.trial)
            elif run.trial.run_id not in parents:
                members.setdefault((run.experiment_id, ""), []).append(run.trial)
        for (experiment_id, parent_id), trials in members.items():
            parent = by_id.get(parent_id)
            hints: list[str] = []
            if parent:
                hints += parent.trial.metrics
            yield Group(parent, experiment_id, summarise(trials, self._objective, hints))

    def rankings(self) -> list[Group]:
        """Return the groups in which a best run means something."""
        ranked = [group for group in self.groups() if group.sweep.best and len(group.sweep.trials) > 1]
        return sorted(ranked, key=lambda group: -len(group.sweep.trials))[:_MOST_GROUPS]

    def rows(self) -> list[Row]:
        """Return the worst runs, each followed by its nested runs, best first. Parents and best runs are kept."""
        rows = {run.trial.run_id: Row(run) for run in self._runs}
        places: dict[str, int] = {}
        under: dict[str, list[str]] = {}
        for group in self.groups():
            sweep = group.sweep
            for place, trial in enumerate(sweep.trials):
                places[trial.run_id] = place
                rows[trial.run_id] = Row(
                    rows[trial.run_id].run, result=_result(trial, sweep.objective), standing=_standing(group, place)
                )
            if group.parent:
                under.setdefault(group.parent.trial.run_id, []).extend(trial.run_id for trial in sweep.trials)

        def order(run_id: str) -> tuple[object, ...]:
            return rows[run_id].run.badness, places.get(run_id, 0), rows[run_id].run.trial.name

        kept = set(sorted(rows, key=order)[:MOST_ROWS]) | {each.sweep.trials[0].run_id for each in self.rankings()}
        seen: set[str] = set()

        def family(run_id: str, depth: int) -> list[Row]:
            if run_id in seen:
                return []
            seen.add(run_id)
            below = [row for child in under.get(run_id, ()) if depth < _DEEPEST for row in family(child, depth + 1)]
            if below or run_id in kept:
                return [replace(rows[run_id], depth=depth), *below]
            return []

        # Nested runs come last, and are listed here only if their parents form a circle or are too deep.
        nested = {child for children in under.values() for child in children}
        families = [family(run_id, 0) for run_id in sorted(rows, key=lambda each: (each in nested, order(each)))]
        ordered = sorted(filter(None, families), key=lambda each: min(row.run.badness for row in each))
        return [row for each in ordered for row in each]

    def patterns(self) -> list[Pattern]:
        """Return for each param its clearest split, if that would rarely arise by chance."""
        tried = [list(_splits(*key, tallies)) for key, tallies in self._tallies.items() if tallies]
        tried = list(filter(None, tried))
        params = Counter(patterns[0].experiment_id for patterns in tried)
        telling = []
        for patterns in tried:
            clearest = min(patterns, key=lambda each: each.split.p_value)
            sizes = Counter(each.split.runs for each in patterns)
            if is_telling(clearest.split, sizes, params[clearest.experiment_id]):
                telling.append(clearest)
        return sorted(telling, key=lambda each: each.split.p_value)[:_MOST_PATTERNS]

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
            "patterns": [pattern.to_dict() for pattern in self.patterns()],
        }


def _result(trial: Trial, objective: Objective | None) -> str:
    if objective is None or objective.metric not in trial.metrics:
        return ""
    return f"{objective.metric} {number(trial.metrics[objective.metric])}"


def _standing(group: Group, place: int) -> str:
    sweep = group.sweep
    trial = sweep.trials[place]
    if trial is sweep.best and len(sweep.trials) > 1:
        return "best"
    if group.parent and sweep.best and trial.state == "finished" and place >= sweep.near_best:
        return "far behind"
    return ""


def _splits(experiment_id: str, param: str, tallies: Mapping[str, _Tally]) -> Iterator[Pattern]:
    total = _Tally()
    for tally in tallies.values():
        total.add(tally)
    # A rule is named if it accounts for every failure on both sides, so the counts hold for it too.
    rule = next((name for name, count in total.rules.most_common(1) if count == total.failed), None)
    for group, condition, otherwise in _groups_of_values(tallies):
        split = Split(group.failed, group.runs, total.failed - group.failed, total.runs - group.runs)
        if split.is_large_enough:
            yield Pattern(experiment_id, param, condition, otherwise, rule, split)


def _groups_of_values(tallies: Mapping[str, _Tally]) -> Iterator[tuple[_Tally, str, str]]:
    """Yield the runs of each choice, or of each number and all beyond it, with words for them and for the rest."""
    if any(as_number(value) is None for value in tallies):
        for value, tally in tallies.items():
            yield tally, f"= {value}", "with another value"
        return
    so_far = _Tally()
    for value in sorted(tallies, key=float, reverse=True):
        yield so_far.add(tallies[value]), f"of {value} or more", "below"
    so_far = _Tally()
    for value in sorted(tallies, key=float):
        yield so_far.add(tallies[value]), f"of {value} or less", "above"
