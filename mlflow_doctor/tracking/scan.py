"""Judges one stored run, and writes the verdict back. `scan` and `watch` both map this over runs.

A run is judged again only if it has a new latest point, name, param, status, acceptance, rule, setting, reference or
release. Only the series that rules need are read. The finding of a plugin that is not installed here is kept.
"""

from __future__ import annotations

import hashlib
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from mlflow_doctor.analysis.overview import Outcome
from mlflow_doctor.analysis.sweep import Sweep, is_pruned, named_objective
from mlflow_doctor.core import storage
from mlflow_doctor.core.config import Config
from mlflow_doctor.core.errors import describe
from mlflow_doctor.core.evidence.data import TopFeature
from mlflow_doctor.core.evidence.process import Activity, Ending
from mlflow_doctor.core.report import Report
from mlflow_doctor.core.series import Series
from mlflow_doctor.core.signals import ignoring
from mlflow_doctor.core.summary import Summary
from mlflow_doctor.core.version import __version__
from mlflow_doctor.engine.builder import RunBuilder, Saved
from mlflow_doctor.engine.findings import IGNORE_TAG, rules_of_the_moment
from mlflow_doctor.engine.registry import registry
from mlflow_doctor.engine.ruleset import RuleSet
from mlflow_doctor.tracking import model_tags, reading, stored, tags
from mlflow_doctor.tracking.importance import top_feature
from mlflow_doctor.tracking.references import ReferenceFinder, logged_datasets
from mlflow_doctor.tracking.sweeps import outcome_of, sweep_under, with_sweep

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run as MlflowRun

_FINGERPRINT_LENGTH = 16
_USERS_TAGS = (IGNORE_TAG, "doctor.accept")
"""How the tags begin with which a user changes a verdict."""


@dataclass(frozen=True)
class Scanned:
    """What came of scanning one run."""

    run_id: str
    report: Report | None = None
    outcome: Outcome | None = None
    error: str | None = None
    """What went wrong. There is a report too, if it was the writing that failed."""
    unchanged: bool = False
    """Whether the report is the stored one, because nothing that it depends on has changed."""


