"""The Python API, for training loops that have no MLflow run and for log files."""

from __future__ import annotations

import contextlib
import os
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mlflow_doctor.core.collector import RunContext
from mlflow_doctor.core.config import Config
from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Severity
from mlflow_doctor.core.errors import InputError
from mlflow_doctor.core.report import Report
from mlflow_doctor.core.text import listed
from mlflow_doctor.core.values import as_number, as_step
from mlflow_doctor.engine.files import logs_in, read_training_log, reference_collectors
from mlflow_doctor.engine.monitor import Monitor
from mlflow_doctor.engine.notices import harmless
from mlflow_doctor.engine.registry import registry
from mlflow_doctor.engine.ruleset import RuleSet
from mlflow_doctor.render.console import ConsoleReporter, plain_summary


class Doctor:
    """Diagnoses one run.

    `config` is a mapping of settings, laid over those of the environment and pyproject.toml, or a whole Config.
    `detectors` replaces the set of rules. Each of `on_diagnosis` is called with every new warning or worse.
    `probe=True` also watches the PyTorch loop, until `close()` or the end of a `with` block.
    """

    def __init__(
        self,
        config: Config | Mapping[str, Any] | None = None,
        *,
        detectors: Iterable[type[Detector] | Detector] | None = None,
        on_diagnosis: Iterable[Callable[[Diagnosis], object]] | Callable[[Diagnosis], object] = (),
        probe: bool = False,
    ) -> None:
        self._rules = RuleSet(config if isinstance(config, Config) else Config.load(config), detectors)
        self._listeners = [on_diagnosis] if callable(on_diagnosis) else list(on_diagnosis)
        self._auto_print = not any(isinstance(listener, ConsoleReporter) for listener in self._listeners)
        self._probe = probe and self._rules.config.probe
        self._raises_on_stop = True
        self._begin()

    def _begin(self) -> None:
        monitor = self._monitor = Monitor(self._rules, RunContext("", self._rules.config))
        monitor.look_when_asked()
        monitor.start(reference_collectors(monitor.context))
        self._release = weakref.finalize(self, monitor.stop_collectors)
        self._diagnoses: Sequence[Diagnosis] = ()
        if self._probe:
            self._watch_loop()

    def _watch_loop(self) -> None:
        from mlflow_doctor.collect.probe import LoopCollector

        self._monitor.start([LoopCollector(self._monitor.context)], plugins=False)

    def _serve_callback(self, afresh: bool) -> None:
        """For a trainer's callback, which watches the loop and does the stopping itself. Each `fit` is one run."""
        self._raises_on_stop = False
        if afresh or not self._release.alive:
            self.clear()
        if self._rules.config.probe and not self._probe:
            self._watch_loop()

    def _share(self, monitor: Monitor) -> None:
        """Show an MLflow run's evidence. That run does the announcing, so nothing is said twice."""
        self._release()
        self._monitor = monitor

    def log(self, step: Any, metrics: Mapping[str, Any] | None = None, **named: Any) -> list[Diagnosis]:
        """Record the metrics of one step, and return the diagnoses that are new or have got worse.

        A value is a number, a tensor or array of one element, or None for "not measured".
        Raises `TrainingStopped` if a diagnosis matches the `stop_on` setting.
        """
        if metrics is not None:
            named = {**_checked_names(metrics), **named}
        if type(step) is not int or not -(2**63) <= step < 2**63:
            step = as_step(step)
        for value in named.values():
            if type(value) is not float:  # convert all before recording any, so that a bad call records nothing
                named = {name: as_number(name, value) for name, value in named.items() if value is not None}
                break
        monitor, now = self._monitor, time.time()
        history = monitor.history
        with monitor.lock:
            for name, value in named.items():
                history.append(name, step, value, now)
        if not history.due and now < monitor.look_by:
            return []
        news = self.check()
        if self._raises_on_stop:
            monitor.raise_if_doomed()
        return news

    @contextlib.contextmanager
    def step(self, step: Any) -> Iterator[None]:
        """Time the block, and log that as `step_time`."""
        began = time.perf_counter()
        yield
        with self._monitor.lock:  # no look here: its news would be missing from what `log` returns
            self._monitor.history.append("step_time", as_step(step), time.perf_counter() - began, time.time())

    def load(self, path: str | os.PathLike[str]) -> Doctor:
        """Add the metrics of a log file, or of a folder that holds one run."""
        logs = logs_in(Path(path))
        if len(logs) > 1:
            raise InputError(f"{path} holds {len(logs)} runs: {listed([str(log) for log in logs])}. Load one of them.")
        self._monitor.add_log(read_training_log(logs[0], self._rules))
        self._monitor.rename(source=os.fspath(path))
        return self

    def check(self) -> list[Diagnosis]:
        """Look now, at a run that goes on. Returns the diagnoses that are new or have got worse."""
        return self._announce(self._remember(self._monitor.look()))

    def analyze(self) -> list[Diagnosis]:
        """Judge all that was logged or loaded as a finished run, and return every diagnosis."""
        self._announce(self.report())
        return self.diagnoses

    def report(self) -> Report:
        """The verdict on all that was logged or loaded, judged afresh as a finished run. Prints nothing."""
        return self._remember(self._monitor.look(finished=True, wait=True))

    def _remember(self, report: Report) -> Report:
        self._diagnoses = report.diagnoses  # and not the report, which holds a copy of every point
        return report

    @property
    def diagnoses(self) -> list[Diagnosis]:
        """What the latest look found."""
        return list(self._diagnoses)

    def summary(self) -> str:
        """The report as plain text."""
        return plain_summary(self.report())

    def add_detector(self, detector: type[Detector] | Detector) -> None:
        """Add a rule. Of a metric that no rule had asked for, it sees the points from now on."""
        self._rules.add(detector)
        with self._monitor.lock:
            self._monitor.history.reconsider(self._rules)

    def set_auto_print(self, enabled: bool) -> None:
        """Whether new warnings are printed to stderr."""
        self._auto_print = enabled

    def clear(self) -> None:
        """Forget the metrics and diagnoses, to begin another run with the same rules."""
        self._release()
        self._begin()

    def close(self) -> Report:
        """End the run: stop watching the loop, announce what is left, and return the closing report."""
        was_open = self._release.alive
        self._release()
        report = self.report()
        if was_open:
            self._announce(report)
            registry().call("doctor_run_end", context=self._monitor.context, report=report)
        return report

    def __enter__(self) -> Doctor:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _announce(self, report: Report) -> list[Diagnosis]:
        news = self._monitor.news(report)
        for found in news:
            if found.severity >= Severity.WARNING:
                for listener in [ConsoleReporter()] * self._auto_print + self._listeners:
                    with harmless("an on_diagnosis callback"):
                        listener(found)
        self._monitor.tell_plugins(news)
        return news


def _checked_names(metrics: Any) -> Mapping[str, Any]:
    if not isinstance(metrics, Mapping) or not all(isinstance(name, str) for name in metrics):
        raise TypeError("Metrics are given by name, as in log(step, loss=2.1) or log(step, {'loss': 2.1}).")
    return metrics
