"""Asks for samples when the loop enters a state that it has not been in before. It never waits for a device."""

from __future__ import annotations

import math
import weakref
from collections.abc import Hashable

from torch import nn

from mlflow_doctor import events
from mlflow_doctor.observing import (
    GradientMark,
    LoopObserver,
    ModelRecord,
    ParameterRecord,
    is_in_training,
    listen,
    spread,
)

_LOSS_JUMP = 10
_MOST_STATES = 256
_LAYERS_CHECKED = 8


class Changes(LoopObserver):
    """Follows cheap signs: the loss, the modes of models and layers, the rate, and a few gradients."""

    def __init__(self) -> None:
        self._states: set[Hashable] = set()
        self._usual_loss: float | None = None
        self._modes: list[tuple[weakref.ref[nn.Module], bool]] = []
        self._after_step: tuple[ParameterRecord, GradientMark] | None = None
        """One gradient as the latest light check found it."""

    @listen(events.LossRead)
    def loss(self, event: events.LossRead) -> None:
        size = abs(event.value)
        if not math.isfinite(size):
            self._notice("non-finite")
            return
        if size == 0:
            self._notice("zero")
        if self._usual_loss is None:
            self._usual_loss = size
        if size > _LOSS_JUMP * self._usual_loss:
            self._notice("jump")
        self._usual_loss = 0.9 * self._usual_loss + 0.1 * size

    def _may_have_changed(self) -> bool:
        if self._after_step is not None:
            return True
        for reference, was_training in self._modes:
            module = reference()
            if module is not None and is_in_training(module) is not was_training:
                return True
        return False

    @listen(events.BackwardStarted, when=_may_have_changed)
    def modes(self, event: events.BackwardStarted) -> None:
        models = self.loop.models()
        self._modes = [(model.root, model.is_training()) for model in models]
        self._notice("modes", *[model.is_training() for model in models])
        if self._after_step is not None:
            parameter, mark = self._after_step
            self._after_step = None
            self._notice("layers", mark.is_untouched(parameter.gradient()), *map(_some_modes, models))

    @listen(events.LightCheck)
    def gradients(self, event: events.LightCheck) -> None:
        optimizer = self.loop.optimizer(event.optimizer)
        gradients = [parameter.gradient() for parameter in optimizer.few_parameters]
        if gradients and gradients[-1] is not None:
            self._after_step = (optimizer.few_parameters[-1], GradientMark(gradients[-1]))
        self._notice("parameters", len(self.loop.parameters()))  # A new model, as for the next fold, adds to them.
        rate = optimizer.groups()[0].get("lr")
        has_zero_rate = type(rate) is float and rate <= 0  # A rate that is a tensor may be on a device.
        self._notice(optimizer.subject, has_zero_rate, *[gradient is None for gradient in gradients])

    def _notice(self, *state: Hashable) -> None:
        if state not in self._states and len(self._states) < _MOST_STATES:
            self._states.add(state)
            self.loop.request_samples()


def _some_modes(model: ModelRecord) -> tuple[bool | None, ...]:
    """Return the modes of the model and of a few of its layers."""
    modules = [model.root(), *(layer.module() for layer in spread(model.layers, _LAYERS_CHECKED))]
    return tuple(getattr(module, "training", None) for module in modules)
