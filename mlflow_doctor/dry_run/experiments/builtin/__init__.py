"""The built-in experiments, one file each."""

from mlflow_doctor.dry_run.experiments.builtin.checkpoint import ReloadCheckpoint
from mlflow_doctor.dry_run.experiments.builtin.fit import FitOneBatch
from mlflow_doctor.dry_run.experiments.builtin.future import ChangeLaterTokens
from mlflow_doctor.dry_run.experiments.builtin.gradients import CheckGradients
from mlflow_doctor.dry_run.experiments.builtin.initial_loss import MeasureInitialLoss
from mlflow_doctor.dry_run.experiments.builtin.inputs import ChangeEachInput
from mlflow_doctor.dry_run.experiments.builtin.padding import ChangePadding
from mlflow_doctor.dry_run.experiments.builtin.precision import RaisePrecision
from mlflow_doctor.dry_run.experiments.builtin.repeat import RepeatEvaluation
from mlflow_doctor.dry_run.experiments.builtin.samples import ChangeOneSample

# The last takes the longest, and changes the weights.
EXPERIMENTS = (
    MeasureInitialLoss,
    RepeatEvaluation,
    ChangeLaterTokens,
    ChangeOneSample,
    ChangePadding,
    ChangeEachInput,
    ReloadCheckpoint,
    CheckGradients,
    RaisePrecision,
    FitOneBatch,
)
