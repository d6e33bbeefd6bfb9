"""What kind of training this is, from its params, its metric names and its learning rate."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
from numpy.typing import NDArray

from mlflow_doctor.analysis.curves import objective
from mlflow_doctor.core.curves import ADVERSARIES
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.process import Ending
from mlflow_doctor.core.evidence.state import TrainingStart
from mlflow_doctor.core.evidence.updates import OptimizerSteps, ParameterGroup, Update
from mlflow_doctor.core.roles import words_of
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.series import Series
from mlflow_doctor.core.summary import Summary

_DIFFUSION_PARAMS = ("num_train_timesteps", "timesteps", "diffusion_steps", "prediction_type", "beta_schedule")
_PRETRAINED_PARAMS = (
    "_name_or_path",
    "model_name_or_path",
    "pretrained_model_name_or_path",
    "pretrained",
    "lora_r",
    "lora_rank",
    "peft_type",
    "resume_from_checkpoint",
    "resume",
    "resume_from",
    "ckpt_path",
    "init_checkpoint",
    "base_model",
)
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
_POINTS_BEFORE_RESTART = 10
"""A warm restart is looked for among this many points of the rate before a step."""
_POINTS_AFTER_RESTART = 5
"""It is also looked for among this many after the step."""
_RESTART_RISE = 2
"""At a restart the rate rises by more than this factor."""
_RESTART_OVERSHOOT = 1.5
"""It stays within this factor of its earlier peak."""
_LATE_START_INTERVALS = 10
"""A run was resumed if its first step lies this many logging intervals from 0."""
_LATE_START_SHARE = 1 / 5
"""That step must also lie this share of the run's length from 0."""
_LATE_EPOCH = 2
"""A run was also resumed if its first epoch is later than this."""
_LATE_EPOCH_INTERVALS = 3
"""That epoch must also lie this many logging intervals from 0."""
_FIRST_POINTS = 3
"""The first loss is the median of this many."""
_TRAINED_SHARE = 0.5
"""No untrained model has a loss below this share of a blind guess's."""
_TRAINED_SHARE_IF_ACCURATE = 0.75
"""This share will do beside a good accuracy, which is a second sign."""
_GOOD_ACCURACY = 0.5
"""A higher accuracy beats a blind guess among any number of balanced classes."""
_GOOD_PERCENT = 50
"""The same accuracy as a percentage."""
_LATE_RISE_INTERVALS = 10
"""A last rise of the rate that comes this many intervals after the others is no part of the warm-up."""
_BOOSTING_METRIC = re.compile(r"\w+-(m?logloss|rmse|mae|l[12]|auc|aucpr|m?error|ndcg\S*|map\S*|(binary|multi)_\w+)")


class Framework(Enum):
    """What runs the training loop."""

    BOOSTING = auto()
    KERAS = auto()
    TRAINER = auto()
    OTHER = auto()
    """Perhaps a loop of the user's own."""


@dataclass(frozen=True)
class Setup:
    """What is known of how a run was set up."""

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
        """Raise `NotChecked` if the level of the loss says nothing of progress."""
        if self.meaningless_level:
            raise NotChecked(self.meaningless_level)

    def restarted_at(self, step: float) -> bool:
        """Return whether the learning rate went back up, to no more than it had been before, around this step."""
        earlier = self.lr.between(-math.inf, step)
        first = max(0, len(earlier) - _POINTS_BEFORE_RESTART)
        around = self.lr[first : len(earlier) + _POINTS_AFTER_RESTART].values
        if len(earlier) < _POINTS_AFTER_RESTART or len(around) < 2:
            return False
        lowest = int(around.argmin())
        peak_before = self.lr.values[: first + lowest + 1].max()
        peak_after = around[lowest:].max()
        return bool(_RESTART_RISE * around[lowest] < peak_after <= _RESTART_OVERSHOOT * peak_before)

    def at_chance(self, level: float, scatter: float) -> int | None:
        """Return the number of classes among which a loss at this level is a blind guess, if it looks like one."""
        if self.is_preference and scatter > _CONSTANT_NOISE:  # DPO begins at ln 2 by design, and leaves it slowly.
            return None
        if self.choices and abs(level / math.log(self.choices) - 1) < _CHANCE_TOLERANCE:
            return int(self.choices)
        if scatter > _GUESS_NOISE:
            return None
        near = (count for count in _USUAL_CLASS_COUNTS if abs(level - math.log(count)) < _CLASS_COUNT_TOLERANCE)
        return next(near, None)


