"""One live MLflow run: fed by the user's thread, judged by a thread of ours, written by its Publisher."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from mlflow import MlflowClient

from mlflow_doctor.core.collector import Collector, RunContext
from mlflow_doctor.core.config import Config
from mlflow_doctor.core.diagnosis import Diagnosis, Severity
from mlflow_doctor.core.errors import SettingsError
from mlflow_doctor.core.report import Report
from mlflow_doctor.core.roles import recognise
from mlflow_doctor.core.threads import Companion
from mlflow_doctor.engine.monitor import Monitor
from mlflow_doctor.engine.notices import harmless, say_once
from mlflow_doctor.engine.registry import registry
from mlflow_doctor.engine.ruleset import RuleSet
from mlflow_doctor.render.console import ConsoleReporter
from mlflow_doctor.tracking import endings
from mlflow_doctor.tracking.background import GuardedClient, in_thread
from mlflow_doctor.tracking.publisher import Publisher
from mlflow_doctor.tracking.tracked import TrackedRun, run_url

CLOSING_SECONDS = 8.0
"""How long the end of a run waits for the store. Saving the report locally fits in the rest of ten seconds."""
_PLUGIN_SECONDS = 1.5
"""What plugins may add to that."""
_REST, _SHORTEST_REST = 2.5, 0.25
"""Seconds between two looks in the background, which share the interpreter with training; fewer after an alarm."""

_last_crash: object = None


class Session:
    """A run that this process merely adds a score to stays passive: no thread, no collectors, nothing written."""

    def __init__(self, tracking_uri: str, run_id: str, created: Any = None) -> None:
        rules = _rules_in_force()
        self.run_id, self.config = run_id, rules.config
        self.handling_at_start = endings.identity(sys.exc_info()[1]) if created else None
        self.is_active = False
        self.raises_on_stop = True
        """A callback that stops the trainer cleanly turns this off."""
        self.listeners: Sequence[Callable[[Diagnosis], object]] = ()
        self._tracked = TrackedRun(GuardedClient(MlflowClient(tracking_uri)), run_id, tracking_uri, created)
        self._opened_by = threading.get_ident()
        self._losses_logged = 0
        self._has_new_points = False
        self._wake, self._over = threading.Event(), threading.Event()
        self._end_rest = threading.Event()
        self._looking = threading.RLock()
        self.monitor = Monitor(rules, RunContext(run_id, self.config))
        self.monitor.look_when_asked(self._wake.set)
        self._publisher = Publisher(self._tracked, self.monitor, resumed=created is None)

    def activate(self, run: Any = None) -> None:
        with self.monitor.lock:
            if self.is_active:
                return
            self.is_active = self.monitor.is_runs_own = True
        if run is not None:
            self._tracked = replace(self._tracked, known=run)
            self.monitor.rename(name=run.info.run_name or "", url=run_url(self._tracked.tracking_uri, run))
            self.record_tags(run.data.tags)
        self.monitor.start(_collectors(self.monitor.context, self._tracked))
        self._publisher.begin(self._wake.set)
        if threading.main_thread().is_alive():
            in_thread(self._keep_looking, "mlflow-doctor-look", Companion)

    @property
    def is_idle(self) -> bool:
        """Nothing has happened to the run here. It may have been created for a job that runs elsewhere."""
        return not (self.monitor.history.has_points or self._publisher.has_spoken or "loop" in self.monitor.evidence)

    def join(self, collector: Collector, rules: RuleSet | None) -> None:
        """Take on a trainer's callback: its curves, its settings if it has any, and its way of stopping."""
        self.raises_on_stop = False
        self.activate()
        self.monitor.start([collector], plugins=False)
        if rules is not None:
            self.config = rules.config
            with self.monitor.lock:
                self.monitor.rules = rules
                self.monitor.history.reconsider(rules)

    def record_metrics(self, points: Iterable[tuple[str, int, float, float]]) -> None:
        history = self.monitor.history
        with self.monitor.lock:
            for point in points:
                history.append(*point)
                if self._losses_logged < 2:
                    self._losses_logged += recognise(point[0], self.config.roles).role == "loss"
        self._has_new_points = True
        if self._losses_logged >= 2 and not self.is_active:
            self.activate()
        if history.due:
            self._wake.set()
            if history.alarmed:
                self._end_rest.set()

    def record_params(self, params: Mapping[str, str]) -> None:
        with self.monitor.lock:
            self.monitor.params.update(params)

    def record_tags(self, tags: Mapping[str, str]) -> None:
        with self.monitor.lock:
            self.monitor.tags.update(tags)

    def stop_if_doomed(self) -> None:
        if not self.config.stop_on or not self.is_active:
            return
        self.look_if_due()
        thread = threading.current_thread()
        is_training = thread.ident == self._opened_by or not (thread.daemon or thread.name.startswith("MLflow"))
        if is_training and self.raises_on_stop:
            self.monitor.raise_if_doomed()

    def look_if_due(self) -> None:
        """In the caller's thread, for those who asked to be stopped: a late look would cost them steps."""
        with self._looking:
            if self.monitor.history.due:
                self._look()

    def critical_preflight_finding(self) -> Diagnosis | None:
        report = self.monitor.look(wait=True)
        return next((found for found in report.diagnoses if found.severity is Severity.CRITICAL), None)

    def _keep_looking(self) -> None:
        while not self._over.is_set():
            asked = self._wake.wait(max(_REST, self.monitor.look_by - time.time()))
            self._wake.clear()
            self._end_rest.clear()
            if asked or self._has_new_points:
                with harmless("a look at the run"), self._looking:
                    self._look()
            if not self._over.is_set() and self._end_rest.wait(_REST):
                self._over.wait(_SHORTEST_REST)

    def _look(self) -> None:
        if self._over.is_set() or not self._publisher.knows_the_past():
            return
        self._has_new_points = False
        report = self.monitor.look()
        self._announce(report)
        self._publisher.publish_if_changed(report)

    def _announce(self, report: Report) -> None:
        news = self.monitor.news(report)
        for found in news:
            if found.severity >= Severity.WARNING and not _is_same_crash(found, report):
                ConsoleReporter()(found, self.monitor.context.name)
                for listener in (each for each in self.listeners if not isinstance(each, ConsoleReporter)):
                    with harmless("an on_diagnosis callback"):
                        listener(found)
        self.monitor.tell_plugins(news)

    def _stop_looking(self) -> None:
        for event in (self._over, self._wake, self._end_rest):
            event.set()

    def abandon(self) -> None:
        self._stop_looking()
        self.monitor.stop_collectors()
        self._publisher.abandon()

    def close(self, ending: Mapping[str, Any]) -> None:
        deadline = time.monotonic() + CLOSING_SECONDS
        self.begin_closing(ending)
        self.finish_closing(deadline)

    def begin_closing(self, ending: Mapping[str, Any]) -> None:
        self._stop_looking()
        self.monitor.stop_collectors()
        self.monitor.evidence["ending"] = ending
        self._publisher.begin_closing(trained_here=self._losses_logged > 0)

    def finish_closing(self, deadline: float) -> None:
        report = self._publisher.finish_closing(deadline)
        self._announce(report)
        self._publisher.save_locally_if_unwritten(report)
        self.monitor.rename(end_by=deadline + _PLUGIN_SECONDS)
        registry().call("doctor_run_end", context=self.monitor.context, report=report)


