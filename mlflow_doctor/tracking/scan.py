"""Judges one stored run, and writes the verdict back. `scan` and `watch` both map this over runs."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from mlflow_doctor.analysis.overview import Outcome
from mlflow_doctor.analysis.sweep import Sweep, is_pruned, named_objective
from mlflow_doctor.core import storage
from mlflow_doctor.core.config import Config
from mlflow_doctor.core.errors import describe
from mlflow_doctor.core.evidence.data import TopFeature
from mlflow_doctor.core.evidence.process import Activity, Ending
from mlflow_doctor.core.report import Report
from mlflow_doctor.core.series import Series
from mlflow_doctor.core.version import __version__
from mlflow_doctor.engine.builder import RunBuilder, Saved
from mlflow_doctor.engine.findings import IGNORE_TAG
from mlflow_doctor.engine.registry import registry
from mlflow_doctor.engine.ruleset import RuleSet
from mlflow_doctor.tracking import reading, stored, tags
from mlflow_doctor.tracking.dialects import run_url
from mlflow_doctor.tracking.importance import top_feature
from mlflow_doctor.tracking.references import ReferenceFinder, logged_datasets
from mlflow_doctor.tracking.sweeps import PARENT, sweep_under, trial_of, with_sweep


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
    objective: str | None = None
    """The metric that a sweep is ranked by, as `named_objective` takes it."""
    keeps_run: bool = False
    """Whether a report keeps its curves, for a page."""

    def __post_init__(self) -> None:
        self._references = ReferenceFinder(self.client)

    def scan(self, run: Any) -> Scanned:
        """Never raises, so that one bad run does not stop the rest."""
        run_id = run.info.run_id
        try:
            saved = stored.read_saved(self.client, run, refuse_newer=True)
            rules = self.rules_for(saved.report)
            sweep = sweep_under(self.client, run, named_objective(self.objective) if self.objective else None)
            fingerprint = self._fingerprint(run, rules, sweep)
            if not (self.force or self.keeps_run or sweep) and (kept := self._stored_verdict(run, saved, fingerprint)):
                return Scanned(run_id, kept, _outcome(run, kept, self.client), unchanged=True)
            builder = self.builder_for(run, rules, saved)
            self.read_into(builder, run)
            report = with_sweep(self.judge(builder, run), sweep)
        except Exception as error:
            return Scanned(run_id, error=describe(error))
        failure = None if saved.may_replace else f"only the tags were written, because {saved.lost}"
        try:
            if self.force or self._stored_verdict(run, saved, fingerprint) is None:
                self.write(run, report, saved, fingerprint)
        except Exception as error:
            failure = f"the verdict could not be written: {describe(error)}"
        report = report if self.keeps_run else replace(report, run=None)
        return Scanned(run_id, report, _outcome(run, report, self.client), failure)

    def rules_for(self, earlier: Report | None) -> RuleSet:
        config = self.defaults
        if earlier is not None and earlier.own_settings is not None:
            config = Config().updated({key: val for key, val in earlier.own_settings.items() if hasattr(config, key)})
        return RuleSet(config.updated(self.overrides), lenient=True)

    def _stored_verdict(self, run: Any, saved: Saved, fingerprint: str) -> Report | None:
        earlier = saved.report
        if saved.lost and not (earlier and earlier.lost_evidence):
            return None
        if run.data.tags.get(tags.CHECKED) != fingerprint or run.info.status == "RUNNING":  # It may have stalled.
            return None
        if not tags.was_judged(run):
            ending = "pruned" if is_pruned(run.data.tags) else None
            name = run.info.run_name or ""
            return Report(run.info.run_id, name, judged=False, run_status=run.info.status, ending=ending)
        return earlier

    def _fingerprint(self, run: Any, rules: RuleSet, sweep: Sweep | None) -> str:
        """Of all that a verdict depends on."""
        parts = [
            __version__,
            [(repr(detector), registry().rules[detector.rule].origin) for detector in rules.detectors],
            sorted(rules.config.roles.items()),
            self._references.fingerprint(run.info.experiment_id, rules.config),
            (run.info.run_name, run.info.status, run.info.end_time, run.data.tags.get(IGNORE_TAG)),
            sweep and sweep.to_dict(),
            sorted(reading.latest_metrics(run).items()),
            sorted(run.data.params.items()),
        ]
        return hashlib.sha256(storage.dumps_verbatim(parts).encode()).hexdigest()[:16]

    def builder_for(self, run: Any, rules: RuleSet, saved: Saved) -> RunBuilder:
        builder = RunBuilder(rules, run.info.run_id, run.info.run_name or "")
        builder.saved = saved
        return builder

    def read_into(self, builder: RunBuilder, run: Any, known: dict[str, Series] | None = None) -> None:
        """`known` holds the series of an earlier call, and gets those of this one. Only what is new is read."""
        latest = reading.latest_metrics(run)
        names = reading.worth_reading(builder.history.wants, latest)
        for name in names:
            series = reading.refresh(self.client, run.info.run_id, name, latest[name], (known or {}).get(name))
            builder.history.extend(series)
            if known is not None:
                known[name] = series
        summaries = reading.summaries_of_unread(
            latest, names, builder.saved.report.metrics if builder.saved.report else {}
        )
        for name, summary in summaries.items():
            builder.history.adopt_summary(name, summary)

    def judge(self, builder: RunBuilder, run: Any) -> Report:
        builder.params, builder.tags = dict(run.data.params), dict(run.data.tags)
        saved = builder.saved.evidence
        ending = saved.get(Ending)
        if ending is None or ending.how == "running":
            builder.evidence.put(Ending.kind, [Ending("unobserved", run.info.status)])
        if TopFeature not in saved:
            builder.evidence.put(TopFeature.kind, top_feature(self.client.tracking_uri, run))
        activity = _activity(run)
        references = self._references.evidence_for(run.info.run_id, run.info.experiment_id, builder.rules.config)
        builder.evidence.put("scan", [activity, logged_datasets(run), *references])
        # A run that its process closed but left RUNNING has ended all the same.
        return builder.judge(finished=activity.status != "RUNNING")

    def write(self, run: Any, report: Report, saved: Saved, fingerprint: str | None = None) -> None:
        if self.dry_run:
            return
        fresh = self.client.get_run(run.info.run_id)
        state = fresh.data.tags.get(tags.CHECKED)
        if state in (tags.LIVE, tags.CLOSED) and state != run.data.tags.get(tags.CHECKED):
            return  # Its own process has written since we read, and knows more than we do.
        if reports_for_itself(fresh) and "stalled" not in {*report.flagged_rules, *tags.flagged_rules(fresh)}:
            return
        stored.write(self.client, fresh, report, files=saved.may_replace)
        if (
            fingerprint and saved.may_replace and fresh.info.status != "RUNNING"
        ):  # This comes last, so that an interrupted write is done again.
            tags.set_tags(self.client, run.info.run_id, {tags.CHECKED: fingerprint})


def reports_for_itself(run: Any) -> bool:
    return run.info.status == "RUNNING" and run.data.tags.get(tags.CHECKED) == tags.LIVE


def _activity(run: Any) -> Activity:
    stamps = {name: row[0] / 1000 for name, row in reading.latest_metrics(run).items()}
    system = [stamp for name, stamp in stamps.items() if name.startswith("system/")]
    logged = [stamp for name, stamp in stamps.items() if not name.startswith("system/")]
    left_open = run.info.status == "RUNNING" and run.data.tags.get(tags.CHECKED) == tags.CLOSED
    return Activity(
        status="LEFT_OPEN" if left_open else run.info.status,
        last_logged_at=max([(run.info.start_time or time.time() * 1000) / 1000, *logged]),
        last_system_metric_at=max(system, default=None),
    )


def _outcome(run: Any, report: Report, client: Any) -> Outcome:
    trial, parent = trial_of(run, report.ending == "pruned"), run.data.tags.get(PARENT)
    return Outcome.of(report, run.info.experiment_id, trial, parent, run_url(client, run))
