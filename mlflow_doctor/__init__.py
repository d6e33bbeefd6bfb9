"""Diagnoses for training runs. Installed beside MLflow, it checks every run with no code change.

`import mlflow` imports this module, so it must stay instant and must never import mlflow itself.
Each public name is therefore loaded on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mlflow_doctor.core.version import __version__ as __version__

_HOMES = {
    "Collector": "core.collector",
    "Config": "core.config",
    "ConsoleReporter": "render.console",
    "Detector": "core.detector",
    "Diagnosis": "core.diagnosis",
    "Doctor": "doctor",
    "DoctorError": "core.errors",
    "Evidence": "core.diagnosis",
    "Experiment": "dry_run.experiments.experiment",
    "Log": "core.log",
    "LoopObserver": "collect.torch.observer",
    "Measurement": "core.evidence.measurement",
    "Missing": "core.evidence.measurement",
    "Inconclusive": "core.errors",
    "NotChecked": "core.errors",
    "PreflightFailed": "core.errors",
    "Report": "core.report",
    "Run": "core.run",
    "RunContext": "core.collector",
    "Section": "core.section",
    "Series": "core.series",
    "Severity": "core.diagnosis",
    "TrainingStopped": "core.errors",
    "assert_checks_out": "dry_run.check.asserting",
    "disable": "core.switch",
    "enable": "core.switch",
    "hookimpl": "hookspecs",
    "listen": "collect.torch.observer",
    "preflight": "engine.preflight",
    "report": "tracking.reports",
    "reraise_if_from_signal": "core.signals",
}
__all__ = [
    "Collector",
    "Config",
    "ConsoleReporter",
    "Detector",
    "Diagnosis",
    "Doctor",
    "DoctorError",
    "Evidence",
    "Experiment",
    "Inconclusive",
    "Log",
    "LoopObserver",
    "Measurement",
    "Missing",
    "NotChecked",
    "PreflightFailed",
    "Report",
    "Run",
    "RunContext",
    "Section",
    "Series",
    "Severity",
    "TrainingStopped",
    "assert_checks_out",
    "disable",
    "enable",
    "hookimpl",
    "listen",
    "preflight",
    "report",
    "reraise_if_from_signal",
]

if TYPE_CHECKING:
    from mlflow_doctor.collect.torch.observer import LoopObserver, listen
    from mlflow_doctor.core.collector import Collector, RunContext
    from mlflow_doctor.core.config import Config
    from mlflow_doctor.core.detector import Detector
    from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
    from mlflow_doctor.core.errors import DoctorError, Inconclusive, NotChecked, PreflightFailed, TrainingStopped
    from mlflow_doctor.core.evidence.measurement import Measurement, Missing
    from mlflow_doctor.core.log import Log
    from mlflow_doctor.core.report import Report
    from mlflow_doctor.core.run import Run
    from mlflow_doctor.core.section import Section
    from mlflow_doctor.core.series import Series
    from mlflow_doctor.core.signals import reraise_if_from_signal
    from mlflow_doctor.core.switch import disable, enable
    from mlflow_doctor.doctor import Doctor
    from mlflow_doctor.dry_run.check.asserting import assert_checks_out
    from mlflow_doctor.dry_run.experiments.experiment import Experiment
    from mlflow_doctor.engine.preflight import preflight
    from mlflow_doctor.hookspecs import hookimpl
    from mlflow_doctor.render.console import ConsoleReporter
    from mlflow_doctor.tracking.reports import report


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name[:1].isupper():  # It may name a built-in rule, such as LossSpike.
        rule = getattr(import_module(f"{__name__}.rules"), name, None)
        if isinstance(rule, type):
            return rule
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