def _is_same_crash(found: Diagnosis, report: Report) -> bool:
    """One exception may pass through a run and each of its parents, or end every run in the process."""
    global _last_crash
    if found.rule != "crashed" or report.run is None:
        return False
    repeated, _last_crash = _last_crash == found.evidence, found.evidence
    return repeated and (not report.run.has_training or report.run.evidence["ending"].get("ended_process", False))


def _rules_in_force() -> RuleSet:
    """A mistake in the settings costs one message, and only the settings that cannot be read."""
    try:
        config = Config.load()
    except SettingsError as error:
        say_once(f"{error} The default settings are used.")
        config = Config()
    try:
        return RuleSet(config)
    except SettingsError as error:
        say_once(str(error))
    try:
        known = [name for name in config.select if name in registry().rules]
        return RuleSet(replace(config, select=known), lenient=True)
    except SettingsError:
        return RuleSet(replace(config, select=known, rules={}), lenient=True)


def _collectors(context: RunContext, tracked: TrackedRun) -> list[Collector]:
    collectors: list[Collector] = []
    with harmless("setting up the machine checks"):
        from mlflow_doctor.tracking import preflight

        collectors += preflight.collectors(context, tracked)
    with harmless("setting up the reference checks"):
        from mlflow_doctor.tracking.references import References

        collectors.append(References(context, tracked))
    if context.config.probe:
        with harmless("setting up the loop checks"):
            from mlflow_doctor.collect.probe import LoopCollector

            collectors.append(LoopCollector(context))
    return collectors