def setup(run: Run) -> Setup:
    """Return how the run was set up."""
    loss = run.series("loss")
    rates = [series.finite() for series in run.all_series("lr")]
    lr = max(rates, key=lambda series: series.values.max(initial=0), default=run.series("lr"))
    planned = planned_steps(run)
    choices = _choices(run)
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
        peak_lr=_peak_lr(run, lr),
        clips_at=_clips_at(run),
        fp16=_uses_fp16(run),
        choices=choices,
    )


def _choices(run: Run) -> float | None:
    choices = run.number("num_classes", "n_classes", "num_class", "num_labels", "vocab_size")
    if choices and choices >= 2:
        return choices
    return None


def _peak_lr(run: Run, lr: Series) -> float | None:
    if lr:
        return float(lr.values.max())
    return run.number(*_RATE_PARAMS)


def _clips_at(run: Run) -> float | None:
    limit = run.number("max_grad_norm", "gradient_clip_val", "clip_grad", "grad_clip")
    if limit and limit > 0:
        return limit
    return None


def _uses_fp16(run: Run) -> bool:
    if run.flag("fp16", "amp", "use_amp"):
        return True
    precision = run.param("precision", "mixed_precision") or ""
    return precision.startswith(("16", "fp16"))


def _framework(run: Run) -> Framework:
    if run.param("num_boost_round", "n_estimators") or any(map(_BOOSTING_METRIC.fullmatch, run.metrics)):
        return Framework.BOOSTING
    if run.param("optimizer_learning_rate", "opt_learning_rate"):
        return Framework.KERAS
    if run.param("per_device_train_batch_size"):
        return Framework.TRAINER
    return Framework.OTHER


def _optimizer(run: Run, lr: Series) -> str:
    seen = run.evidence.all(OptimizerSteps)
    if seen:
        return seen[0].name.lower()
    named = run.param("optimizer_name", "opt_name", "optimizer", "optim", "opt")
    if named:
        return named.lower()
    return lr.name.partition("lr-")[2].lower()


def weights_change(run: Run) -> bool | None:
    """Return whether the probe saw a step change a weight, or None if it could not tell."""
    groups = [each for each in run.evidence.all(ParameterGroup) if each.state is not Update.UNKNOWN]
    if not groups:
        return None
    return any(each.ever_updated or each.state is Update.MOVED_ELSEWHERE for each in groups)


def was_stopped(run: Run) -> bool:
    """Return whether we ended the run, as `check` does. Its steps so far then say nothing of its length."""
    ending = run.evidence.get(Ending)
    return ending is not None and ending.how == "stopped"


def planned_steps(run: Run) -> float | None:
    """Return the step at which training is meant to end, if the params tell."""
    for name in ("max_steps", "total_steps", "num_training_steps", "max_iters"):
        steps = run.number(name) or 0
        if steps > 0:  # The Trainer logs -1 when it trains by epochs.
            return steps
    epochs = run.number("num_train_epochs")
    epoch = run.series("epoch").finite()
    if not epochs or not epoch:
        return None
    # The Trainer logs the epoch as a fraction that grows with the step. Whole numbers are too coarse to go by.
    has_fractions = (epoch.values % 1).any()
    if has_fractions and epoch.values[-1] > 0 and epoch.steps[-1] > 0:
        return float(round(epochs * epoch.steps[-1] / epoch.values[-1]))
    return None


