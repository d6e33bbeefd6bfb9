"""What many runs say together: those that share a cause, the time lost, and the best of each sweep."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from mlflow_doctor.analysis.concerns import LEVELS, Concern, concerns_of, fate_of, time_lost
from mlflow_doctor.analysis.patterns import Fate, Pattern, PatternFinder, most_telling
from mlflow_doctor.analysis.sweep import MOST_TRIALS, Objective, Sweep, Trial, summarise
from mlflow_doctor.core.report import LABELS, STATUSES, WENT_WRONG, Report
from mlflow_doctor.core.text import counted, duration, listed, number

MOST_ROWS = 200
"""A listing keeps this many runs. The counts cover all."""
_FEW_RUNS = 5
"""Runs without a concern are listed if there are no more than this, and are otherwise only counted."""
_FEW_RANKINGS = 3
_MOST_RANKINGS = 10
_MOST_PARAMS = 6


@dataclass(frozen=True)
class Origin:
    """Whose a run is, and where to find it."""

    experiment_id: str
    experiment: str = ""
    owner: str = ""
    started_at: float = 0.0
    """In seconds since the epoch."""
    parent: str | None = None
    url: str | None = None

    @property
    def started(self) -> str:
        return _local_time(self.started_at)


@dataclass(frozen=True)
class Outcome:
    """One run, as much as the overview needs."""

    trial: Trial
    origin: Origin
    status: str
    label: str
    score: float | None
    summary: str
    rules: Sequence[str]
    concerns: Sequence[Concern]
    fate: Fate
    doomed_seconds: float
    lost_seconds: Sequence[tuple[str, float]]
    nested_runs: int = 0
    """How many runs lie under it, whether or not they were scanned."""

    @classmethod
    def of(cls, report: Report, trial: Trial, origin: Origin) -> Outcome:
        doomed_seconds = 0.0
        if report.status == "critical":  # Otherwise the finding that doomed it has been accepted.
            doomed_seconds = report.doomed_seconds or 0.0
        return cls(
            trial=trial,
            origin=origin,
            status=report.status,
            label=report.label,
            score=report.health_score,
            summary=report.summary,
            rules=report.flagged_rules,
            concerns=concerns_of(report),
            fate=fate_of(report),
            doomed_seconds=doomed_seconds,
            lost_seconds=time_lost(report),
            nested_runs=sum((report.sweep or {}).get("states", {}).values()),
        )

    @property
    def experiment_id(self) -> str:
        return self.origin.experiment_id

    @property
    def url(self) -> str | None:
        return self.origin.url

    @property
    def state(self) -> str:
        """How the run stands in MLflow, unless it simply finished."""
        if self.trial.state == "finished":
            return ""
        return self.trial.state


@dataclass(frozen=True)
class Row:
    """A run in a listing, and what there is to say of it there."""

    run: Outcome
    text: str

    @property
    def urgency(self) -> tuple[bool, float, float]:
        """The key that sorts first the runs that still cost money, then the worst, and then the newest."""
        score = self.run.score
        if score is None:
            score = 1.0
        return self.run.state != "running", score, -self.run.origin.started_at

    def to_dict(self) -> dict[str, object]:
        origin = self.run.origin
        return {
            "run_id": self.run.trial.run_id,
            "name": self.run.trial.name,
            "owner": origin.owner,
            "experiment": origin.experiment,
            "experiment_id": origin.experiment_id,
            "started_at": origin.started_at,
            "text": self.text,
        }


@dataclass
class Listing:
    """The runs that share a concern, or that have none and share a label."""

    level: str
    """One of `LEVELS`, or the label."""
    rule: str = ""
    rows: list[Row] = field(default_factory=list)
    count: int = 0
    """There may be more runs than rows."""

    def add(self, row: Row) -> None:
        self.count += 1
        self.rows.append(row)
        self.rows.sort(key=lambda each: each.urgency)
        del self.rows[MOST_ROWS:]

    @property
    def status(self) -> str:
        """The label whose colour it takes."""
        if self.level in LABELS:
            return self.level
        return "unknown"

    def to_dict(self) -> dict[str, object]:
        runs = [row.to_dict() for row in self.rows]
        return {"level": self.level, "rule": self.rule or None, "count": self.count, "runs": runs}


@dataclass(frozen=True)
class Group:
    """The runs under one parent, or an experiment's runs that have no parent and no children."""

    parent: Outcome | None
    origin: Origin
    """That of one of its runs."""
    sweep: Sweep

    def __str__(self) -> str:
        if self.parent:
            among = f"Under {self.parent.trial.title}"
        else:
            among = f"Of {len(self.sweep.trials):,} runs in {self.origin.experiment}"
        sentence = f"{among}, {self.sweep.result}"
        params = [f"{name}={value}" for name, value in self.sweep.best_params.items()]
        if params:
            sentence += f", with {listed(params, _MOST_PARAMS)}"
        return sentence + self.sweep.caveat

    def result_of(self, place: int) -> str:
        """Return the result of the trial in this place, as in "val_loss 0.3 (best)", or nothing."""
        sweep = self.sweep
        trial = sweep.trials[place]
        if sweep.objective is None or sweep.objective.metric not in trial.metrics:
            return ""
        result = f"{sweep.objective.metric} {number(trial.metrics[sweep.objective.metric])}"
        if trial is sweep.best and len(sweep.trials) > 1:
            result += " (best)"
        elif self.parent and sweep.objective.of(trial) is not None and place >= sweep.near_best:
            result += " (far behind)"
        if self.parent:
            result += f" under {self.parent.trial.title}"
        return result


