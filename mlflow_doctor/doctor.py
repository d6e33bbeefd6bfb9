"""The Python API, for training loops that have no MLflow run and for log files."""

from __future__ import annotations

import contextlib
import os
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mlflow_doctor.core.config import Config
from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis
from mlflow_doctor.core.log import only_run
from mlflow_doctor.core.report import Report
from mlflow_doctor.core.values import as_number, as_step
from mlflow_doctor.engine.files import only_log_in, read_training_log, reference_collectors
from mlflow_doctor.engine.live_run import LiveRun
from mlflow_doctor.engine.probe import probe_collectors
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
        if not isinstance(config, Config):
            config = Config.load(config)
        if callable(on_diagnosis):
            on_diagnosis = [on_diagnosis]
        self._rules = RuleSet(config, detectors)
        self._listeners = list(on_diagnosis)
        self._auto_print = not any(isinstance(listener, ConsoleReporter) for listener in self._listeners)
        self._probe = probe and self._rules.config.probe
        self._begin()

    def _begin(self) -> None:
        live = self._live = LiveRun(self._rules)
        live.use_listeners(self._listeners, self._auto_print)
        live.start(reference_collectors(live.context))
        if self._probe:
            live.add_collectors(probe_collectors(live.context))
        self._release = weakref.finalize(self, live.stop_collectors)
        self._diagnoses: Sequence[Diagnosis] = ()

    @property
    def config(self) -> Config:
        """The settings in force."""
        return self._rules.config

    def live_run(self) -> LiveRun:
        """For `DoctorCallback`: this doctor's own run with its loop watched, begun afresh if the last one is over."""
        if not self._release.alive:
            self.clear()
        if self.config.probe and not self._probe:
            self._live.add_collectors(probe_collectors(self._live.context))
        return self._live

    def follow(self, live: LiveRun, use_own_rules: bool) -> None:
        """For `DoctorCallback`: show an MLflow run in place of this doctor's own, so that nothing is said twice."""
        self._release()
        self._live = live
        live.use_listeners(self._listeners, self._auto_print)
        if use_own_rules:
            live.use_rules(self._rules)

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
            if type(value) is not float:  # Convert all before recording any, so that a bad call records nothing.
                named = {name: as_number(name, value) for name, value in named.items() if value is not None}
                break
        if not self._live.record_step(step, named):
            return []
        news = self.check()
        self._live.raise_if_stop_is_due()
        return news

    @contextlib.contextmanager
    def step(self, step: Any) -> Iterator[None]:
        """Time the block, and log that as `step_time`."""
        began = time.perf_counter()
        yield
        # There is no check here, because its news would be missing from what `log` returns.
        self._live.record_step(as_step(step), {"step_time": time.perf_counter() - began})

    def load(self, path: str | os.PathLike[str]) -> Doctor:
        """Add the metrics of a log file, or of a folder that holds one run."""
        self._live.record_log(only_run(read_training_log(only_log_in(Path(path)), self._rules), path))
        self._live.describe(source=os.fspath(path))
        return self

    def check(self) -> list[Diagnosis]:
        """Judge now, as a run that goes on. Returns the diagnoses that are new or have got worse."""
        report, news = self._live.check()
        self._remember(report)
        return news

    def analyze(self) -> list[Diagnosis]:
        """Judge all that was logged or loaded as a finished run, and return every diagnosis."""
        self._live.announce(self.report())
        return self.diagnoses

    def report(self) -> Report:
        """The verdict on all that was logged or loaded, judged afresh as a finished run. Prints nothing."""
        return self._remember(self._live.report(finished=True, wait=True))

    def _remember(self, report: Report) -> Report:
        self._diagnoses = report.diagnoses  # The report is not kept, since it holds a copy of every point.
        return report

    @property
    def diagnoses(self) -> list[Diagnosis]:
        """What the latest check found."""
        return list(self._diagnoses)

    def summary(self) -> str:
        """The report as plain text."""
        return plain_summary(self.report())

    def add_detector(self, detector: type[Detector] | Detector) -> None:
        """Add a rule. Of a metric that no rule had asked for, it sees the points from now on."""
        self._rules.add(detector)
        self._live.use_rules(self._rules)

    def set_auto_print(self, enabled: bool) -> None:
        """Whether new warnings are printed to stderr."""
        self._auto_print = enabled
        self._live.use_listeners(self._listeners, enabled)

    def clear(self) -> None:
        """Forget the metrics and diagnoses, to begin another run with the same rules."""
        self._release()
        self._begin()

    def close(self) -> Report:
        """End the run: stop watching the loop, announce what is left, and return the closing report."""
        if self._release.detach():
            return self._remember(self._live.close())
        return self.report()

    def __enter__(self) -> Doctor:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _checked_names(metrics: Any) -> Mapping[str, Any]:
    if not isinstance(metrics, Mapping) or not all(isinstance(name, str) for name in metrics):
        raise TypeError("Metrics are given by name, as in log(step, loss=2.1) or log(step, {'loss': 2.1}).")
    return metrics
