"""Passes on what the tracer sees of a forward pass."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor, nn

from mlflow_doctor.collect.torch import events
from mlflow_doctor.collect.torch.call_tracer import ModuleCall
from mlflow_doctor.collect.torch.compat import is_capturing, is_in_training
from mlflow_doctor.collect.torch.recording.loop import RecordedLoop
from mlflow_doctor.collect.torch.recording.survey import note_functional_dropout


class ForwardCalls:
    """Handles the calls of modules, dropout and losses."""

    def __init__(self, loop: RecordedLoop) -> None:
        self._loop = loop

    def module_called(self, call: ModuleCall, depth: int) -> None:
        loop = self._loop
        if loop.inside_compiled:
            loop.saw_compiled = True
        if loop.inside_compiled or is_capturing():
            loop.forward_tracer.stop()
            return
        if loop.is_grad_enabled and not depth:
            loop.forward_lines.note_model()
        loop.emit(events.ModuleCalled(call.module, call.args, call.kwargs, depth, loop.is_grad_enabled))

    def dropout_called(self, module: nn.Module, arguments: Mapping[str, object]) -> None:
        rate = arguments["p"]
        if type(rate) is not float or rate <= 0:
            return
        is_active = arguments["training"] is True
        for model in self._loop.models():
            note_functional_dropout(model, module, follows_mode=is_in_training(module) == is_active)
        self._loop.emit(events.DropoutCalled(module, is_active))

    def loss_computed(self, function: str, arguments: Mapping[str, object], result: Tensor) -> None:
        loop = self._loop
        if loop.inside_compiled or is_capturing():
            return
        if loop.is_grad_enabled:
            loop.forward_lines.note_loss(function)
        loop.emit(events.LossComputed(function, dict(arguments), result, loop.is_grad_enabled))
