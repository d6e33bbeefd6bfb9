"""Rules that judge the probe's observations of a PyTorch loop."""

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.rules.loop.dead_units import DeadUnits
from mlflow_doctor.rules.loop.double_softmax import DoubleSoftmax
from mlflow_doctor.rules.loop.evaluating_in_train_mode import EvaluatingInTrainMode
from mlflow_doctor.rules.loop.labels_all_ignored import LabelsAllIgnored
from mlflow_doctor.rules.loop.loss_shape_mismatch import LossShapeMismatch
from mlflow_doctor.rules.loop.missing_optimizer_step import MissingOptimizerStep
from mlflow_doctor.rules.loop.missing_zero_grad import MissingZeroGrad
from mlflow_doctor.rules.loop.parameters_not_in_optimizer import ParametersNotInOptimizer
from mlflow_doctor.rules.loop.parameters_not_updated import ParametersNotUpdated
from mlflow_doctor.rules.loop.ranks_share_data import RanksShareData
from mlflow_doctor.rules.loop.repeated_batch import RepeatedBatch
from mlflow_doctor.rules.loop.replicas_diverged import ReplicasDiverged
from mlflow_doctor.rules.loop.scheduler_not_stepped import SchedulerNotStepped
from mlflow_doctor.rules.loop.training_in_eval_mode import TrainingInEvalMode
from mlflow_doctor.rules.loop.unnormalized_inputs import UnnormalizedInputs

RULES: list[type[Detector]] = [
    MissingZeroGrad,
    MissingOptimizerStep,
    ParametersNotUpdated,
    ParametersNotInOptimizer,
    TrainingInEvalMode,
    EvaluatingInTrainMode,
    DoubleSoftmax,
    LossShapeMismatch,
    LabelsAllIgnored,
    RepeatedBatch,
    SchedulerNotStepped,
    UnnormalizedInputs,
    DeadUnits,
    ReplicasDiverged,
    RanksShareData,
]
