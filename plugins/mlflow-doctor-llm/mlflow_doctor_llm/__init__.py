"""Rules for preference tuning and reinforcement learning with TRL."""

from mlflow_doctor import Detector, hookimpl
from mlflow_doctor_llm.completions_truncated import CompletionsTruncated
from mlflow_doctor_llm.dpo_rewards_falling import DpoRewardsFalling
from mlflow_doctor_llm.dpo_stuck import DpoStuck
from mlflow_doctor_llm.entropy_collapse import EntropyCollapse
from mlflow_doctor_llm.kl_runaway import KlRunaway
from mlflow_doctor_llm.no_reward_variance import NoRewardVariance

__all__ = ["CompletionsTruncated", "DpoRewardsFalling", "DpoStuck", "EntropyCollapse", "KlRunaway", "NoRewardVariance"]


@hookimpl
def doctor_detectors() -> list[type[Detector]]:
    return [DpoStuck, DpoRewardsFalling, NoRewardVariance, EntropyCollapse, KlRunaway, CompletionsTruncated]
