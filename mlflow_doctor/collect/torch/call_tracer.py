"""Sees the calls of modules, and of torch's losses and dropout, through `sys.setprofile`, without touching the model.

This is the one tracer of a forward pass, for the probe and for dry runs. A forward hook would disturb compiled code,
would be copied and pickled with the model, and would miss a direct call of `forward`. A thread has one profile
function, so all who listen share one tracer. The user's profiler is left alone.
"""

from __future__ import annotations

import inspect
import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from types import CodeType, FrameType, FunctionType
from typing import Any

from torch import nn

from mlflow_doctor.collect.loop.values import is_a
from mlflow_doctor.collect.torch import compat

_FUNCTIONAL = vars(nn.functional)


@dataclass(eq=False)
class ModuleCall:
    """A call of a module, with the arguments that it was given."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_direct: bool = False
    """Whether `forward` was called by name, which runs no hook."""


class CallListener:
    """Hears of the calls in one thread. An exception in a method is raised in the traced code."""

    events_left = math.inf
    """After this many of Python's calls and returns, the listener is dropped. Any thread may set it to 0."""

    def module_entered(self, call: ModuleCall) -> None:
        """Hear that a module is being called."""

    def module_left(self, call: ModuleCall, result: object) -> None:
        """Hear that a call has ended, which may have begun before this listener did. After an exception, with None."""

    def function_left(self, name: str, arguments: Mapping[str, Any], result: object) -> None:
        """Hear that a function of `torch.nn.functional` has returned."""


def start_listening(listener: CallListener) -> bool:
    """Tell the listener of this thread's calls. Return False if a profiler of the user's is in the way."""
    tracer = sys.getprofile()
    if tracer is None:
        tracer = _CallTracer()
        sys.setprofile(tracer)
    if not isinstance(tracer, _CallTracer):
        return False
    if listener not in tracer.listeners:
        tracer.listeners = (*tracer.listeners, listener)
    return True


def stop_listening(listener: CallListener) -> None:
    tracer = sys.getprofile()
    if isinstance(tracer, _CallTracer):
        tracer.listeners = tuple(other for other in tracer.listeners if other is not listener)
        if not tracer.listeners:
            sys.setprofile(None)


def running_modules() -> list[nn.Module]:
    """Return the modules that this thread is calling, the outermost first."""
    module_call = compat.module_call()
    running = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code is module_call:
            running.append(_first_argument(frame))
        frame = frame.f_back
    return running[::-1]


class _CallTracer:
    """The profile function."""

    def __init__(self) -> None:
        self.listeners: tuple[CallListener, ...] = ()
        self._module_call = compat.module_call()
        self._set_compiler = compat.set_frame_compiler  # We may still be called when Python has cleared our globals.
        self._running: list[tuple[FrameType, ModuleCall]] = []

    def __call__(self, frame: FrameType, event: str, result: object) -> None:
        compiler = self._set_compiler(None)  # Inside compiled code, Dynamo would compile what we call.
        try:
            self._hear(frame, event, result)
        finally:
            self._set_compiler(compiler)

    def _hear(self, frame: FrameType, event: str, result: object) -> None:
        for listener in self.listeners:
            listener.events_left -= 1
            if listener.events_left < 0:
                stop_listening(listener)

        if event == "call":
            call = self._module_call_in(frame)
            if call is not None:
                self._running.append((frame, call))
                for listener in self.listeners:
                    listener.module_entered(call)
        elif event != "return":
            return
        elif self._running and self._running[-1][0] is frame:
            _, call = self._running.pop()
            for listener in self.listeners:
                listener.module_left(call, result)
        elif frame.f_globals is _FUNCTIONAL and result is not None:
            for listener in self.listeners:
                listener.function_left(frame.f_code.co_name, frame.f_locals, result)

    def _module_call_in(self, frame: FrameType) -> ModuleCall | None:
        code = frame.f_code
        if code is self._module_call:
            return _call_in(frame, is_direct=False)
        if code.co_name != "forward" or not code.co_argcount or self._is_own_forward(frame):
            return None
        module = _first_argument(frame)
        if not is_a(module, nn.Module) or not _is_forward_of(module, code):
            return None
        return _call_in(frame, is_direct=True)

    def _is_own_forward(self, frame: FrameType) -> bool:
        """Return whether the running module's call has reached its `forward`.

        The usual case is told without reading the frame's variables, which would keep a copy of them alive.
        """
        if not self._running:
            return False
        module_frame, call = self._running[-1]
        return frame.f_back is module_frame or _first_argument(frame) is call.module


compat.skip_compiling(_CallTracer.__call__.__code__)


def _is_forward_of(module: nn.Module, code: CodeType) -> bool:
    """Return whether the code is a `forward` of the module. A script may have its own `forward(model, batch)`."""
    for owner in type(module).__mro__:
        function = vars(owner).get("forward")
        if type(function) is FunctionType and getattr(inspect.unwrap(function), "__code__", None) is code:
            return True
    return False


def _first_argument(frame: FrameType) -> Any:
    return frame.f_locals.get(frame.f_code.co_varnames[0])


def _call_in(frame: FrameType, is_direct: bool) -> ModuleCall:
    """Return the call that a frame of a module's method has just begun."""
    names, rest_name, keywords_name, values = inspect.getargvalues(frame)
    positional = frame.f_code.co_argcount
    args = (*(values[name] for name in names[1:positional]), *values.get(rest_name or "", ()))
    kwargs = {name: values[name] for name in names[positional:]}
    kwargs.update(values.get(keywords_name or "", {}))
    return ModuleCall(values[names[0]], args, kwargs, is_direct)