@dataclass
class Scanner:
    """Judges the runs of one store.

    A run is judged with the settings of its own process, or else with `defaults`. `overrides` go on top.
    """

    client: MlflowClient
    defaults: Config
    overrides: Mapping[str, Any] = field(default_factory=dict)
    dry_run: bool = False
    force: bool = False
    objective: str | None = None
    """The metric that a sweep is ranked by, as `named_objective` takes it."""
    keeps_run: bool = False
    """Whether a report keeps its curves, for a page."""
    is_whole_store: bool = False
    """Whether the runs may be other projects'. What this project accepts is then written to none of them."""

    def __post_init__(self) -> None:
        self._references = ReferenceFinder(self.client)
        self._experiments: dict[str, str] = {}

    def scan(self, run: MlflowRun) -> Scanned:
        """Judge a run and write the verdict back. This never raises, so that one bad run does not stop the rest."""
        run_id = run.info.run_id
        try:
            saved = stored.read_saved(self.client, run, refuse_newer=True)
            rules = self.rules_for(saved.report)
            sweep = self._sweep_under(run)
            fingerprint = self._fingerprint(run, rules, sweep)
            must_judge_again = self.force or self.keeps_run or sweep
            if not must_judge_again:
                kept = self._stored_verdict(run, saved, fingerprint)
                if kept:
                    if not self.dry_run:  # A version may have been made since, where we are not installed.
                        model_tags.mark_all(self.client, run, run.data.tags)
                    return Scanned(run_id, report=kept, outcome=self._outcome(run, kept), unchanged=True)
            builder = self.builder_for(run, rules, saved)
            self.read_into(builder, run)
            report = with_sweep(self.judge(builder, run), sweep)
        except Exception as error:
            return Scanned(run_id, error=describe(error))
        failure = self._write_if_new(run, report, saved, fingerprint)
        if not self.keeps_run:
            report = replace(report, run=None)
        return Scanned(run_id, report=report, outcome=self._outcome(run, report), error=failure)

    def _outcome(self, run: MlflowRun, report: Report) -> Outcome:
        experiment_id = run.info.experiment_id
        if experiment_id not in self._experiments:
            name = experiment_id
            with ignoring(Exception):  # This user may be allowed to read the run alone.
                name = self.client.get_experiment(experiment_id).name
            self._experiments[experiment_id] = name
        return outcome_of(self.client, run, report, self._experiments[experiment_id])

    def _sweep_under(self, run: MlflowRun) -> Sweep | None:
        objective = None
        if self.objective:
            objective = named_objective(self.objective)
        return sweep_under(self.client, run, objective, self._report_of_trial)

    def _report_of_trial(self, run: MlflowRun) -> Report:
        """Return the verdict on a nested run, which may come later in this scan or not at all. Nothing is written."""
        saved = stored.read_saved(self.client, run)
        rules = self.rules_for(saved.report)
        kept = self._stored_verdict(run, saved, self._fingerprint(run, rules, sweep=None))
        if kept and not self.force:
            return kept
        builder = self.builder_for(run, rules, saved)
        self.read_into(builder, run)
        return self.judge(builder, run)

    def _write_if_new(self, run: MlflowRun, report: Report, saved: Saved, fingerprint: str) -> str | None:
        """Write the verdict unless the run has it already. Return what could not be written and why, or None."""
        try:
            if self.force or self._stored_verdict(run, saved, fingerprint) is None:
                self.write(run, report, saved, fingerprint)
        except Exception as error:
            return f"the verdict could not be written: {describe(error)}"
        if not saved.may_replace:
            return f"only the tags were written, because {saved.lost}"
        return None

    def rules_for(self, earlier: Report | None) -> RuleSet:
        """Return the rules for a run that has this stored report."""
        config = self.defaults
        if earlier is not None and earlier.own_settings is not None:
            known_settings = {key: value for key, value in earlier.own_settings.items() if hasattr(config, key)}
            config = Config().updated(known_settings)
        return RuleSet(config.overruled(self.overrides), lenient=True)

    def _stored_verdict(self, run: MlflowRun, saved: Saved, fingerprint: str) -> Report | None:
        """Return the verdict that the run has, if it still holds."""
        earlier = saved.report
        knows_of_loss = earlier and earlier.lost_evidence
        if saved.lost and not knows_of_loss:
            return None
        if run.data.tags.get(tags.CHECKED) != fingerprint:
            return None
        if run.info.status == "RUNNING":
            return None  # It may have stalled.
        if tags.was_judged(run):
            return earlier
        return Report(
            source=run.info.run_id,
            name=run.info.run_name or "",
            judged=False,
            run_status=run.info.status,
            ending="pruned" if is_pruned(run.data.tags) else None,
        )

    def _fingerprint(self, run: MlflowRun, rules: RuleSet, sweep: Sweep | None) -> str:
        """Return a hash of all that a verdict depends on."""
        parts = [
            __version__,
            [(repr(detector), registry().rules[detector.rule].origin) for detector in rules.detectors],
            rules.config.for_judging(),
            self._references.fingerprint(run.info.experiment_id, rules.config),
            (run.info.run_name, run.info.status, run.info.end_time),
            sorted(tag for tag in run.data.tags.items() if tag[0].startswith(_USERS_TAGS)),
            sweep and sweep.to_dict(),
            sorted(reading.latest_metrics(run).items()),
            sorted(run.data.params.items()),
        ]
        return hashlib.sha256(storage.dumps_verbatim(parts).encode()).hexdigest()[:_FINGERPRINT_LENGTH]

    def builder_for(self, run: MlflowRun, rules: RuleSet, saved: Saved) -> RunBuilder:
        builder = RunBuilder(rules, source=run.info.run_id, name=run.info.run_name or "")
        builder.saved = saved
        return builder

    def read_into(self, builder: RunBuilder, run: MlflowRun, known: dict[str, Series] | None = None) -> None:
        """Read the run's metrics into the builder.

        `known` holds the series of an earlier call, and gets those of this one. Only what is new is read.
        """
        latest = reading.latest_metrics(run)
        names = reading.worth_reading(builder.history.wants, latest)
        for name in names:
            read_before = None
            if known is not None:
                read_before = known.get(name)
            series = reading.refresh(self.client, run.info.run_id, name, latest=latest[name], known=read_before)
            builder.history.extend(series)
            if known is not None:
                known[name] = series
        earlier: Mapping[str, Summary] = {}
        if builder.saved.report:
            earlier = builder.saved.report.metrics
        for name, summary in reading.summaries_of_unread(latest, names, earlier).items():
            builder.history.adopt_summary(name, summary)

    def judge(self, builder: RunBuilder, run: MlflowRun) -> Report:
        """Add what the store knows of the run besides its metrics, and return its report."""
        builder.params = dict(run.data.params)
        builder.tags = dict(run.data.tags)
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

    def write(self, run: MlflowRun, report: Report, saved: Saved, fingerprint: str | None = None) -> None:
        """Write a report to its run, unless that is better left to the run's own process."""
        if self.dry_run or (self.is_whole_store and self._rests_on_this_project(report, saved)):
            return
        fresh = self.client.get_run(run.info.run_id)
        state = fresh.data.tags.get(tags.CHECKED)
        if state in (tags.LIVE, tags.CLOSED) and state != run.data.tags.get(tags.CHECKED):
            return  # Its own process has written since we read, and knows more than we do.
        if reports_for_itself(fresh) and not _is_or_was_still(fresh, report):
            return
        stored.write(self.client, fresh, report, files=saved.may_replace)
        # The fingerprint comes last, so that an interrupted write is done again.
        if fingerprint and saved.may_replace and fresh.info.status != "RUNNING":
            tags.set_tags(self.client, run.info.run_id, {tags.CHECKED: fingerprint})

    def _rests_on_this_project(self, report: Report, saved: Saved) -> bool:
        """Return whether the verdict would be another under the acceptances that the run was made with."""
        if "accept" not in self.overrides:
            return False
        own_settings = saved.report and saved.report.own_settings
        its_own = (own_settings or {}).get("accept", {})
        disputed = {rule for rule, _ in its_own.items() ^ self.overrides["accept"].items()}
        return any(found.rule in disputed for found in report.diagnoses)


