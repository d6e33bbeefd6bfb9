"""Rules about logged curves. What several of them need to know is worked out once, in `analysis.curves`."""

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.rules.curves.divergence import Divergence
from mlflow_doctor.rules.curves.gradient_explosion import GradientExplosion
from mlflow_doctor.rules.curves.gradient_noise import GradientNoise
from mlflow_doctor.rules.curves.gradient_vanishing import GradientVanishing
from mlflow_doctor.rules.curves.loss_collapse import LossCollapse
from mlflow_doctor.rules.curves.loss_spike import LossSpike
from mlflow_doctor.rules.curves.lr_anomaly import LrAnomaly
from mlflow_doctor.rules.curves.lr_too_high import LrTooHigh
from mlflow_doctor.rules.curves.lr_too_low import LrTooLow
from mlflow_doctor.rules.curves.non_finite import NonFinite
from mlflow_doctor.rules.curves.not_learning import NotLearning
from mlflow_doctor.rules.curves.overfitting import Overfitting
from mlflow_doctor.rules.curves.plateau import Plateau
from mlflow_doctor.rules.curves.policy_collapse import PolicyCollapse
from mlflow_doctor.rules.curves.reward_collapse import RewardCollapse
from mlflow_doctor.rules.curves.slow_steps import SlowSteps
from mlflow_doctor.rules.curves.split_mismatch import SplitMismatch
from mlflow_doctor.rules.curves.target_leak import TargetLeak

RULES: list[type[Detector]] = [
    NonFinite,
    Divergence,
    LossSpike,
    LossCollapse,
    NotLearning,
    Plateau,
    Overfitting,
    SplitMismatch,
    TargetLeak,
    RewardCollapse,
    PolicyCollapse,
    GradientExplosion,
    GradientVanishing,
    GradientNoise,
    LrTooHigh,
    LrTooLow,
    LrAnomaly,
    SlowSteps,
]
