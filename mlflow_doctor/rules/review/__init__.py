"""The rule that passes on what the reviewer of `mlflow-doctor review` suspects."""

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.rules.review.suspected_mistake import SuspectedMistake

RULES: list[type[Detector]] = [SuspectedMistake]
