"""Gathers all that is known of one run, and builds the `Run` that is judged."""

from __future__ import annotations

import time
from dataclasses import dataclass, field, replace

from mlflow_doctor.core.by_dataset import split_by_dataset
from mlflow_doctor.core.by_training import last_training
from mlflow_doctor.core.curves import Curves
from mlflow_doctor.core.evidence.store import EvidenceStore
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
    evidence: EvidenceStore = field(default_factory=EvidenceStore)
    lost: str | None = None
    """Why some of what was stored is not here. The findings that rested on it then stand."""
    may_replace: bool = True
    """False if the stored files may hold what could not be read from here."""


class RunBuilder:
    """The points, params, tags and evidence of a run so far. It is not thread-safe, so a live run locks it."""

    def __init__(self, rules: RuleSet, source: str = "", name: str = "") -> None:
        self.rules = rules
        self.source = source
        self.name = name
        self.history = History(rules)
        self.params: dict[str, str] = {}
        self.tags: dict[str, str] = {}
        self.notes: list[str] = []
        self.evidence = EvidenceStore()
        """What was gathered here. It is laid over what was saved."""
        self.saved = Saved()
        self._is_log = False

    def add_log(self, log: Log) -> None:
        self._is_log = True
        for series in log.series:
            self.history.extend(series)
        self.params.update(log.params)
        self.evidence.put("log", log.evidence)
        self.notes += log.notes

    def snapshot(self) -> Snapshot:
        """Return a copy that can be judged while the run goes on."""
        series, metrics = self.history.snapshot()
        evidence = self.saved.evidence.copy()
        evidence.update(self.evidence)
        run = Run(
            source=self.source,
            name=self.name,
            metrics=metrics,
            params=dict(self.params),
            tags=dict(self.tags),
            evidence=evidence,
        )
        return Snapshot(run, series, self.rules, list(self.notes), self.saved, is_log=self._is_log)

    def judge(self, finished: bool) -> Report:
        return self.snapshot().judge(finished)


@dataclass(frozen=True)
class Snapshot:
    """A run whose curves have not been put in order yet. That takes time, so it is done outside the lock."""

    without_curves: Run
    series: list[Series]
    rules: RuleSet
    notes: list[str]
    saved: Saved
    is_log: bool

    def run(self, finished: bool) -> Run:
        measured: list[Series] = []
        with harmless("reading the series in the evidence"):
            measured = self.without_curves.evidence.series()
        logged = split_by_dataset(self.series, self.without_curves.evidence)
        if self.is_log:  # A run that was appended to a file is a rerun, and replaces those before it.
            curves = Curves(logged, self.rules.config.roles, measured)
        else:
            curves = last_training(logged, self.rules.config.roles, measured)
        return replace(self.without_curves, curves=curves, finished=finished, observed_at=time.time())

    def judge(self, finished: bool) -> Report:
        report = judge(self.run(finished), self.rules, self.notes, earlier=self.saved.report, lost=self.saved.lost)
        if self.is_log:  # A log may tell of a crash, and knows nothing of what MLflow lists.
            return replace(report, run_status=None)
        return report
