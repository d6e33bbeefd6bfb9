"""Lets the exceptions of the user's signal handlers through our guards.

Python runs a handler on top of whatever the main thread is doing, which may be our code. Its `sys.exit` or its own
exception then looks like a failure of ours, and a job that was told to save and stop would train on. So a guard that
catches Exception, SystemExit, OSError or RuntimeError first calls `reraise_if_from_signal`. The traceback tells the two
apart, so no handler is replaced, and nothing is paid until something is raised.

Python itself discards what a handler raises inside a finaliser, and sometimes inside an import. We have a few short
finalisers, and import while the first run opens.
"""

from __future__ import annotations

import _signal
import contextlib
import functools
import inspect
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any


def reraise_if_from_signal() -> None:
    """Raise the exception that is being handled again, if it came from a signal handler.

    A library that we called may have turned it into an error of its own. The handler's exception is raised then too.
    """
    if threading.current_thread() is not threading.main_thread():
        return
    callers = {frame for frame, _ in traceback.walk_stack(sys._getframe(1))}
    for error in _raised_inside_the_guard(sys.exc_info()[1], callers):
        # Reading the locals of a frame that still runs would tie it, and the user's tensors, into a reference cycle.
        ended = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame not in callers]
        if isinstance(error, KeyboardInterrupt) or _has_a_handler(ended):
            raise error


def dropper(table: dict[int, Any], key: int) -> Callable[[object], object]:
    """Return a weak reference's callback that removes `key` from `table`.

    It runs no Python code, so no handler can run inside it. Python discards whatever is raised in such a callback.
    """
    return functools.partial(table.pop, key)  # The dead reference becomes `pop`'s default.


@contextlib.contextmanager
def ignoring(*kinds: type[Exception]) -> Iterator[None]:
    """Suppress these exceptions, unless they come from a signal handler."""
    try:
        yield
    except kinds:
        reraise_if_from_signal()


def _raised_inside_the_guard(caught: BaseException | None, callers: set[FrameType]) -> list[BaseException]:
    """Return the exception and those that led to it, the earliest first.

    The chain is cut at one that a caller of ours is handling, as when the user's `except` block ends the run. That one
    has been delivered already.
    """
    if caught is None:
        return []
    chain = [caught]
    earlier = caught.__context__
    while earlier is not None and not any(earlier is each for each in chain):
        if earlier.__traceback__ is not None and earlier.__traceback__.tb_frame in callers:
            break
        chain.insert(0, earlier)
        earlier = earlier.__context__
    return chain


def _has_a_handler(frames: list[FrameType]) -> bool:
    """Return whether one of the frames is a signal handler's.

    Neither sign is enough alone: one handler uninstalls itself before it raises, and another deletes its arguments.
    """
    # The public `signal.getsignal` is many times slower, and has a guard of its own that a second signal could land in.
    handlers = [_signal.getsignal(number) for number in range(1, _signal.NSIG)]
    installed = {_code_of(handler) for handler in handlers if callable(handler)}
    return any(frame.f_code in installed or _was_called_as_a_handler(frame) for frame in frames)


def _was_called_as_a_handler(frame: FrameType) -> bool:
    """Return whether the call was given a number and then the frame that it interrupted, as each handler is."""
    code = frame.f_code
    values = frame.f_locals
    arguments = [values.get(name) for name in code.co_varnames[: code.co_argcount]]
    if code.co_flags & inspect.CO_VARARGS:
        further = values.get(code.co_varnames[code.co_argcount + code.co_kwonlyargcount])
        if type(further) is tuple:
            arguments += further
    for number, interrupted in pairwise(arguments):
        if type(number) is int and type(interrupted) is FrameType and interrupted is frame.f_back:
            return True
    return False


def _code_of(handler: Callable[..., object]) -> CodeType | None:
    """Return the code of a handler's own body, and not that of a decorator, which other functions share."""
    while isinstance(handler, functools.partial):
        handler = handler.func
    if not inspect.isroutine(handler):
        handler = type(handler).__call__
    return getattr(inspect.unwrap(handler), "__code__", None)
