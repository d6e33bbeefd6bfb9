"""All that has been gathered about one run, and its judging."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from mlflow_doctor.core.curves import Curves, measured_series
from mlflow_doctor.core.log import Log
from mlflow_doctor.core.report import Report
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.series import Series
from mlflow_doctor.engine.history import History
from mlflow_doctor.engine.judge import judge
from mlflow_doctor.engine.notices import harmless
from mlflow_doctor.engine.ruleset import RuleSet


@dataclass(frozen=True)
class Saved:
    """What an earlier process or scan stored with a run."""

    report: Report | None = None
    evidence: Mapping[str, Any] = field(default_factory=dict)
    lost: str | None = None
    """Why some of what was stored is not here. The findings that rested on it then stand."""
    may_replace: bool = True
    """False if the stored files may hold what could not be read from here."""


class RunRecord:
    """Not thread-safe. A live run keeps its record to itself, under a lock."""

    def __init__(self, rules: RuleSet, source: str = "", name: str = "") -> None:
        self.rules, self.source, self.name = rules, source, name
        self.history = History(rules)
        self.params: dict[str, str] = {}
        self.tags: dict[str, str] = {}
        self.notes: list[str] = []
        self.evidence: dict[str, Any] = {}
        self.saved = Saved()

    def add_log(self, log: Log) -> None:
        for series in log.series:
            self.history.extend(series)
        self.params.update(log.params)
        self.evidence.update(log.evidence)
        self.notes += log.notes

    def snapshot(self) -> Snapshot:
        """A copy that can be judged while the run goes on."""
        series, metrics = self.history.snapshot()
        evidence = {**self.saved.evidence, **self.evidence}
        run = Run(self.source, self.name, Curves(), metrics, dict(self.params), dict(self.tags), evidence)
        return Snapshot(run, series, self.rules, list(self.notes), self.saved)

    def judge(self, finished: bool) -> Report:
        return self.snapshot().judge(finished)


@dataclass(frozen=True)
class Snapshot:
    raw: Run
    series: list[Series]
    rules: RuleSet
    notes: list[str]
    saved: Saved

    def run(self, finished: bool) -> Run:
        raw, measured = self.raw, list[Series]()
        for kind, found in raw.evidence.items():
            with harmless(f"reading the series of the evidence {kind!r}"):
                measured += list(measured_series({kind: found}))
        curves = Curves(self.series, self.rules.config.roles, measured)
        return replace(raw, curves=curves, finished=finished, observed_at=time.time())

    def judge(self, finished: bool) -> Report:
        return judge(self.run(finished), self.rules, self.notes, self.saved.report, self.saved.lost)
