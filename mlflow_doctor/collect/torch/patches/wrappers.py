"""Wrappers that `torch.compile` cannot tell from what they wrap.

While Dynamo traces, a wrapper is only a call of the original, so it adds no graph break and no guard that can fail.
When it really runs, its frames are marked as not to be compiled, so it adds no graph.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from threading import get_ident
from typing import Any, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from mlflow_doctor.collect.loop.portable import Link, portable
from mlflow_doctor.collect.torch import compat
from mlflow_doctor.collect.torch.compat import frame_compiler, set_frame_compiler
from mlflow_doctor.collect.torch.probe import Probe
from mlflow_doctor.core.signals import reraise_if_from_signal

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")
Callback = Callable[..., None]
"""What a wrapper calls. Dynamo must not compile it, so it goes through `tell` or `eagerly`."""


def never_compiled(function: F) -> F:
    """Keep Dynamo from compiling this function's own frame."""
    compat.skip_compiling(function.__code__)
    return function


@never_compiled
def eagerly(function: Callable[..., T], /, *args: object, **kwargs: object) -> T:
    """Call `function` with Dynamo switched off."""
    compiler = set_frame_compiler(None)
    try:
        return function(*args, **kwargs)
    finally:
        set_frame_compiler(compiler)


@never_compiled
def tell(probe: Probe, call: str, /, *args: object, **kwargs: object) -> None:
    """Pass a call to the run that owns it, if any, with Dynamo switched off."""
    if call in probe.muted:
        return
    compiler = set_frame_compiler(None)
    try:
        shortcut = probe.shortcuts.get(call)
        if shortcut is not None and probe.shortcut_thread == get_ident() and shortcut(*args, **kwargs):
            return
        listener = probe.listener_for(call)
        if listener is not None:
            listener.hear(call, args, kwargs, compiler is not None)
    except Exception:  # A listener records its own failures, so this one was on the way to it, and must not recur.
        reraise_if_from_signal()
        probe.make_standby = None
        probe.open_resumed = None
        probe.close_shortcuts()
    finally:
        set_frame_compiler(compiler)


def wrap(
    owner: Any,
    name: str,
    *,
    before: Callback | None = None,
    after: Callback | None = None,
    failed: Callback | None = None,
) -> None:
    """Put a wrapper in the place of `owner.name`."""
    wrapper = wrapped(getattr(owner, name), f"{owner.__name__}.{name}", before=before, after=after, failed=failed)
    setattr(owner, name, wrapper)


def wrapped(
    original: Callable[..., Any],
    name: str,
    *,
    before: Callback | None = None,
    after: Callback | None = None,
    failed: Callback | None = None,
) -> Callable[..., Any]:
    """Return a wrapper, which no other may share its name with. It is portable, since dill copies optimizer classes.

    Each callback is given the call's arguments. In front of those, `after` gets the result, and `failed` the type of
    the exception.
    """
    is_compiling = is_dynamo_compiling
    link = Link(
        name,
        before=before,
        after=after,
        failed=failed,
        frame_compiler=frame_compiler,
        compilable=_compilable,
    )

    @functools.wraps(original)
    @portable
    def wrapper(*args: object, **kwargs: object) -> object:
        if is_compiling() or link is None:
            return original(*args, **kwargs)
        if link.before is not None:
            link.before(*args, **kwargs)
        function = original
        if link.frame_compiler() is not None:
            function = link.compilable(original)
        try:
            result = function(*args, **kwargs)
        except BaseException as error:
            if link.failed is not None:
                link.failed(type(error), *args, **kwargs)
            raise
        if link.after is not None:
            link.after(result, *args, **kwargs)
        return result

    return _disguised(wrapper)


def wrap_switch(owner: Any, name: str, *, before: Callback, restores: Callable[..., object]) -> None:
    """Wrap a method that switches gradients on or off.

    A call for whose arguments `restores` is true is made even if Ctrl-C lands in our part, or gradients would stay off.
    """
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: object, **kwargs: object) -> object:
        try:
            if not is_dynamo_compiling():
                before(*args, **kwargs)
        except BaseException:
            if restores(*args, **kwargs):
                original(*args, **kwargs)
            raise
        return original(*args, **kwargs)

    setattr(owner, name, _disguised(wrapper))


def _disguised(wrapper: Any) -> Callable[..., Any]:
    wrapper.__signature__ = inspect.signature(wrapper)  # `getfullargspec` does not follow `__wrapped__`.
    return never_compiled(wrapper)


@never_compiled
def _compilable(original: Callable[..., Any]) -> Callable[..., Any]:
    """Return `original`, in a frame of its own if the wrapper that calls this was itself given to `torch.compile`.

    Dynamo compiles none of torch's own frames, so `torch.compile` adds that frame to a function of torch's. It takes
    our wrapper for the user's and adds none, which would leave nothing compiled.
    """
    wrappers_caller = sys._getframe(1).f_back
    if wrappers_caller is None or not compat.is_entry_to_dynamo(wrappers_caller):
        return original
    return functools.partial(_framed, original)


def _framed(function: Callable[..., Any], /, *args: object, **kwargs: object) -> object:
    _ = torch  # Dynamo passes over a frame that neither holds a tensor nor names torch.
    return function(*args, **kwargs)
