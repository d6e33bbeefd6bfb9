"""Asks for samples when the loop enters a state that it has not been in before. It never waits for a device."""

from __future__ import annotations

import math
import weakref
from collections.abc import Hashable
from typing import Any

from mlflow_doctor.collect.loop import events
from mlflow_doctor.collect.loop.observer import listen
from mlflow_doctor.collect.torch.loop import LightCheck, TorchObserver
from mlflow_doctor.collect.torch.models import Parameter
from mlflow_doctor.collect.torch.tensors import GradientMark

_LOSS_JUMP = 10
_MOST_STATES = 256


class Changes(TorchObserver):
    def __init__(self) -> None:
        super().__init__()
        self._states: set[Hashable] = set()
        self._usual_loss = math.inf
        self._modes: list[tuple[weakref.ref[Any], bool]] = []
        self._after_step: tuple[Parameter, GradientMark] | None = None

    def _notice(self, *state: Hashable) -> None:
        if state not in self._states and len(self._states) < _MOST_STATES:
            self._states.add(state)
            self.loop.request_samples()

    @listen(events.LossRead)
    def loss(self, event: events.LossRead) -> None:
        size, usual = abs(event.value), self._usual_loss
        if not 0 < size <= _LOSS_JUMP * usual or size == math.inf:
            self._notice("zero" if size == 0 else "jump" if size < math.inf else "non-finite")
        if size < math.inf:
            self._usual_loss = size if usual == math.inf else 0.9 * usual + 0.1 * size

    def _has_same_modes(self) -> bool:
        for root, was_training in self._modes:
            if (model := root()) is not None and model.training is not was_training:
                self.loop.dispatcher.hear_every_step(self.modes, True)
                return False
        return True

    @listen(events.BackwardStarted)
    def modes(self, event: events.BackwardStarted) -> None:
        self.loop.dispatcher.hear_every_step(self.modes, False)
        models = self.loop.registry.models
        self._modes = [(model.root, model.is_training()) for model in models]
        self._notice("modes", *[is_training for _, is_training in self._modes])
        if self._has_same_modes not in self.loop.expectations:
            self.loop.expectations.append(self._has_same_modes)
        if self._after_step is not None:
            (record, mark), self._after_step = self._after_step, None
            self._notice("layers", mark.is_untouched(record.gradient()), *[each.some_modes() for each in models])

    @listen(LightCheck, every=1)
    def gradients(self, event: LightCheck) -> None:
        known = self.loop.known(event.optimizer)
        gradients = [each.gradient() for each in known.few_parameters]
        if gradients and gradients[-1] is not None:
            self._after_step = known.few_parameters[-1], GradientMark(gradients[-1])
        self.loop.dispatcher.hear_every_step(self.modes, True)
        rate = known.groups()[0].get("lr")
        self._notice(known.subject, type(rate) is not float or rate > 0, *[each is None for each in gradients])
