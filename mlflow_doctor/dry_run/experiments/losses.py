"""Recognises a call of one of torch's loss functions."""

from __future__ import annotations

import inspect
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from mlflow_doctor.collect.torch import losses

CLASSIFICATION = losses.functions("classes")
_BINARY = losses.functions("binary")
_NAMES = losses.functions("classes", "binary", "regression")
_BY_FUNCTION = {getattr(functional, name): name for name in _NAMES}


@dataclass
class Guesses:
    """How a classifier did on one batch."""

    loss: float
    """The plain mean over the labels, with no weights or smoothing."""
    classes: int
    labels: int
    known: int
    """How many of the labels cost less than half of what a guess does."""

    @classmethod
    def of(cls, losses: Tensor, classes: int) -> Guesses:
        """Sum up the loss of each label."""
        known = int((losses < math.log(classes) / 2).sum())
        return cls(float(losses.float().mean()), classes, losses.numel(), known)


@dataclass
class LossCall:
    """One call of a loss function, with its result."""

    function: str
    arguments: dict[str, Any]
    """The arguments by name, such as `input`, `target` and `ignore_index`."""
    result: Any

    @classmethod
    def of(cls, function: Any, args: Any, kwargs: Any, result: Any) -> LossCall | None:
        if not inspect.isfunction(function) or function not in _BY_FUNCTION:
            return None
        bound = inspect.signature(function).bind(*args, **kwargs)
        bound.apply_defaults()
        return cls(_BY_FUNCTION[function], dict(bound.arguments), result)

    @property
    def has_hard_labels(self) -> bool:
        target = self.arguments["target"]
        if self.function in CLASSIFICATION and not target.is_floating_point():
            return True
        return self.function in CLASSIFICATION + _BINARY and bool(((target == 0) | (target == 1)).all())

    @property
    def can_reach_zero(self) -> bool:
        is_regression = self.function not in CLASSIFICATION + _BINARY
        return is_regression or (self.has_hard_labels and not self.arguments.get("label_smoothing"))

    def against_chance(self) -> Guesses | None:
        """Return how well a classifier has guessed, or None if this is no loss over hard labels."""
        if not self.has_hard_labels:
            return None
        loss = getattr(functional, self.function)
        scores = self.arguments["input"].detach()
        target = self.arguments["target"]
        with torch.no_grad(), torch.autocast(scores.device.type, enabled=False):
            if self.function in _BINARY:
                return Guesses.of(loss(scores.float(), target.float(), reduction="none"), classes=2)
            ignored = self.arguments["ignore_index"]
            losses = loss(scores, target, ignore_index=ignored, reduction="none")
            if not target.is_floating_point():
                losses = losses[target != ignored]
            return Guesses.of(losses, classes=scores.shape[min(1, scores.dim() - 1)])
