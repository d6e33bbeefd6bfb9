"""Recognises a call of one of torch's loss functions."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from mlflow_doctor.collect.torch import losses

CLASSIFICATION = losses.functions("classes")
_BINARY = losses.functions("binary")
_NAMES = losses.functions("classes", "binary", "regression")
_BY_FUNCTION = {getattr(functional, name): name for name in _NAMES}


@dataclass
class LossCall:
    function: str
    arguments: dict[str, Any]
    """By name, such as `input`, `target` and `ignore_index`."""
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

    def against_chance(self) -> tuple[float, int, int] | None:
        """For a classifier: the plain mean loss, the number of classes, and the number of labels."""
        if not self.has_hard_labels:
            return None
        scores, target = self.arguments["input"].detach(), self.arguments["target"]
        with torch.no_grad(), torch.autocast(scores.device.type, enabled=False):
            if self.function in _BINARY:
                return float(getattr(functional, self.function)(scores.float(), target.float())), 2, target.numel()
            ignored, classes = self.arguments["ignore_index"], scores.shape[min(1, scores.dim() - 1)]
            labels = target.numel() // classes if target.is_floating_point() else int((target != ignored).sum())
            return float(getattr(functional, self.function)(scores, target, ignore_index=ignored)), classes, labels
