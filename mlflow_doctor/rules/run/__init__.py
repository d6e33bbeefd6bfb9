"""Rules about the run as a process: how it ended, and whether it still lives."""

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.rules.run.crashed import Crashed
from mlflow_doctor.rules.run.stalled import Stalled

RULES: list[type[Detector]] = [Crashed, Stalled]
