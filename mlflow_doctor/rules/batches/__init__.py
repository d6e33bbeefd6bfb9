"""Rules that judge what the model and the loss are given."""

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.rules.batches.data_not_shuffled import DataNotShuffled
from mlflow_doctor.rules.batches.end_token_not_learned import EndTokenNotLearned
from mlflow_doctor.rules.batches.labels_misaligned import LabelsMisaligned
from mlflow_doctor.rules.batches.labels_mostly_ignored import LabelsMostlyIgnored
from mlflow_doctor.rules.batches.missing_attention_mask import MissingAttentionMask
from mlflow_doctor.rules.batches.non_finite_input import NonFiniteInput
from mlflow_doctor.rules.batches.padding_in_loss import PaddingInLoss
from mlflow_doctor.rules.batches.preprocessing_mismatch import PreprocessingMismatch
from mlflow_doctor.rules.batches.training_on_validation import TrainingOnValidation

RULES: list[type[Detector]] = [
    LabelsMisaligned,
    PaddingInLoss,
    EndTokenNotLearned,
    LabelsMostlyIgnored,
    MissingAttentionMask,
    DataNotShuffled,
    PreprocessingMismatch,
    NonFiniteInput,
    TrainingOnValidation,
]
