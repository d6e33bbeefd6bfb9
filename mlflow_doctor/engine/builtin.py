"""Our own rules, loop observers, log readers and report sections, as a plugin like any other."""

from collections.abc import Iterator
from pathlib import Path

from mlflow_doctor import rules
from mlflow_doctor.collect.torch.observer import LoopObserver
from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.log import Log
from mlflow_doctor.core.report import Report
from mlflow_doctor.core.section import Section
from mlflow_doctor.core.threads import import_aside
from mlflow_doctor.hookspecs import hookimpl
from mlflow_doctor.render.sections import built_in_sections


@hookimpl
def doctor_detectors() -> list[type[Detector]]:
    return [rule for family in rules.FAMILIES.values() for rule in family]


@hookimpl
def doctor_loop_observers() -> list[LoopObserver]:
    import_aside("mlflow_doctor.observers")
    from mlflow_doctor.observers import OBSERVERS

    return [observer() for observer in OBSERVERS]


@hookimpl(trylast=True)
def doctor_read_log(path: Path) -> Log:
    from mlflow_doctor.collect.logs import read_log

    return read_log(path)


@hookimpl(trylast=True)
def doctor_report_sections(report: Report) -> Iterator[Section]:
    return built_in_sections(report)
