"""Judges one stored run, and writes the verdict back. `scan` and `watch` both map this over runs."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from mlflow_doctor import __version__
from mlflow_doctor.core import storage
from mlflow_doctor.core.collector import RunContext
from mlflow_doctor.core.config import Config
from mlflow_doctor.core.errors import describe
from mlflow_doctor.core.experiment import Outcome
from mlflow_doctor.core.report import Report
from mlflow_doctor.core.secrets import params_without_secrets
from mlflow_doctor.core.series import Series
from mlflow_doctor.engine.judge import IGNORE_TAG
from mlflow_doctor.engine.monitor import Monitor
from mlflow_doctor.engine.registry import registry
from mlflow_doctor.engine.ruleset import RuleSet
from mlflow_doctor.tracking import reading, stored
from mlflow_doctor.tracking.references import ReferenceFinder
from mlflow_doctor.tracking.tracked import run_url


@dataclass(frozen=True)
class Scanned:
    run_id: str
    report: Report | None = None
    outcome: Outcome | None = None
    error: str | None = None
    """With a report too, if it was the writing that failed."""
    unchanged: bool = False


@dataclass
class Scanner:
    """A run is judged with the settings of its own process, or else with `defaults`. `overrides` go on top."""

    client: Any
    defaults: Config
    overrides: Mapping[str, Any] = field(default_factory=dict)
    dry_run: bool = False
    force: bool = False

    def __post_init__(self) -> None:
        self._references = ReferenceFinder(self.client)

    def scan(self, run: Any) -> Scanned:
        """Never raises, so that one bad run does not stop the rest."""
        run_id = run.info.run_id
        try:
            earlier = stored.read_report(self.client, run)
            rules = self.rules_for(earlier)
            fingerprint = self._fingerprint(run, rules)
            if not self.force and (kept := self._stored_verdict(run, earlier, fingerprint)):
                return Scanned(run_id, kept, _outcome(run, kept, self.client.tracking_uri), unchanged=True)
            monitor = self.monitor_for(run, rules, earlier)
            self.read_into(monitor, run)
            report = self.judge(monitor, run)
        except Exception as error:
            return Scanned(run_id, error=describe(error))
        failure = None
        try:
            self.write(run, report, fingerprint)
        except Exception as error:
            failure = f"the verdict could not be written: {describe(error)}"
        report = replace(report, run=None)
        return Scanned(run_id, report, _outcome(run, report, self.client.tracking_uri), failure)

    def rules_for(self, earlier: Report | None) -> RuleSet:
        config = self.defaults
        if earlier is not None and earlier.own_settings is not None:
            config = Config().updated({key: val for key, val in earlier.own_settings.items() if hasattr(config, key)})
        return RuleSet(config.updated(self.overrides), lenient=True)

    def _stored_verdict(self, run: Any, earlier: Report | None, fingerprint: str) -> Report | None:
        tags = run.data.tags
        if tags.get(stored.CHECKED_TAG) != fingerprint or run.info.status == "RUNNING":  # silence is news too
            return None
        if tags.get(stored.STATUS_TAG) == "unknown":
            return Report(run.info.run_id, run.info.run_name or "", judged=False)
        return earlier and replace(earlier, name=run.info.run_name or "")

    def _fingerprint(self, run: Any, rules: RuleSet) -> str:
        """Of all that a verdict depends on."""
        parts = [
            __version__,
            [(repr(detector), registry().rules[detector.rule].origin) for detector in rules.detectors],
            sorted(rules.config.roles.items()),
            self._references.fingerprint(run.info.experiment_id, rules.config),
            (run.info.status, run.info.end_time, run.data.tags.get(IGNORE_TAG)),
            sorted(reading.latest_metrics(run).items()),
            sorted(run.data.params.items()),
        ]
        return hashlib.sha256(storage.dumps(parts, indent=None).encode()).hexdigest()[:16]

    def monitor_for(self, run: Any, rules: RuleSet, earlier: Report | None) -> Monitor:
        url = run_url(self.client.tracking_uri, run)
        monitor = Monitor(rules, RunContext(run.info.run_id, rules.config, run.info.run_name or "", url))
        monitor.earlier = earlier
        monitor.evidence = stored.read_evidence(self.client, run)
        return monitor

    def read_into(self, monitor: Monitor, run: Any, known: dict[str, Series] | None = None) -> None:
        """`known` holds the series of an earlier call, and gets those of this one. Only what is new is read."""
        latest = reading.latest_metrics(run)
        names = reading.worth_reading(monitor.history, latest)
        for name in names:
            series = reading.refresh(self.client, run.info.run_id, name, latest[name], (known or {}).get(name))
            monitor.history.extend(series)
            if known is not None:
                known[name] = series
        summaries = reading.summaries_of_unread(latest, names, monitor.earlier.metrics if monitor.earlier else {})
        for name, summary in summaries.items():
            monitor.history.adopt_summary(name, summary)

    def judge(self, monitor: Monitor, run: Any) -> Report:
        monitor.params, monitor.tags = dict(run.data.params), dict(run.data.tags)
        evidence = monitor.evidence
        if evidence.get("ending", {}).get("kind", "running") == "running":
            evidence["ending"] = {"kind": "unobserved", "status": run.info.status}
        evidence["activity"] = _activity(run)
        evidence |= self._references.evidence_for(run.info.run_id, run.info.experiment_id, monitor.rules.config)
        # A run that its process closed but left RUNNING has ended all the same.
        return monitor.judge(finished=evidence["activity"]["status"] != "RUNNING")

    def write(self, run: Any, report: Report, fingerprint: str | None = None) -> None:
        if self.dry_run:
            return
        fresh = self.client.get_run(run.info.run_id)
        state = fresh.data.tags.get(stored.CHECKED_TAG)
        if state in (stored.LIVE, stored.CLOSED) and state != run.data.tags.get(stored.CHECKED_TAG):
            return  # its own process has written since we read, and knows more than we do
        if reports_for_itself(fresh) and "stalled" not in {*report.flagged_rules, *_flagged(fresh)}:
            return
        stored.write(self.client, fresh, report)
        if fingerprint and fresh.info.status != "RUNNING":  # last, so that an interrupted write is done again
            stored.set_tags(self.client, run.info.run_id, {stored.CHECKED_TAG: fingerprint})


def reports_for_itself(run: Any) -> bool:
    return run.info.status == "RUNNING" and run.data.tags.get(stored.CHECKED_TAG) == stored.LIVE


def _flagged(run: Any) -> list[str]:
    return run.data.tags.get("doctor.rules", "").split(",")


def _activity(run: Any) -> dict[str, Any]:
    stamps = {name: row[0] / 1000 for name, row in reading.latest_metrics(run).items()}
    system = [stamp for name, stamp in stamps.items() if name.startswith("system/")]
    logged = [stamp for name, stamp in stamps.items() if not name.startswith("system/")]
    left_open = run.info.status == "RUNNING" and run.data.tags.get(stored.CHECKED_TAG) == stored.CLOSED
    return {
        "status": "LEFT_OPEN" if left_open else run.info.status,
        "last_logged_at": max([(run.info.start_time or time.time() * 1000) / 1000, *logged]),
        "last_system_metric_at": max(system, default=None),
    }


def _outcome(run: Any, report: Report, tracking_uri: str) -> Outcome:
    url = run_url(tracking_uri, run)
    return Outcome.of(report, run.info.experiment_id, params_without_secrets(run.data.params), url)
