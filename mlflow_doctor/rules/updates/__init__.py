"""Rules that judge the model, its saved state, and how it is updated."""

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.rules.updates.accumulation_not_averaged import AccumulationNotAveraged
from mlflow_doctor.rules.updates.clipping_misplaced import ClippingMisplaced
from mlflow_doctor.rules.updates.graph_retained import GraphRetained
from mlflow_doctor.rules.updates.precision_overflow import PrecisionOverflow
from mlflow_doctor.rules.updates.softmax_wrong_dimension import SoftmaxWrongDimension
from mlflow_doctor.rules.updates.state_not_restored import StateNotRestored
from mlflow_doctor.rules.updates.weights_not_loaded import WeightsNotLoaded

RULES: list[type[Detector]] = [
    WeightsNotLoaded,
    StateNotRestored,
    SoftmaxWrongDimension,
    ClippingMisplaced,
    AccumulationNotAveraged,
    PrecisionOverflow,
    GraphRetained,
]
