"""Rules that judge two runs which should be equal: those of `mlflow-doctor diff` and of `check --resume`."""

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.rules.differences.resume_differs import ResumeDiffers
from mlflow_doctor.rules.differences.run_not_repeatable import RunNotRepeatable
from mlflow_doctor.rules.differences.runs_differ import RunsDiffer

RULES: list[type[Detector]] = [RunsDiffer, RunNotRepeatable, ResumeDiffers]
