"""Rules that judge the experiments of `mlflow-doctor check`."""

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.rules.experiments.cannot_fit_one_batch import CannotFitOneBatch
from mlflow_doctor.rules.experiments.checkpoint_incomplete import CheckpointIncomplete
from mlflow_doctor.rules.experiments.evaluation_not_repeatable import EvaluationNotRepeatable
from mlflow_doctor.rules.experiments.future_leak import FutureLeak
from mlflow_doctor.rules.experiments.initial_loss_off import InitialLossOff
from mlflow_doctor.rules.experiments.input_ignored import InputIgnored
from mlflow_doctor.rules.experiments.padding_changes_output import PaddingChangesOutput
from mlflow_doctor.rules.experiments.precision_loss import PrecisionLoss
from mlflow_doctor.rules.experiments.samples_mixed import SamplesMixed
from mlflow_doctor.rules.experiments.wrong_gradients import WrongGradients

RULES: list[type[Detector]] = [
    SamplesMixed,
    FutureLeak,
    PaddingChangesOutput,
    InputIgnored,
    CannotFitOneBatch,
    InitialLossOff,
    EvaluationNotRepeatable,
    CheckpointIncomplete,
    WrongGradients,
    PrecisionLoss,
]
