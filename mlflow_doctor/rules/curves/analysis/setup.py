"""What kind of training this is, from its params, its metric names and its learning rate."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

import numpy as np

from mlflow_doctor.core.curves import ADVERSARIES
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.roles import words_of
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.series import Series
from mlflow_doctor.core.summary import Summary
from mlflow_doctor.rules.curves.analysis import objective

_DIFFUSION_PARAMS = ("num_train_timesteps", "timesteps", "diffusion_steps", "prediction_type", "beta_schedule")
_PRETRAINED_PARAMS = (
    "_name_or_path", "model_name_or_path", "pretrained_model_name_or_path", "pretrained", "lora_r", "lora_rank",
    "peft_type", "resume_from_checkpoint", "resume", "resume_from", "ckpt_path", "init_checkpoint", "base_model",
)  # fmt: skip
_TRAINED_NAME = re.compile(r"\b(fine ?tun(e|ed|ing)|q?lora|sft|resum(e|ed)|continued|warm ?start)\b")
_USUAL_CLASS_COUNTS = (*range(2, 21), 25, 26, 30, 32, 40, 50, 64, 100, 101, 128, 200, 256, 1000)


@dataclass(frozen=True)
class Setup:
    unmoored: str | None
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
        if self.unmoored:
            raise NotChecked(self.unmoored)

    def restarted_at(self, step: float) -> bool:
        """Whether the learning rate went back up, to no more than it had been before, around this step."""
        earlier = self.lr.between(-math.inf, step)
        around = self.lr[max(0, len(earlier) - 10) : len(earlier) + 5].values
        if len(earlier) < 5 or len(around) < 2:
            return False
        lowest = int(around.argmin())
        peak_before = self.lr.values[: max(0, len(earlier) - 10) + lowest + 1].max()
        return bool(2 * around[lowest] < around[lowest:].max() <= 1.5 * peak_before)

    def at_chance(self, level: float, scatter: float) -> int | None:
        """The number of classes among which a loss at this level is a blind guess, if it looks like one."""
        if self.is_preference and scatter > 1e-4:  # it begins at ln 2 by construction, and leaves it slowly
            return None
        if self.choices and abs(level / math.log(self.choices) - 1) < 0.03:
            return int(self.choices)
        if scatter > 0.02:  # a blind guess scores much the same on every batch
            return None
        return next((count for count in _USUAL_CLASS_COUNTS if abs(level - math.log(count)) < 0.012), None)


def setup(run: Run) -> Setup:
    loss = run.series("loss")
    rates = [series.finite() for series in run.all_series("lr")]
    lr = max(rates, key=lambda series: series.values.max(initial=0), default=run.series("lr"))
    planned = planned_steps(run)
    choices = run.number("num_classes", "n_classes", "num_labels", "vocab_size")
    is_preference = objective.is_preference_tuning(run)
    is_policy = not is_preference and objective.is_reinforcement_learning(run)
    unmoored = None
    if is_policy:
        unmoored = "the level of a policy-gradient loss says nothing of progress"
    elif run.curves.part(loss) & ADVERSARIES:
        unmoored = "the level of an adversarial loss says nothing of progress"
    return Setup(
        unmoored=unmoored,
        is_policy=is_policy,
        is_preference=is_preference,
        starts_trained=is_preference or _starts_trained(run, loss) or _scores_well_at_first(run, loss, choices),
        warm_until=_warm_until(run, lr, planned or 0),
        planned_steps=planned,
        lr=lr,
        peak_lr=float(lr.values.max()) if lr else run.number("learning_rate", "lr", "lr0", "max_lr", "base_lr"),
        clips_at=max(run.number("max_grad_norm", "gradient_clip_val", "clip_grad", "grad_clip") or 0, 0) or None,
        fp16=run.flag("fp16", "amp", "use_amp")
        or (run.param("precision", "mixed_precision") or "").startswith(("16", "fp16")),
        choices=choices if choices and choices >= 2 else None,
    )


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
    return first > max(10 * span / (len(loss) - 1), span / 5)


def _begins_late(epoch: Summary) -> bool:
    return epoch.min > max(2, 3 * (epoch.max - epoch.min) / max(1, epoch.count - 1))


def _scores_well_at_first(run: Run, loss: Series, choices: float | None) -> bool:
    """An untrained classifier or language model does no better than a blind guess."""
    first = loss.head(3).median()
    if choices and choices >= 2 and 0 < first < math.log(choices) / 2:
        return True
    # An accuracy that never changes is that of always naming the largest class.
    accuracies = (each for name, each in run.metrics.items() if {"acc", "accuracy"} & set(words_of(name)))
    is_accurate = any(each.min < each.max and each.min > (50 if each.max > 1 else 0.5) for each in accuracies)
    return is_accurate and 0 < first < 0.75 * math.log(choices if choices and choices >= 2 else 2)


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
    if len(rises) > 2 and rises[-1] - rises[-2] > 10 * (rises[1] - rises[0]):
        rises = rises[:-1]
    if rises[-1] == len(changes) - 1 and not run.finished:
        return declared if declared >= lr.steps[-1] else math.inf
    return max(declared, float(lr.steps[rises[-1] + 1]))
