"""Tells evaluation from training, by the switches of gradients and by calls of `eval`."""

from __future__ import annotations

import time

import torch
from torch import nn

from mlflow_doctor.collect.torch import events
from mlflow_doctor.collect.torch.compat import is_capturing, is_in_backward
from mlflow_doctor.collect.torch.recording.loop import RecordedLoop
from mlflow_doctor.core.evidence.time import EVALUATION, OTHER

GRADIENT_SWITCHES = frozenset({"grad_mode_set", "grad_mode_left", "inference_entered", "inference_left"})
_TRACED_AN_EVALUATION = 4
_TRACED_IN_ALL = 8
"""The batches whose forward pass is traced, in one evaluation and in the whole run."""


class EvaluationCalls:
    """Handles the switches of gradients, and `eval`."""

    def __init__(self, loop: RecordedLoop) -> None:
        self._loop = loop
        self._traced_after: list[int] = []
        """The number of backward passes before each batch that was traced."""

    def grad_mode_set(self, switch: torch.set_grad_enabled, /, mode: object = None) -> None:
        self._switch(bool(mode))

    def grad_mode_left(self, switch: torch.set_grad_enabled, /, *exception: object) -> None:
        self._switch(switch.prev)

    def inference_entered(self, switch: torch.inference_mode, /) -> None:
        if switch.mode:
            self._switch(False)

    def inference_left(self, switch: torch.inference_mode, /, *exception: object) -> None:
        if switch.mode:
            self._switch(True)

    def eval_called(self, module: nn.Module, /) -> None:
        if self._loop.is_evaluating and not self._loop.is_grad_enabled:
            self._loop.timer.begin(EVALUATION)
        self._loop.emit(events.EvalModeSet(module))

    def begin(self, held_out: bool) -> None:
        loop = self._loop
        loop.is_evaluating = True
        loop.evaluated_until = time.time()
        if self._may_trace() and (held_out or self._has_model_in_eval_mode()):
            self._traced_after.append(loop.backwards)
            loop.trace_forward()
        loop.emit(events.EvaluationStarted(held_out))

    def end(self) -> None:
        self._loop.is_evaluating = False
        self._loop.evaluated_until = time.time()
        self._loop.emit(events.EvaluationEnded())

    def _switch(self, turns_on: bool) -> None:
        loop = self._loop
        if turns_on == loop.is_grad_enabled:
            return
        if is_in_backward() or is_capturing():
            loop.is_evaluating = False
        elif not turns_on:
            self.begin(held_out=False)
            if self._has_model_in_eval_mode():  # Otherwise it may be a teacher's pass, which is part of forward.
                loop.timer.begin(EVALUATION)
        elif loop.is_evaluating:
            if loop.timer.phase == EVALUATION:
                loop.timer.begin(OTHER)
            self.end()

    def _may_trace(self) -> bool:
        if len(self._traced_after) >= _TRACED_IN_ALL or self._loop.forward_tracer.is_wanted:
            return False
        return self._traced_after.count(self._loop.backwards) < _TRACED_AN_EVALUATION

    def _has_model_in_eval_mode(self) -> bool:
        return not all(model.is_training() for model in self._loop.trained_models())
