"""What kind of training this is, from its params, its metric names and its learning rate."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from mlflow_doctor.analysis.curves import objective
from mlflow_doctor.core.curves import ADVERSARIES
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.updates import OptimizerSteps, ParameterGroup, Update
from mlflow_doctor.core.roles import words_of
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.series import Series
from mlflow_doctor.core.summary import Summary

_DIFFUSION_PARAMS = ("num_train_timesteps", "timesteps", "diffusion_steps", "prediction_type", "beta_schedule")
_PRETRAINED_PARAMS = (
    "_name_or_path", "model_name_or_path", "pretrained_model_name_or_path", "pretrained", "lora_r", "lora_rank",
    "peft_type", "resume_from_checkpoint", "resume", "resume_from", "ckpt_path", "init_checkpoint", "base_model",
)  # fmt: skip
_RATE_PARAMS = ("learning_rate", "lr", "lr0", "max_lr", "base_lr", "optimizer_learning_rate", "opt_learning_rate")
_TRAINED_NAME = re.compile(r"\b(fine ?tun(e|ed|ing)|q?lora|sft|resum(e|ed)|continued|warm ?start)\b")
_USUAL_CLASS_COUNTS = (*range(2, 21), 25, 26, 30, 32, 40, 50, 64, 100, 101, 128, 200, 256, 1000)
"""Small numbers, round ones, and those of well-known datasets."""
_CLASS_COUNT_TOLERANCE = 0.012
"""With the number of classes unknown, a loss must be this close to the logarithm of one of those."""
_GUESS_NOISE = 0.02
"""It must also vary by less than this share, since a blind guess scores much the same on every batch."""
_CHANCE_TOLERANCE = 0.03
"""With the number known, this share of its logarithm is close enough."""
_CONSTANT_NOISE = 1e-4
"""A loss with less noise than this does not move at all."""
_POINTS_BEFORE_RESTART, _POINTS_AFTER_RESTART = 10, 5
"""A warm restart is looked for among these points of the rate around a step."""
_RESTART_RISE, _RESTART_OVERSHOOT = 2, 1.5
"""At a restart the rate at least doubles, and stays within this factor of its earlier peak."""
_LATE_START_INTERVALS, _LATE_START_SHARE = 10, 1 / 5
"""A run was resumed if its first step lies this many logging intervals, and this share of its length, from 0."""
_LATE_EPOCH, _LATE_EPOCH_INTERVALS = 2, 3
"""The same goes for its first epoch."""
_FIRST_POINTS = 3
"""The first loss is the median of this many."""
_TRAINED_SHARE, _TRAINED_SHARE_IF_ACCURATE = 0.5, 0.75
"""No untrained model has a loss below this share of a blind guess's. A good accuracy is a second sign."""
_GOOD_ACCURACY, _GOOD_PERCENT = 0.5, 50
"""This beats a blind guess among any number of balanced classes."""
_LATE_RISE_INTERVALS = 10
"""A last rise of the rate that comes this many intervals after the others is no part of the warm-up."""
_BOOSTING_METRIC = re.compile(r"\w+-(m?logloss|rmse|mae|l[12]|auc|aucpr|m?error|(binary|multi)_\w+)")


class Framework(Enum):
    BOOSTING = auto()
    KERAS = auto()
    TRAINER = auto()
    OTHER = auto()
    """Perhaps a loop of the user's own."""


