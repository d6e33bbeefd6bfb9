"""Tells the probe of the modules, losses and dropout of a few forward passes, but never once compiled code was seen."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from mlflow_doctor.collect.torch import call_tracer
from mlflow_doctor.collect.torch.call_tracer import CallListener, ModuleCall
from mlflow_doctor.collect.torch.losses import LOSSES

_MOST_EVENTS = 150_000
"""Of Python's calls and returns in one trace, which bounds its cost to about 50 ms."""
_DROPOUTS = frozenset({"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"})


class ForwardTracer(CallListener):
    """Passes what it hears to `tell`. Nothing here may fail, since that would raise in the user's code."""

    def __init__(self, tell: Callable[..., None]) -> None:
        self.is_wanted = False
        self.events_left = -1
        self._saw_module = False
        self._tell = tell
        self._depth = 0

    def want(self) -> None:
        self.is_wanted = True
        self.events_left = _MOST_EVENTS
        self._saw_module = False

    def resume(self) -> None:
        self.is_wanted = self.events_left >= 0
        if self.is_wanted:
            self._depth = len(call_tracer.running_modules())
            call_tracer.start_listening(self)

    def leave_for_batch(self) -> None:
        """Pause while a DataLoader works. If the forward pass has been seen already, stop."""
        call_tracer.stop_listening(self)
        if self._saw_module:
            self.stop()

    def stop(self) -> None:
        """Stop listening. From another thread, that happens at the traced thread's next call."""
        self.is_wanted = False
        self.events_left = -1
        call_tracer.stop_listening(self)

    def module_entered(self, call: ModuleCall) -> None:
        if not call.is_direct:
            self._saw_module = True
            self._depth += 1
            self._tell("module_called", call, self._depth - 1)

    def module_left(self, call: ModuleCall, result: object) -> None:
        if not call.is_direct:
            self._depth -= 1

    def function_left(self, name: str, arguments: Mapping[str, object], result: object) -> None:
        if name in LOSSES:
            self._tell("loss_computed", name, arguments, result)
        elif name in _DROPOUTS:
            for module in call_tracer.running_modules()[-1:]:
                self._tell("dropout_called", module, arguments)
