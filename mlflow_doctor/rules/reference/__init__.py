"""Rules of the reference family."""

from mlflow_doctor.core.detector import Detector

RULES: list[type[Detector]] = []
