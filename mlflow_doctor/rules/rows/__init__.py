"""Rules that judge which rows went where, and what older rules find in that evidence."""

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.rules.rows.data_shifted import DataShifted
from mlflow_doctor.rules.rows.evaluation_drops_rows import EvaluationDropsRows
from mlflow_doctor.rules.rows.preprocessing_leak import PreprocessingLeak
from mlflow_doctor.rules.rows.target_mismatch import TargetMismatch

RULES: list[type[Detector]] = [PreprocessingLeak, DataShifted, TargetMismatch, EvaluationDropsRows]
