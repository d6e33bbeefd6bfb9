"""Whether the loss is that of reinforcement learning or of preference tuning. No single word in a name decides it."""

from __future__ import annotations

import numpy as np

from mlflow_doctor.core.roles import is_of_validation, words_of
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.series import Series

_REWARD_WORDS = frozenset({"reward", "rewards", "rew", "return", "returns"})
_OTHER_SIGNS = (
    {"episode", "episodes", "episodic", "ep"},
    {"advantage", "advantages"},
    {"kl"},
    {"entropy", "ent"},
    {"policy"},
    {"clip", "clipfrac"},
    {"epsilon", "exploration"},
    {"q", "td", "qf1"},
    {"actor", "critic"},
    {"rollout"},
    {"completion", "completions"},
    {"explained"},
)
"""Each set holds the words for one thing that reinforcement learning logs beside its reward."""
_SIGNS_WITHOUT_REWARD = 3
"""A variational autoencoder logs two of them: a KL divergence and an entropy."""
_POLICY_LOSS_WORDS = frozenset({"policy", "pg", "td", "ppo", "actor"})
_OPENING_POINTS = 30
"""This many points show whether a loss hovers around zero."""
_FIRST_POINTS = 10
"""An ordinary loss that goes below zero, such as a likelihood, takes longer than this to get there."""
_START_ABOVE_SWINGS = 3
"""A loss that starts at this many times its later size has fallen, and does not hover."""


def is_preference_tuning(run: Run) -> bool:
    """Return whether the metrics are those of DPO or its kin, which log rewards too but have an ordinary loss."""
    names = (set(words_of(name)) for name in run.metrics)
    return any(words & {"chosen", "rejected"} and words & {"reward", "rewards", "logps", "logits"} for words in names)


def is_reinforcement_learning(run: Run) -> bool:
    """Return whether two signs agree that the loss chases a moving target, so that its level shows no progress."""
    loss = run.series("loss")
    if run.param("num_generations") or _hovers_around_zero(loss):
        return True
    names = [set(words_of(name)) for name in run.metrics if not is_of_validation(name)]
    has_reward = any(words & _REWARD_WORDS for words in names)
    signs = sum(any(words & sign for words in names) for sign in _OTHER_SIGNS)
    if has_reward and (not loss or (loss.head(_FIRST_POINTS).values <= 0).any()):
        return True
    if run.series("eval_loss"):  # A loss that can be measured on held-out data has fixed targets.
        return False
    if run.curves.part(loss) & _POLICY_LOSS_WORDS:
        return True
    if has_reward:
        return signs >= 1
    return signs >= _SIGNS_WITHOUT_REWARD


def _hovers_around_zero(loss: Series) -> bool:
    first = loss.head(_OPENING_POINTS).finite().values
    crossings = int((np.sign(first[1:]) * np.sign(first[:-1]) < 0).sum())
    if crossings < 2 or not (first[:_FIRST_POINTS] <= 0).any():
        return False
    return bool(abs(first[0]) <= _START_ABOVE_SWINGS * np.abs(first[1:]).max())
