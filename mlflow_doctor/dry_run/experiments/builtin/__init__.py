"""The built-in experiments, one file each."""

from mlflow_doctor.dry_run.experiments.builtin.checkpoint import ReloadCheckpoint
from mlflow_doctor.dry_run.experiments.builtin.fit import FitOneBatch
from mlflow_doctor.dry_run.experiments.builtin.future import ChangeLaterTokens
from mlflow_doctor.dry_run.experiments.builtin.initial_loss import ReadInitialLoss
from mlflow_doctor.dry_run.experiments.builtin.inputs import ChangeEachInput
from mlflow_doctor.dry_run.experiments.builtin.padding import ChangePadding
from mlflow_doctor.dry_run.experiments.builtin.repeat import RepeatEvaluation
from mlflow_doctor.dry_run.experiments.builtin.samples import ChangeOneSample

# The last two change the weights.
EXPERIMENTS = (
    ReadInitialLoss, RepeatEvaluation, ChangeLaterTokens, ChangeOneSample, ChangePadding, ChangeEachInput,
    ReloadCheckpoint, FitOneBatch,
)  # fmt: skip
