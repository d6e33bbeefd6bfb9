"""Rules that judge the counts made in a dataset."""

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.rules.data.class_imbalance import ClassImbalance
from mlflow_doctor.rules.data.conflicting_labels import ConflictingLabels
from mlflow_doctor.rules.data.duplicate_rows import DuplicateRows
from mlflow_doctor.rules.data.missing_values import MissingValues
from mlflow_doctor.rules.data.split_leakage import SplitLeakage

RULES: list[type[Detector]] = [DuplicateRows, MissingValues, ConflictingLabels, ClassImbalance, SplitLeakage]
