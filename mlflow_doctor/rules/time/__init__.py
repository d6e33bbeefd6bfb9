"""Rules that judge where a loop's time goes, and why it has stopped."""

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.rules.time.hung import Hung
from mlflow_doctor.rules.time.input_bound import InputBound
from mlflow_doctor.rules.time.logging_bound import LoggingBound
from mlflow_doctor.rules.time.ranks_out_of_step import RanksOutOfStep
from mlflow_doctor.rules.time.recompiling import Recompiling
from mlflow_doctor.rules.time.straggler import Straggler

RULES: list[type[Detector]] = [InputBound, LoggingBound, Recompiling, Straggler, RanksOutOfStep, Hung]