def _is_or_was_still(run: MlflowRun, report: Report) -> bool:
    """Return whether a run has stopped logging or begun again. Its own process cannot be relied on to say so."""
    if rules_of_the_moment() & {*report.flagged_rules, *tags.flagged_rules(run)}:
        return True
    status = run.data.tags.get(tags.STATUS)
    if report.silence:
        return status == "healthy"
    return status == "unknown" and report.is_healthy


def reports_for_itself(run: MlflowRun) -> bool:
    """Return whether the run is going on, with the doctor inside its own process."""
    return run.info.status == "RUNNING" and run.data.tags.get(tags.CHECKED) == tags.LIVE


def _activity(run: MlflowRun) -> Activity:
    seconds = {name: timestamp / 1000 for name, (timestamp, _, _) in reading.latest_metrics(run).items()}
    system = [moment for name, moment in seconds.items() if name.startswith("system/")]
    logged = [moment for name, moment in seconds.items() if not name.startswith("system/")]
    started_at = (run.info.start_time or time.time() * 1000) / 1000
    status = run.info.status
    if status == "RUNNING" and run.data.tags.get(tags.CHECKED) == tags.CLOSED:
        status = "LEFT_OPEN"
    return Activity(
        status=status,
        last_logged_at=max([started_at, *logged]),
        last_system_metric_at=max(system, default=None),
    )
