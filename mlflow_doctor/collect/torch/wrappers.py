"""Wrappers that `torch.compile` cannot tell from what they wrap.

While Dynamo traces, a wrapper is only a call of the original, so it adds no graph break and no guard that can fail.
When it really runs, its frames are marked as not to be compiled, so it adds no graph.

Only `announce` and `remember` may go on an optimizer's class, which dill copies: their wrappers are portable.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from threading import get_ident
from time import perf_counter
from typing import Any, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from mlflow_doctor.collect.loop.portable import Link, portable
from mlflow_doctor.collect.torch.compat import COMPILE_WRAPPER, frame_compiler, set_frame_compiler, skip_compiling
from mlflow_doctor.collect.torch.router import ROUTER
from mlflow_doctor.core.signals import reraise_if_from_signal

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
    """Pass a call to the run that owns it, if any. One that is muted or routine is only queued, with its time."""
    may_queue = ROUTER.queueing_thread == get_ident()
    if call in ROUTER.muted:
        if may_queue:
            ROUTER.queue.append((call, perf_counter(), None))
        return
    compiler = set_frame_compiler(None)
    try:
        if may_queue and call in ROUTER.readers and (found := ROUTER.readers[call](*details)) is not None:
            ROUTER.queue.append((call, perf_counter(), found))
            return
        if not ROUTER.receivers and ROUTER.open_resumed and call in ("before_backward", "before_step"):
            ROUTER.open_resumed()
        if (receiver := ROUTER.current()) is not None:
            receiver.receive(call, details, compiler is not None)
    except Exception:  # A receiver records its own failures, so this one is elsewhere, and must not recur.
        reraise_if_from_signal()
        ROUTER.make_standby = ROUTER.open_resumed = None
        ROUTER.hear_all()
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


_PROBE = Link("probe", router=ROUTER, tell=tell, frame_compiler=frame_compiler, callee=_callee)


def announce(owner: Any, name: str, call: str) -> None:
    """Tell `call`, with the arguments, before each call of `owner.name`."""
    original = getattr(owner, name)
    is_compiling = is_dynamo_compiling
    probe = _PROBE

    @functools.wraps(original)
    @portable
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or probe is None:
            return original(*args, **kwargs)
        if call not in probe.router.muted:
            probe.tell(call, args, kwargs)
        if probe.frame_compiler() is None:
            return original(*args, **kwargs)
        return probe.callee(original)(*args, **kwargs)

    _replace(owner, name, wrapper)


def announce_mode(owner: Any, name: str, call: str, restores: Callable[..., object]) -> None:
    """The same for a switch of gradients. One for whose arguments `restores` is true is made even after Ctrl-C."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            if not is_dynamo_compiling() and call not in ROUTER.muted:
                tell(call, args, kwargs)
        except BaseException:
            if restores(*args, **kwargs):
                original(*args, **kwargs)
            raise
        return original(*args, **kwargs)

    _replace(owner, name, wrapper)


def surround(owner: Any, name: str, before: str | None, after: str) -> None:
    """Also tell `after`, with the arguments, the result and the type of any exception."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(*args, **kwargs)
        if before is not None:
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

    @never_compiled
    def note_safely(args: Any, kwargs: Any, result: Any) -> None:
        compiler = set_frame_compiler(None)
        try:
            note(args, kwargs, result)
        except Exception:  # What is not remembered is listed as not observed.
            reraise_if_from_signal()
        finally:
            set_frame_compiler(compiler)

    probe = Link(f"{owner.__name__}.{name}", note=note_safely, frame_compiler=frame_compiler, callee=_callee)
    is_compiling = is_dynamo_compiling

    @functools.wraps(original)
    @portable
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or probe is None:
            return original(*args, **kwargs)
        if probe.frame_compiler() is None:
            result = original(*args, **kwargs)
        else:
            result = probe.callee(original)(*args, **kwargs)
        probe.note(args, kwargs, result)
        return result

    _replace(owner, name, wrapper)


def _replace(owner: Any, name: str, wrapper: Any) -> None:
    wrapper.__signature__ = inspect.signature(wrapper)  # `getfullargspec` does not follow `__wrapped__`.
    setattr(owner, name, never_compiled(wrapper))