@dataclass(frozen=True)
class Setup:
    framework: Framework
    optimizer: str
    """In lower case. Empty if it is unknown."""
    meaningless_level: str | None
    """Why the level of the loss says nothing of progress, if that is so."""
    is_policy: bool
    is_preference: bool
    """DPO and its kin."""
    starts_trained: bool
    """A fine-tune, a resumed run, one stage of several or a diffusion model: these may begin at their floor."""
    warm_until: float
    """The step at which warm-up ends, which is infinite if it is still going on for all we know."""
    planned_steps: float | None
    lr: Series
    """Of several learning rates, the one that gets highest."""
    peak_lr: float | None
    clips_at: float | None
    fp16: bool
    choices: float | None
    """The number of classes, or the size of the vocabulary."""

    def require_meaningful_level(self) -> None:
        if self.meaningless_level:
            raise NotChecked(self.meaningless_level)

    def restarted_at(self, step: float) -> bool:
        """Whether the learning rate went back up, to no more than it had been before, around this step."""
        earlier = self.lr.between(-math.inf, step)
        first = max(0, len(earlier) - _POINTS_BEFORE_RESTART)
        around = self.lr[first : len(earlier) + _POINTS_AFTER_RESTART].values
        if len(earlier) < _POINTS_AFTER_RESTART or len(around) < 2:
            return False
        lowest = int(around.argmin())
        peak_before = self.lr.values[: first + lowest + 1].max()
        return bool(_RESTART_RISE * around[lowest] < around[lowest:].max() <= _RESTART_OVERSHOOT * peak_before)

    def at_chance(self, level: float, scatter: float) -> int | None:
        """The number of classes among which a loss at this level is a blind guess, if it looks like one."""
        if self.is_preference and scatter > _CONSTANT_NOISE:  # DPO begins at ln 2 by design, and leaves it slowly
            return None
        if self.choices and abs(level / math.log(self.choices) - 1) < _CHANCE_TOLERANCE:
            return int(self.choices)
        if scatter > _GUESS_NOISE:
            return None
        near = (count for count in _USUAL_CLASS_COUNTS if abs(level - math.log(count)) < _CLASS_COUNT_TOLERANCE)
        return next(near, None)


def setup(run: Run) -> Setup:
    loss = run.series("loss")
    rates = [series.finite() for series in run.all_series("lr")]
    lr = max(rates, key=lambda series: series.values.max(initial=0), default=run.series("lr"))
    planned = planned_steps(run)
    choices = run.number("num_classes", "n_classes", "num_class", "num_labels", "vocab_size")
    is_preference = objective.is_preference_tuning(run)
    is_policy = not is_preference and objective.is_reinforcement_learning(run)
    meaningless_level = None
    if is_policy:
        meaningless_level = "the level of a policy-gradient loss says nothing of progress"
    elif run.curves.part(loss) & ADVERSARIES:
        meaningless_level = "the level of an adversarial loss says nothing of progress"
    return Setup(
        framework=_framework(run),
        optimizer=_optimizer(run, lr),
        meaningless_level=meaningless_level,
        is_policy=is_policy,
        is_preference=is_preference,
        starts_trained=is_preference or _starts_trained(run, loss) or _scores_well_at_first(run, loss, choices),
        warm_until=_warm_until(run, lr, planned or 0),
        planned_steps=planned,
        lr=lr,
        peak_lr=float(lr.values.max()) if lr else run.number(*_RATE_PARAMS),
        clips_at=max(run.number("max_grad_norm", "gradient_clip_val", "clip_grad", "grad_clip") or 0, 0) or None,
        fp16=run.flag("fp16", "amp", "use_amp")
        or (run.param("precision", "mixed_precision") or "").startswith(("16", "fp16")),
        choices=choices if choices and choices >= 2 else None,
    )


def _framework(run: Run) -> Framework:
    if run.param("num_boost_round", "n_estimators") or any(map(_BOOSTING_METRIC.fullmatch, run.metrics)):
        return Framework.BOOSTING
    if run.param("optimizer_learning_rate", "opt_learning_rate"):
        return Framework.KERAS
    return Framework.TRAINER if run.param("per_device_train_batch_size") else Framework.OTHER


def _optimizer(run: Run, lr: Series) -> str:
    seen = [each.name for each in run.evidence.all(OptimizerSteps)]
    named = run.param("optimizer_name", "opt_name", "optimizer", "optim", "opt")
    return (seen[0] if seen else named or lr.name.partition("lr-")[2]).lower()


