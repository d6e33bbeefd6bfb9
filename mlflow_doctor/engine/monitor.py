"""One run while it lasts: its history, its collectors, and what has been announced."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from mlflow_doctor.core import storage
from mlflow_doctor.core.collector import Collector, RunContext
from mlflow_doctor.core.curves import Curves, measured_series
from mlflow_doctor.core.diagnosis import Diagnosis, Severity
from mlflow_doctor.core.errors import TrainingStopped
from mlflow_doctor.core.log import Log
from mlflow_doctor.core.report import Report
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.secrets import params_without_secrets
from mlflow_doctor.engine.history import History
from mlflow_doctor.engine.judge import judge
from mlflow_doctor.engine.notices import harmless
from mlflow_doctor.engine.registry import registry
from mlflow_doctor.engine.ruleset import RuleSet

LONGEST_WAIT = 60.0
"""While points arrive, a full look happens at least this often, in seconds."""


class Monitor:
    """Hold `lock` while changing `history`, `params` or `tags`. The rest may be called from any thread."""

    def __init__(self, rules: RuleSet, context: RunContext) -> None:
        self.rules, self.context = rules, context
        self.lock = threading.RLock()  # a signal handler or a finaliser may log in the middle of our own work
        self.history = History(rules)
        self.params: dict[str, str] = {}
        self.tags: dict[str, str] = {}
        self.notes: list[str] = []
        self.evidence: dict[str, Any] = {}
        self.earlier: Report | None = None
        self.is_runs_own = False
        """Whether this process is the one that trains."""
        self.stop_reason: Diagnosis | None = None
        """The first announced diagnosis that matches the `stop_on` setting."""
        self.stopped = False
        """Set by whoever acts on `stop_reason`."""
        self.look_by = time.time() + LONGEST_WAIT
        self._collectors: list[Collector] = []
        self._running: list[Collector] = []
        self._announced: dict[tuple[str, str], tuple[Diagnosis, int]] = {}
        self._inherited: dict[tuple[str, str, int | None], Severity] = {}

    def start(self, collectors: Iterable[Collector], plugins: bool = True) -> None:
        """Start these collectors and, for a live run, those of the plugins."""
        collectors = list(collectors)
        if plugins:
            for offered in registry().call("doctor_collectors", context=self.context):
                with harmless("a plugin's doctor_collectors"):
                    collectors += offered
        for collector in collectors:
            with harmless(f"starting {type(collector).__name__}"):
                collector.start()
                self._collectors.append(collector)
                self._running.append(collector)
        if plugins:
            registry().call("doctor_run_start", context=self.context)

    def look_when_asked(self, wake: Callable[[], None] = lambda: None) -> None:
        """A collector's request makes a look due, and wakes the owner's thread if it has one."""
        history = self.history  # and not `self`, whose memory should not wait for the cycle collector

        def request_look() -> None:
            history.due = True
            wake()

        self.rename(request_look=request_look)

    def rename(self, **changes: Any) -> None:
        self.context = replace(self.context, **changes)

    def raise_if_doomed(self) -> None:
        """Raise once, so that the user's clean-up code can still log."""
        if (reason := self.stop_reason) and not self.stopped:
            self.stopped = True
            good = "" if reason.last_good_step is None else f" The last good step was {reason.last_good_step}."
            message = f"mlflow-doctor stopped this run, as the stop_on setting asks: {reason.rule}: {reason.problem}."
            raise TrainingStopped(message + good, reason)

    def stop_collectors(self) -> None:
        running, self._running = self._running, []
        for collector in running:
            with harmless(f"stopping {type(collector).__name__}"):
                collector.stop()

    def add_log(self, log: Log) -> None:
        with self.lock:
            for series in log.series:
                self.history.extend(series)
            self.params.update(log.params)
            self.notes += log.notes

    def look(self, finished: bool = False, wait: bool = False) -> Report:
        """Judge all the evidence afresh. With `wait`, collectors may take a moment to finish."""
        self.collect(wait)
        return self.judge(finished)

    def collect(self, wait: bool) -> None:
        for collector in self._collectors:
            with harmless(type(collector).__name__):
                found = collector.collect(wait)
                if not type(collector).__module__.startswith("mlflow_doctor."):
                    storage.dumps(found)  # a plugin's evidence that cannot be stored must not cost the whole report
                self.evidence.update(found)

    def judge(self, finished: bool) -> Report:
        evidence = dict(self.evidence)
        with self.lock:
            series, metrics = self.history.snapshot()
            self.history.schedule_next_look()
            params, tags = params_without_secrets(self.params), dict(self.tags)
        now = time.time()
        self.look_by = now + LONGEST_WAIT
        measured = []
        with harmless("reading measured series"):
            measured = list(measured_series(evidence))
        curves = Curves(series, self.rules.config.roles, measured)
        run = Run(self.context.source, self.context.name, curves, metrics, params, tags, evidence, finished, now)
        report = judge(run, self.rules, self.notes, self.earlier)
        if self.is_runs_own:
            report = replace(report, own_settings=report.settings)
        if self.stopped and (reason := self.stop_reason):
            stopped = {"rule": reason.rule, "reason": reason.problem, "step": reason.step}
            return replace(report, stopped={**stopped, "last_good_step": _last_good_step(reason, report)})
        return report

    def news(self, report: Report) -> list[Diagnosis]:
        """The diagnoses that are new or have got worse. Each is returned once."""
        loss = report.run.series("loss") if report.run else None
        step = int(loss.steps[-1]) if loss else 0
        fresh = []
        with self.lock:
            for found in report.diagnoses:
                if self._is_news(found, step):
                    self._announced[found.rule, found.subject] = found, step
                    fresh.append(found)
            self.stop_reason = self.stop_reason or next(filter(self._stops, fresh), None)
        return fresh

    def tell_plugins(self, news: Iterable[Diagnosis]) -> None:
        for found in news:
            registry().call("doctor_diagnosis", context=self.context, diagnosis=found)

    def already_announced(self, diagnoses: Iterable[Diagnosis]) -> None:
        """By another process. The same finding at another step, such as a second crash, is still news."""
        self._inherited = {(found.rule, found.subject, found.step): found.severity for found in diagnoses}

    def _is_news(self, found: Diagnosis, step: int) -> bool:
        if (found.rule, found.subject) not in self._announced:
            inherited = self._inherited.get((found.rule, found.subject, found.step))
            return inherited is None or found.severity > inherited
        before, then = self._announced[found.rule, found.subject]
        if found.severity > before.severity:
            return True
        cooldown = next((each.cooldown for each in self.rules.detectors if each.rule == found.rule), None)
        if cooldown is None or found.count <= before.count:
            return False
        self._announced[found.rule, found.subject] = replace(before, count=found.count), then  # muted, not put off
        return step - then >= cooldown

    def _stops(self, found: Diagnosis) -> bool:
        severities = [severity.value for severity in Severity]
        return any(
            found.severity >= entry if entry in severities else entry == found.rule and found.severity > Severity.INFO
            for entry in self.rules.config.stop_on
        )


def _last_good_step(reason: Diagnosis, report: Report) -> int | None:
    """The earliest step that any current warning calls the last good one."""
    flagged = [reason, *(found for found in report.diagnoses if found.severity is Severity.CRITICAL)]
    return min((found.last_good_step for found in flagged if found.last_good_step is not None), default=None)