def _starts_trained(run: Run, loss: Series) -> bool:
    if any(_is_switched_on(run, name) for name in _PRETRAINED_PARAMS):
        return True
    if run.param(*_DIFFUSION_PARAMS) or run.curves.is_part:
        return True
    starts = run.evidence.all(TrainingStart)
    if starts and (starts[0].loaded_weights or starts[0].had_state or not starts[0].is_new_model):
        return True
    if _TRAINED_NAME.search(" ".join(words_of(run.name))):
        return True
    for name, summary in run.metrics.items():
        if words_of(name) in (("epoch",), ("train", "epoch")) and _epochs_begin_late(summary):
            return True
    return _steps_begin_late(loss)


def _is_switched_on(run: Run, name: str) -> bool:
    value = run.param(name) or "false"
    return value.lower() not in ("false", "0")


def _epochs_begin_late(epoch: Summary) -> bool:
    span = epoch.max - epoch.min
    return epoch.min > max(_LATE_EPOCH, _LATE_EPOCH_INTERVALS * span / max(1, epoch.count - 1))


def _steps_begin_late(loss: Series) -> bool:
    if len(loss) < 2:
        return False
    first = int(loss.steps[0])
    span = int(loss.steps[-1] - loss.steps[0])
    return first > max(_LATE_START_INTERVALS * span / (len(loss) - 1), span * _LATE_START_SHARE)


def _scores_well_at_first(run: Run, loss: Series, choices: float | None) -> bool:
    """Return whether the run began better than a blind guess, as no untrained classifier or language model does."""
    first = loss.head(_FIRST_POINTS).median()
    if choices and 0 < first < _TRAINED_SHARE * math.log(choices):
        return True
    accuracies = (each for name, each in run.metrics.items() if {"acc", "accuracy"} & set(words_of(name)))
    is_accurate = any(_was_always_good(each) for each in accuracies)
    return is_accurate and 0 < first < _TRAINED_SHARE_IF_ACCURATE * math.log(choices or 2)


def _was_always_good(accuracy: Summary) -> bool:
    good = _GOOD_PERCENT if accuracy.max > 1 else _GOOD_ACCURACY
    # An accuracy that never changes is that of always naming the largest class.
    changes = accuracy.min < accuracy.max
    return changes and accuracy.min > good


def _warm_until(run: Run, lr: Series, planned: float) -> float:
    """Return the step at which warm-up ends, by the params and by the first rise of the rate."""
    declared = run.number("warmup_steps", "num_warmup_steps", "warmup_iters", "lr_warmup_steps") or 0
    if declared < 1:  # The Trainer reads a fraction as a share of all steps.
        declared = (declared or run.number("warmup_ratio") or 0) * planned
    if len(lr) < 2:
        return declared
    rises = _warm_up_rises(lr)
    if not len(rises):
        return declared
    is_still_rising = rises[-1] == len(lr) - 2 and not run.finished
    if not is_still_rising:
        return max(declared, float(lr.steps[rises[-1] + 1]))
    if declared >= lr.steps[-1]:
        return declared
    return math.inf


def _warm_up_rises(lr: Series) -> NDArray[np.intp]:
    """Return the positions after which the rate rises as part of a warm-up, which ends with its first fall."""
    changes = lr.values[1:] - lr.values[:-1]
    falls = changes < 0
    if falls.any():
        changes = changes[: falls.argmax()]
    rises = np.flatnonzero(changes > 0)
    if len(rises) == 1 and rises[0] > 2:  # One late rise is a jump, not a warm-up.
        return np.empty(0, np.intp)
    if len(rises) > 2 and rises[-1] - rises[-2] > _LATE_RISE_INTERVALS * (rises[1] - rises[0]):
        return rises[:-1]
    return rises
