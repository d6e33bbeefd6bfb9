"""Wrappers that `torch.compile` cannot tell from what they wrap.

While Dynamo traces, a wrapper is only a call of the original, so it adds no graph break and no guard that can fail.
When it really runs, its frames are marked as not to be compiled, so it adds no graph. None of this imports
`torch._dynamo`, which takes seconds.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from mlflow_doctor.collect.probe.attach.audience import AUDIENCE

__all__ = [
    "announce",
    "eagerly",
    "is_dynamo_compiling",
    "never_compiled",
    "no_shortcut",
    "out_of_sight",
    "surround",
    "tell",
]

F = TypeVar("F", bound=Callable[..., Any])

_frames = torch._C._dynamo.eval_frame
_set_eval_frame = _frames.set_eval_frame
_get_eval_frame = getattr(_frames, "get_eval_frame_callback", None)


def never_compiled(function: F) -> F:
    """Keeps Dynamo from compiling this function's own frame. What it calls is treated as ever."""
    return _skipped(function, callees="DEFAULT")


def out_of_sight(function: F) -> F:
    """Keeps Dynamo from compiling this function, or anything that it calls."""
    return _skipped(function, callees="SKIP")


def _skipped(function: F, callees: str) -> F:
    if hasattr(_frames, "set_code_exec_strategy"):
        strategy = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, getattr(_frames._FrameAction, callees))
        _frames.set_code_exec_strategy(function.__code__, strategy)
    else:
        _frames.skip_code(function.__code__)
    return function


@never_compiled
def eagerly(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls `function` out of Dynamo's sight."""
    compiling = _set_eval_frame(None)
    try:
        return function(*arguments)
    finally:
        _set_eval_frame(compiling)


@never_compiled
def tell(event: str, *details: Any) -> None:
    """Passes an event to the run that owns it, if any."""
    compiling = _set_eval_frame(None)
    try:
        if (watch := AUDIENCE.current()) is not None:
            watch.inside_compiled = compiling is not None
            watch.tell(event, *details)
    except Exception:  # a watch records its own failures, so this is one in finding it
        AUDIENCE.may_stand_by = False
    finally:
        _set_eval_frame(compiling)


@never_compiled
def no_shortcut(details: Any) -> bool:
    return False


@never_compiled
def _callee(original: Callable[..., Any]) -> Callable[..., Any]:
    """What a wrapper is to call: `original`, in a frame of its own if the wrapper itself was given to `torch.compile`.

    Dynamo compiles none of torch's own frames, so `torch.compile` adds that frame to a function of torch's. It takes
    our wrapper for the user's and adds none, which would leave nothing compiled.
    """
    if _get_eval_frame is None or _get_eval_frame() is None:
        return original
    caller = sys._getframe(1).f_back
    if caller is None or caller.f_code.co_name != "compile_wrapper":
        return original
    return functools.partial(_framed, original)


def _framed(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    _ = torch  # Dynamo passes over a frame that neither holds a tensor nor names torch
    return function(*args, **kwargs)


def announce(owner: Any, name: str, event: str, restores: Callable[..., object] | None = None) -> None:
    """Tell `event`, with the arguments, before each call of `owner.name`.

    A call for whose arguments `restores` is true is made even if Ctrl-C lands in our part.
    """
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            is_running = not is_dynamo_compiling()
            if is_running and event not in AUDIENCE.muted and not AUDIENCE.shortcuts.get(event, no_shortcut)(args):
                tell(event, args, kwargs)
            callee = _callee(original) if is_running else original
        except BaseException:
            if restores is not None and restores(*args, **kwargs):
                original(*args, **kwargs)
            raise
        return callee(*args, **kwargs)

    _replace(owner, name, wrapper)


def surround(owner: Any, name: str, before: str, after: str) -> None:
    """Also tell `after`, with the arguments, the result and the type of any exception."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(*args, **kwargs)
        if before not in AUDIENCE.muted and not AUDIENCE.shortcuts.get(before, no_shortcut)(args):
            tell(before, args, kwargs)
        try:
            result = _callee(original)(*args, **kwargs)
        except BaseException as error:
            tell(after, args, kwargs, None, type(error))
            raise
        if after not in AUDIENCE.muted and not AUDIENCE.shortcuts.get(after, no_shortcut)(args):
            tell(after, args, kwargs, result, None)
        return result

    _replace(owner, name, wrapper)


def _replace(owner: Any, name: str, wrapper: Any) -> None:
    wrapper.__signature__ = inspect.signature(wrapper)  # `getfullargspec` does not follow `__wrapped__`
    setattr(owner, name, never_compiled(wrapper))
