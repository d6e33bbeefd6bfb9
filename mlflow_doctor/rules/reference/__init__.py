"""Rules that compare a run with runs that are known to be good."""

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.rules.reference.invariant_violated import InvariantViolated
from mlflow_doctor.rules.reference.worse_than_reference import WorseThanReference

RULES: list[type[Detector]] = [InvariantViolated, WorseThanReference]