class Overview:
    """Sums up the runs of a scan. Beyond `MOST_TRIALS` it ranks none, so that its memory is bounded."""

    def __init__(self, objective: Objective | None = None, since: float | None = None) -> None:
        self.statuses: Counter[str] = Counter()
        self.labels: Counter[str] = Counter()
        self.states: Counter[str] = Counter()
        self.rules: Counter[str] = Counter()
        self.doomed_seconds = 0.0
        self.doomed_runs = 0
        self.lost_seconds: dict[str, float] = {}
        self._objective = objective
        self._since = since
        self._runs: list[Outcome] = []
        self._groups: list[Group] | None = None
        self._patterns: list[Pattern] | None = None
        self._concerns: dict[Concern, Listing] = {}
        self._others: dict[str, Listing] = {}
        self._finders: dict[str, PatternFinder] = {}
        self._experiments: dict[str, str] = {}

    def add(self, outcome: Outcome) -> None:
        self.statuses[outcome.status] += 1
        self.labels[outcome.label] += 1
        self.states[outcome.trial.state] += 1
        self.rules.update(outcome.rules)
        for rule, seconds in outcome.lost_seconds:
            self.lost_seconds[rule] = self.lost_seconds.get(rule, 0.0) + seconds
        self.doomed_seconds += outcome.doomed_seconds
        if outcome.doomed_seconds > 0:
            self.doomed_runs += 1
        self._groups = None
        self._patterns = None
        if len(self._runs) < MOST_TRIALS:
            self._runs.append(outcome)
        self._experiments[outcome.experiment_id] = outcome.origin.experiment
        self._list(outcome)
        if outcome.status != "unknown" or outcome.fate.failures:
            finder = self._finders.setdefault(outcome.experiment_id, PatternFinder(outcome.experiment_id))
            finder.add(outcome.trial.params, outcome.fate)

    def _list(self, outcome: Outcome) -> None:
        for concern in outcome.concerns:
            listing = self._concerns.setdefault(replace(concern, text=""), Listing(concern.level, concern.rule))
            listing.add(Row(outcome, concern.text))
        if not outcome.concerns:
            self._others.setdefault(outcome.label, Listing(outcome.label)).add(Row(outcome, outcome.summary))

    @property
    def total(self) -> int:
        return self.statuses.total()

    @property
    def went_wrong(self) -> int:
        return sum(self.labels[label] for label in WENT_WRONG)

    @property
    def period(self) -> str:
        """Words such as " since Mar 1 09:00" to follow a count of runs, or nothing."""
        if self._since is None:
            return ""
        return f" since {_local_time(self._since)}"

    @property
    def time_zone(self) -> str:
        return datetime.now().astimezone().tzname() or ""

    @property
    def counts(self) -> str:
        """Words such as "2 critical, 30 healthy"."""
        return ", ".join(f"{self.labels[label]:,} {label}" for label in LABELS if self.labels[label])

    def concerns(self) -> list[Listing]:
        """Return the runs by concern, the worst first and then the commonest. A run with two is in both."""
        return sorted(self._concerns.values(), key=lambda each: (LEVELS.index(each.level), -each.count, each.rule))

    def others(self) -> list[Listing]:
        """Return the runs without a concern, by label. Those of a sweep are together, best first."""
        places: dict[str, int] = {}
        results: dict[str, str] = {}
        for group in self.groups():
            for place, trial in enumerate(group.sweep.trials):
                places[trial.run_id] = len(places)
                results[trial.run_id] = group.result_of(place)
        listings = []
        for label in sorted(self._others, key=LABELS.index):
            listing = self._others[label]
            runs = [row.run for row in listing.rows]
            if places:  # All the runs are at hand, so the best is among them.
                runs = [run for run in self._runs if run.label == label and not run.concerns]
                runs.sort(key=lambda run: places.get(run.trial.run_id, 0))
            rows = [Row(run, ". ".join(filter(None, (results.get(run.trial.run_id), run.summary)))) for run in runs]
            listings.append(replace(listing, rows=rows[:MOST_ROWS]))
        return listings

    @property
    def has_few_others(self) -> bool:
        return sum(listing.count for listing in self._others.values()) <= _FEW_RUNS

    def groups(self) -> list[Group]:
        if self._groups is None:
            self._groups = []
            if len(self._runs) == self.total:
                self._groups += self._find_groups()
        return self._groups

    def _find_groups(self) -> Iterator[Group]:
        by_id = {run.trial.run_id: run for run in self._runs}
        parents = {run.origin.parent for run in self._runs if run.origin.parent != run.trial.run_id} & by_id.keys()
        members: dict[tuple[str, str], list[Outcome]] = {}
        for run in self._runs:
            if run.origin.parent and run.origin.parent in parents:
                members.setdefault((run.experiment_id, run.origin.parent), []).append(run)
            elif run.trial.run_id not in parents:
                members.setdefault((run.experiment_id, ""), []).append(run)
        for (_, parent_id), runs in members.items():
            parent = by_id.get(parent_id)
            hints: list[str] = []
            if parent and len(runs) < parent.nested_runs:
                continue  # The best may be among those that were not scanned. The parent's summary names it.
            if parent:
                hints += parent.trial.metrics
            yield Group(parent, runs[0].origin, summarise([run.trial for run in runs], self._objective, hints))

    def rankings(self, verbose: bool = False) -> list[Group]:
        """Return the groups in which a best run means something, the largest first."""
        ranked = [group for group in self.groups() if group.sweep.has_results and len(group.sweep.trials) > 1]
        ranked.sort(key=lambda group: -len(group.sweep.trials))
        if verbose or self._objective:
            return ranked[:_MOST_RANKINGS]
        if len(self._experiments) > 1:  # Whoever looks over a whole server did not ask to rank unrelated runs.
            ranked = [group for group in ranked if group.parent]
        return ranked[:_FEW_RANKINGS]

    def patterns(self) -> list[Pattern]:
        if self._patterns is None:
            self._patterns = most_telling([each for finder in self._finders.values() for each in finder.patterns()])
        return self._patterns

    def time_lost(self) -> list[tuple[str, float]]:
        """Return the seconds by rule, most first."""
        return sorted(self.lost_seconds.items(), key=lambda each: -each[1])

    def conclusions(self, verbose: bool = False) -> list[str]:
        """Return the sentences that hold of the runs together."""
        lines = []
        for pattern in self.patterns():
            if len(self._experiments) > 1:
                lines.append(f"In {self._experiments[pattern.experiment_id]}, {pattern}")
            else:
                lines.append(str(pattern))
        for group in self.rankings(verbose):
            lines.append(str(group))
            lines += [f"There, {text}" for text in group.sweep.ranges]
        if self.doomed_runs:
            lines.append(f"{duration(self.doomed_seconds)} spent on {counted(self.doomed_runs, 'run')} already doomed")
        if self.lost_seconds:
            lines.append("Time lost: " + ", ".join(f"{rule} {duration(lost)}" for rule, lost in self.time_lost()))
        return lines

    def to_dict(self) -> dict[str, Any]:
        return {
            "since": self._since,
            "statuses": {status: self.statuses[status] for status in STATUSES},
            "went_wrong": self.went_wrong,
            "states": dict(self.states.most_common()),
            "concerns": [listing.to_dict() for listing in self.concerns()],
            "sweeps": [
                {"parent": each.parent and each.parent.trial.run_id, "experiment_id": each.origin.experiment_id}
                | each.sweep.to_dict()
                for each in self.groups()
            ],
            "rules": dict(self.rules.most_common()),
            "doomed_hours": round(self.doomed_seconds / 3600, 4),
            "lost_hours": {rule: round(seconds / 3600, 4) for rule, seconds in self.time_lost()},
            "patterns": [pattern.to_dict() for pattern in self.patterns()],
        }


def _local_time(seconds: float) -> str:
    """Return a moment as "Mar 1 09:00", or as "2019-03-01" if it lies in another year."""
    try:
        moment = datetime.fromtimestamp(seconds)
    except (OverflowError, ValueError, OSError):  # A client may give a run any number as its start.
        return ""
    if moment.year != datetime.now().year:
        return f"{moment:%Y-%m-%d}"
    return f"{moment:%b} {moment.day} {moment:%H:%M}"
