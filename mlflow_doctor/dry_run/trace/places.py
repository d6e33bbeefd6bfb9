"""Tells from the stack where in the user's code, and in which module, the script is."""

from __future__ import annotations

import inspect
import os
import sys
import traceback
from collections.abc import Callable
from types import FrameType

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from mlflow_doctor.collect.loop.location import installed_path, shown_path
from mlflow_doctor.collect.torch import compat
from mlflow_doctor.collect.torch.call_tracer import running_modules
from mlflow_doctor.core.evidence.experiments import Place

_MOST_LINES = 6
_PLUMBING = ("torch" + os.sep, "mlflow_doctor" + os.sep)
"""Every operation passes through these packages, so a line of theirs tells nothing."""


class Places:
    """Names each module by its path in the outermost module that it was seen in."""

    def __init__(self) -> None:
        self._paths = WeakIdKeyDictionary()
        self._roots = WeakIdKeyDictionary()
        """For each module that was called from outside any other, whether it has weights."""

    def here(self) -> Place:
        lines: list[str] = []
        library_line = ""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and len(lines) < _MOST_LINES:
            path = shown_path(frame.f_code.co_filename)
            if path:
                lines.append(f"{path}:{frame.f_lineno}")
            elif not lines and not library_line:
                library_path = installed_path(frame.f_code.co_filename)
                if library_path and not library_path.startswith(_PLUMBING):
                    library_line = f"{library_path}:{frame.f_lineno}"
            frame = frame.f_back

        running = running_modules()
        if not running:
            return Place(lines, library_line)
        self.learn(running[0])
        return Place(lines, library_line, self.name_of(running[-1]), is_in_model=self._roots[running[0]])

    def learn(self, root: nn.Module) -> None:
        """Name the modules and the weights of a model, unless a model that was learned before holds them."""
        if root in self._roots:
            return
        self._roots[root] = next(compat.weights_of(root), None) is not None
        for path, each in [*root.named_modules(), *root.named_parameters()]:
            names = [name for name in path.split(".") if name not in compat.WRAPPER_FIELDS]
            self._paths.setdefault(each, ".".join(names))

    def line_of(self, function: Callable[..., object]) -> str:
        """Return where a function of the user's begins, or nothing for a library's."""
        code = getattr(inspect.unwrap(function), "__code__", None)
        if code is None or not shown_path(code.co_filename):
            return ""
        return f"{shown_path(code.co_filename)}:{code.co_firstlineno}"

    def path_of(self, module_or_weight: object) -> str:
        return str(self._paths.get(module_or_weight, ""))

    def name_of(self, module: nn.Module) -> str:
        """Return a name such as "blocks.0.attn (Attention)"."""
        path = self.path_of(module)
        if path:
            return f"{path} ({type(module).__name__})"
        return type(module).__name__


def outermost_call() -> FrameType | None:
    """Return the frame in which the outermost running module was called."""
    module_call = compat.module_call()
    calls = [frame for frame, _ in traceback.walk_stack(sys._getframe(1)) if frame.f_code is module_call]
    return calls[-1] if calls else None


def callers_of_model() -> tuple[str, ...]:
    """Return the user's lines that led to the call of the outermost running module."""
    frames = traceback.walk_stack(outermost_call())
    return tuple(f"{frame.f_code.co_filename}:{line}" for frame, line in frames if shown_path(frame.f_code.co_filename))
