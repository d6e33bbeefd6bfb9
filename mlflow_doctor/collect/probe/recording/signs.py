"""Signs of the loop's state that are cheap and need no device. One never seen before starts a run of samples."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any

from torch import Tensor

from mlflow_doctor.collect.probe.modules.cast import Cast
from mlflow_doctor.collect.probe.modules.models import Parameter
from mlflow_doctor.collect.probe.tensors import Mark
from mlflow_doctor.collect.probe.updates.optimizers import Optimizer

_LOSS_JUMP = 10


def loss_size(loss: Any) -> float | None:
    """None where there would be a device to wait for."""
    return abs(loss.tolist()) if type(loss) is Tensor and loss.is_cpu and not loss.ndim else None


class Signs:
    def __init__(self, cast: Cast) -> None:
        self._cast = cast
        self._usual_loss = math.inf
        self._glance: tuple[Parameter, Mark] | None = None

    @property
    def highest_usual_loss(self) -> float:
        return _LOSS_JUMP * self._usual_loss

    def of_backward(self, size: float | None) -> Hashable:
        """Read on every backward: each model's mode, and the size of the loss."""
        loss = "usual"
        if size is not None and (not 0 < size <= self.highest_usual_loss or size == math.inf):
            loss = "zero" if size == 0 else "jump" if size < math.inf else "non-finite"
        return loss, *[getattr(model.root(), "training", None) for model in self._cast.models]

    def get_used_to(self, size: float | None) -> None:
        if size is not None and size < math.inf:
            usual = self._usual_loss
            self._usual_loss = size if usual == math.inf else 0.9 * usual + 0.1 * size

    def begin_glance(self, optimizer: Optimizer) -> Hashable:
        """After a step: whether it has a rate, and which of a few parameters have gradients."""
        witnesses = optimizer.witnesses
        gradients = [each.gradient() for each in witnesses]
        if witnesses and gradients[-1] is not None:
            self._glance = witnesses[-1], Mark(gradients[-1])
        rate = optimizer.groups()[0].get("lr")
        return optimizer.subject, type(rate) is not float or rate > 0, *[each is None for each in gradients]

    def end_glance(self) -> Hashable | None:
        """At the backward after it: whether a gradient has been cleared since, and the modes of a few layers."""
        if self._glance is None:
            return None
        (record, mark), self._glance = self._glance, None
        return mark.is_untouched(record.gradient()), *[each.mode_sign() for each in self._cast.models]

    def abandon_glance(self) -> None:
        self._glance = None
