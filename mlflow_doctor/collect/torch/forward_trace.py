"""Tells the probe of the modules, losses and dropout of a few forward passes, but never once compiled code was seen."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mlflow_doctor.collect.torch import call_tracer
from mlflow_doctor.collect.torch.call_tracer import CallListener, ModuleCall
from mlflow_doctor.collect.torch.wrappers import tell

_MOST_EVENTS = 150_000
"""Of Python's calls and returns in one trace, which bounds its cost to about 50 ms."""
_LOSSES = ("_loss", "cross_entropy", "_with_logits", "kl_div")
_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d")


class ForwardTracer(CallListener):
    """An exception here would be raised in the user's code, so all that can fail is left to `tell`."""

    def __init__(self) -> None:
        self.events_left = -1
        self.saw_module = False
        self._depth = 0

    @property
    def is_wanted(self) -> bool:
        return self.events_left >= 0

    def want(self) -> None:
        self.events_left = _MOST_EVENTS
        self.saw_module = False

    def resume(self) -> None:
        if self.is_wanted:
            self._depth = len(call_tracer.running_modules())
            call_tracer.start_listening(self)

    def pause(self) -> None:
        call_tracer.stop_listening(self)

    def stop(self) -> None:
        """Stop listening. From another thread, that happens at the traced thread's next call."""
        self.events_left = -1
        self.pause()

    def module_entered(self, call: ModuleCall) -> None:
        if not call.is_direct:
            self.saw_module = True
            self._depth += 1
            tell("module_called", call, self._depth - 1)

    def module_left(self, call: ModuleCall, result: Any) -> None:
        if not call.is_direct:
            self._depth -= 1

    def function_left(self, name: str, arguments: Mapping[str, Any], result: Any) -> None:
        if name.endswith(_LOSSES):
            tell("loss_computed", name, arguments, result)
        elif name.endswith(_DROPOUTS):
            for module in call_tracer.running_modules()[-1:]:
                tell("dropout_called", module, arguments)