def weights_change(run: Run) -> bool | None:
    """Whether the probe saw a step change a weight. None if it could not tell."""
    groups = [each for each in run.evidence.all(ParameterGroup) if each.state is not Update.UNKNOWN]
    return any(each.ever_updated or each.state is Update.MOVED_ELSEWHERE for each in groups) if groups else None


def planned_steps(run: Run) -> float | None:
    """The step at which training is meant to end, if the params tell."""
    for name in ("max_steps", "total_steps", "num_training_steps", "max_iters"):
        if (steps := run.number(name) or 0) > 0:  # the Trainer logs -1 when it trains by epochs
            return steps
    epochs, epoch = run.number("num_train_epochs"), run.series("epoch").finite()
    # The Trainer logs the epoch as a fraction that grows with the step. Whole numbers are too coarse to go by.
    if epochs and epoch and (epoch.values % 1).any() and epoch.values[-1] > 0 < epoch.steps[-1]:
        return float(round(epochs * epoch.steps[-1] / epoch.values[-1]))
    return None


def _starts_trained(run: Run, loss: Series) -> bool:
    if any((run.param(name) or "false").lower() not in ("false", "0") for name in _PRETRAINED_PARAMS):
        return True
    if run.param(*_DIFFUSION_PARAMS) or run.curves.is_part:
        return True
    if _TRAINED_NAME.search(" ".join(words_of(run.name))):
        return True
    if any(
        words_of(name) in (("epoch",), ("train", "epoch")) and _begins_late(each) for name, each in run.metrics.items()
    ):
        return True
    if len(loss) < 2:
        return False
    first, span = int(loss.steps[0]), int(loss.steps[-1] - loss.steps[0])
    return first > max(_LATE_START_INTERVALS * span / (len(loss) - 1), span * _LATE_START_SHARE)


def _begins_late(epoch: Summary) -> bool:
    return epoch.min > max(_LATE_EPOCH, _LATE_EPOCH_INTERVALS * (epoch.max - epoch.min) / max(1, epoch.count - 1))


def _scores_well_at_first(run: Run, loss: Series, choices: float | None) -> bool:
    """An untrained classifier or language model does no better than a blind guess."""
    first = loss.head(_FIRST_POINTS).median()
    if choices and choices >= 2 and 0 < first < _TRAINED_SHARE * math.log(choices):
        return True
    # An accuracy that never changes is that of always naming the largest class.
    accuracies = (each for name, each in run.metrics.items() if {"acc", "accuracy"} & set(words_of(name)))
    is_accurate = any(
        each.min < each.max and each.min > (_GOOD_PERCENT if each.max > 1 else _GOOD_ACCURACY) for each in accuracies
    )
    return is_accurate and 0 < first < _TRAINED_SHARE_IF_ACCURATE * math.log(choices if choices and choices >= 2 else 2)


def _warm_until(run: Run, lr: Series, planned: float) -> float:
    declared = run.number("warmup_steps", "num_warmup_steps", "warmup_iters", "lr_warmup_steps") or 0
    if declared < 1:  # the Trainer reads a fraction as a share of all steps
        declared = (declared or run.number("warmup_ratio") or 0) * planned
    if len(lr) < 2:
        return declared
    changes = lr.values[1:] - lr.values[:-1]
    falls = changes < 0
    rises = np.flatnonzero(changes[: falls.argmax() if falls.any() else None] > 0)
    if not len(rises) or (len(rises) == 1 and rises[0] > 2):  # one late rise is a jump, not a warm-up
        return declared
    if len(rises) > 2 and rises[-1] - rises[-2] > _LATE_RISE_INTERVALS * (rises[1] - rises[0]):
        rises = rises[:-1]
    if rises[-1] == len(changes) - 1 and not run.finished:
        return declared if declared >= lr.steps[-1] else math.inf
    return max(declared, float(lr.steps[rises[-1] + 1]))
