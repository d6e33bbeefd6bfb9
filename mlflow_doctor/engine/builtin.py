"""Our own rules and log readers, as a plugin like any other."""

from pathlib import Path

from mlflow_doctor import rules
from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.log import Log
from mlflow_doctor.hookspecs import hookimpl


@hookimpl
def doctor_detectors() -> list[type[Detector]]:
    return [rule for family in rules.FAMILIES.values() for rule in family]


@hookimpl(trylast=True)
def doctor_read_log(path: Path) -> Log:
    from mlflow_doctor.collect.logs import read_log

    return read_log(path)
