"""Sees the modules, losses and dropout of a forward pass through `sys.setprofile`, without touching the model.

A forward hook would disturb compiled code, and would be copied and pickled with the model. The profile function is set
only for a few passes, never over a profiler of the user's, and never once compiled code has been seen.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from itertools import islice
from types import CodeType, FrameType
from typing import Any

import torch

from mlflow_doctor.collect.torch import compat
from mlflow_doctor.collect.torch.wrappers import never_compiled, tell

_MOST_EVENTS = 150_000
"""Of Python's calls and returns in one trace, which bounds its cost to about 50 ms."""


def _functions(*endings: str) -> frozenset[CodeType]:
    found = [inspect.unwrap(each) for name, each in vars(torch.nn.functional).items() if name.endswith(endings)]
    return frozenset(each.__code__ for each in found if inspect.isfunction(each))


class ForwardTracer:
    def __init__(self) -> None:
        self.is_wanted = False
        self.saw_module = False
        self._events_left = self._depth = 0
        self._losses = _functions("_loss", "cross_entropy", "_with_logits", "kl_div")
        self._dropouts = _functions("dropout", "dropout1d", "dropout2d", "dropout3d")
        self._module_call: CodeType | None = None
        self._callback = never_compiled(self._profile, with_callees=True)

    def want(self) -> None:
        self.is_wanted, self.saw_module, self._events_left = True, False, _MOST_EVENTS

    def resume(self) -> None:
        if self.is_wanted and sys.getprofile() is None:
            self._module_call = compat.module_call()
            self._depth = len(list(self._modules_running(sys._getframe())))
            sys.setprofile(self._callback)

    def pause(self) -> None:
        if sys.getprofile() is self._callback:
            sys.setprofile(None)

    def stop(self) -> None:
        """From another thread this cannot remove the profile function, which then removes itself."""
        self.is_wanted, self._events_left = False, 0
        self.pause()

    def _modules_running(self, frame: FrameType | None) -> Iterator[FrameType]:
        while frame is not None:
            if frame.f_code is self._module_call:
                yield frame
            frame = frame.f_back

    def _profile(self, frame: FrameType, event: str, result: Any) -> None:
        """An exception here would be raised in the user's code, so all that can fail is left to `tell`."""
        self._events_left -= 1
        if self._events_left < 0:
            self.stop()
        elif event == "call":
            if frame.f_code is self._module_call:
                self.saw_module, self._depth = True, self._depth + 1
                tell("module_called", frame.f_locals, self._depth - 1)
            elif frame.f_globals is _FUNCTIONAL and frame.f_code in self._dropouts:
                for caller in islice(self._modules_running(frame), 1):
                    tell("dropout_called", caller.f_locals, frame.f_locals)
        elif event == "return":
            if frame.f_code is self._module_call:
                self._depth -= 1
            elif frame.f_globals is _FUNCTIONAL and result is not None and frame.f_code in self._losses:
                tell("loss_computed", frame.f_code.co_name, frame.f_locals, result)


_FUNCTIONAL = vars(torch.nn.functional)
