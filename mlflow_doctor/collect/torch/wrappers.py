"""Wrappers that `torch.compile` cannot tell from what they wrap.

While Dynamo traces, a wrapper is only a call of the original, so it adds no graph break and no guard that can fail.
When it really runs, its frames are marked as not to be compiled, so it adds no graph.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from mlflow_doctor.collect.torch.compat import COMPILE_WRAPPER, frame_compiler, set_frame_compiler, skip_compiling
from mlflow_doctor.collect.torch.router import ROUTER

F = TypeVar("F", bound=Callable[..., Any])


def never_compiled(function: F, with_callees: bool = False) -> F:
    """Keep Dynamo from compiling this function's own frame."""
    skip_compiling(function.__code__, with_callees)
    return function


@never_compiled
def eagerly(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` with Dynamo switched off."""
    compiler = set_frame_compiler(None)
    try:
        return function(*arguments)
    finally:
        set_frame_compiler(compiler)


@never_compiled
def tell(call: str, *details: Any) -> None:
    """Pass a call to the run that owns it, if any."""
    compiler = set_frame_compiler(None)
    try:
        if ((handle := ROUTER.fast_path.get(call)) and handle(details)) or call in ROUTER.muted:
            return
        if not ROUTER.receivers and ROUTER.open_resumed and call in ("before_backward", "before_step"):
            ROUTER.open_resumed()
        if (receiver := ROUTER.current()) is not None:
            receiver.receive(call, details, compiler is not None)
    except Exception:  # A receiver records its own failures, so this one is elsewhere, and must not recur.
        ROUTER.make_standby, ROUTER.open_resumed, ROUTER.fast_path = None, None, {}
    finally:
        set_frame_compiler(compiler)


@never_compiled
def _callee(original: Callable[..., Any]) -> Callable[..., Any]:
    """What to call under Dynamo: `original`, in a frame of its own if the wrapper itself was given to `torch.compile`.

    Dynamo compiles none of torch's own frames, so `torch.compile` adds that frame to a function of torch's. It takes
    our wrapper for the user's and adds none, which would leave nothing compiled.
    """
    caller = sys._getframe(1).f_back
    if caller is None or caller.f_code.co_name != COMPILE_WRAPPER:
        return original
    return functools.partial(_framed, original)


def _framed(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    _ = torch  # Dynamo passes over a frame that neither holds a tensor nor names torch.
    return function(*args, **kwargs)


def announce(owner: Any, name: str, call: str, restores: Callable[..., object] | None = None) -> None:
    """Tell `call`, with the arguments, before each call of `owner.name`.

    A call for whose arguments `restores` is true is made even if Ctrl-C lands in our part.
    """
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            is_running = not is_dynamo_compiling()
            if is_running and call not in ROUTER.muted:
                tell(call, args, kwargs)
            callee = _callee(original) if is_running and frame_compiler() is not None else original
        except BaseException:
            if restores is not None and restores(*args, **kwargs):
                original(*args, **kwargs)
            raise
        return callee(*args, **kwargs)

    _replace(owner, name, wrapper)


def surround(owner: Any, name: str, before: str | None, after: str) -> None:
    """Also tell `after`, with the arguments, the result and the type of any exception."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(*args, **kwargs)
        if before is not None and before not in ROUTER.muted:
            tell(before, args, kwargs)
        try:
            result = (original if frame_compiler() is None else _callee(original))(*args, **kwargs)
        except BaseException as error:
            tell(after, args, kwargs, None, type(error))
            raise
        tell(after, args, kwargs, result, None)
        return result

    _replace(owner, name, wrapper)


def remember(owner: Any, name: str, note: Callable[[Any, Any, Any], None]) -> None:
    """Call `note(args, kwargs, result)` after each call of `owner.name`, whether or not a run is open."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(*args, **kwargs)
        result = (original if frame_compiler() is None else _callee(original))(*args, **kwargs)
        compiler = set_frame_compiler(None)
        try:
            note(args, kwargs, result)
        except Exception:  # What is not remembered is listed as not observed.
            pass
        finally:
            set_frame_compiler(compiler)
        return result

    _replace(owner, name, wrapper)


def _replace(owner: Any, name: str, wrapper: Any) -> None:
    wrapper.__signature__ = inspect.signature(wrapper)  # `getfullargspec` does not follow `__wrapped__`.
    setattr(owner, name, never_compiled(wrapper))
