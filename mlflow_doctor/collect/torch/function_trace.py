"""The `trace` setting: watches the calls of further functions, which need have nothing to do with torch."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from types import SimpleNamespace
from typing import Any, cast

from mlflow_doctor.collect.loop import call_summaries
from mlflow_doctor.collect.loop.call_summaries import Summary
from mlflow_doctor.collect.loop.location import user_line
from mlflow_doctor.collect.loop.portable import Link, portable
from mlflow_doctor.collect.loop.sampler import OPENING_STEPS
from mlflow_doctor.collect.loop.values import WeakTensor
from mlflow_doctor.collect.torch import events
from mlflow_doctor.collect.torch.observer import Loop, LoopObserver, listen
from mlflow_doctor.core.errors import describe
from mlflow_doctor.core.evidence import questions
from mlflow_doctor.core.evidence.questions import Match
from mlflow_doctor.core.signals import dropper, reraise_if_from_signal

Function = Callable[..., Any]

_ALWAYS_SUMMARISED = 64
"""Later calls are summarised ever more rarely, and each is still counted."""
_INHERITED = object()

_listeners: dict[str, list[FunctionTracer]] = {}
"""For each wrapped name, the tracers of the open runs, newest last."""
_unwrappers: dict[str, Callable[[], None]] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_listeners.clear)


class FunctionTracer(LoopObserver):
    """Wraps the named functions while its run is open, and counts facts about their calls."""

    def __init__(self, names: Sequence[str], lock: contextlib.AbstractContextManager[object]) -> None:
        # A script without torch has no loop to take this one's place.
        self.loop = cast(Loop, SimpleNamespace(step=0))
        self.calls: Counter[str] = Counter()
        self.problems: dict[str, str] = {}
        self._names = names
        self._lock = lock
        self._unattached: list[str] = []
        self._called: set[str] = set()
        """The functions that have been called in this step."""
        self._targets: dict[str, dict[int, WeakTensor]] = {}
        """The modules and parameters that each function has been given, by their ids."""
        self._arguments: dict[str, int] = {}
        self._last_steps_arguments: dict[str, int] = {}
        """A checksum of the form of each function's arguments in a step, to compare between ranks."""

    def attach(self) -> None:
        self._attach(self._names, may_import=True)

    def detach(self) -> None:
        self._unattached = []
        for name in self._names:
            if self in _listeners.get(name, ()):
                _listeners[name].remove(self)
                if not _listeners[name]:
                    del _listeners[name]
                    _unwrappers.pop(name)()

    def before(
        self, name: str, signature: inspect.Signature | None, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> dict[str, Summary] | None:
        """Count a call. If it is to be summarised, return a summary of its arguments, which the call may change."""
        with self._attempt(name):
            self.calls[name] += 1
            self._called.add(name)
            arguments = call_summaries.named(signature, args, kwargs)
            summary = call_summaries.of_arguments(arguments)
            self._arguments[name] = call_summaries.checksum(summary, self._arguments.get(name, 0))
            target = call_summaries.target(arguments)
            if target is not None:
                self._count_target(name, target)
            if _is_summarised(self.calls[name]):
                return summary
        return None

    def after(self, name: str, summary: dict[str, Summary], result: object) -> None:
        with self._attempt(name):
            location = user_line()
            for found in call_summaries.findings(summary, result):
                self.count(found.question, found.answer, f"{name}: {found.subject}", location=location, **found.details)

    @listen(events.BackwardStarted, every=1)
    def begin_step(self, event: events.BackwardStarted) -> None:
        loop = self.loop
        if self._unattached and loop.step < OPENING_STEPS:  # The script may have defined them by now.
            self._attach(self._unattached, may_import=False)
        if loop.backwards_in_step > 1 or loop.backwards == 1:
            return
        if loop.is_sampled:
            for name in self._names:
                if name in self._called:
                    self.count(questions.TRACE_STEP, "called", name)
                elif name not in self._unattached:
                    self.count(questions.TRACE_STEP, "not called", name)
        self._called = set()

    @listen(events.StepFinished, every=1)
    def end_step(self, event: events.StepFinished) -> None:
        if self.loop.step:  # Before its first step, a rank without a run was not yet tracing.
            self._last_steps_arguments = self._arguments
        self._arguments = {}

    @listen(events.ExchangeStarted)
    def share(self, event: events.ExchangeStarted) -> None:
        event.share("calls", self._last_steps_arguments)

    @listen(events.RankAnswered)
    def compare(self, event: events.RankAnswered) -> None:
        ours = event.ours.get("calls", {})
        theirs = event.theirs.get("calls", {})
        for name in ours.keys() | theirs.keys():
            match = Match.of(ours.get(name), theirs.get(name))
            self.count(questions.TRACE_RANKS, match, name, step=event.step, rank=self.loop.rank, peer=event.rank)

    def _attach(self, names: Sequence[str], may_import: bool) -> None:
        for name in names:
            try:
                if name not in _listeners:
                    _unwrappers[name] = _wrap(name, *_resolve(name, may_import))
                others = [other for other in _listeners.get(name, ()) if other is not self]
                _listeners[name] = [*others, self]
                self.problems.pop(f"trace {name}", None)
            except Exception as error:
                reraise_if_from_signal()
                self.problems[f"trace {name}"] = f"{name} could not be traced: {describe(error)}"
        self._unattached = [name for name in self._names if f"trace {name}" in self.problems]

    def _count_target(self, name: str, target: object) -> None:
        targets = self._targets.setdefault(name, {})
        if id(target) in targets:
            self.count(questions.TRACE_REPEAT, "again", name, location=user_line())
        else:
            self.count(questions.TRACE_REPEAT, "once", name, location=user_line())
            targets[id(target)] = WeakTensor(target, dropper(targets, id(target)))

    @contextlib.contextmanager
    def _attempt(self, name: str) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except Exception as error:
                reraise_if_from_signal()
                self.problems[f"calls of {name}"] = f"the probe could not read the calls of {name}: {describe(error)}"


def _is_summarised(count: int) -> bool:
    gap = 2 ** (count // _ALWAYS_SUMMARISED).bit_length()
    return count <= _ALWAYS_SUMMARISED or count % gap == 0


def _resolve(name: str, may_import: bool) -> tuple[object, str]:
    """Return the module or class that holds the function, and its name there."""
    parts = name.replace(":", ".").split(".")
    if len(parts) == 1:
        parts.insert(0, "__main__")
    if may_import and parts[0] not in sys.modules:
        import_module(parts[0])
    owner: object = sys.modules[parts[0]]
    for position, part in enumerate(parts[1:-1], 2):
        if may_import and inspect.ismodule(owner) and not hasattr(owner, part):
            with contextlib.suppress(ModuleNotFoundError):
                import_module(".".join(parts[:position]))
        owner = getattr(owner, part)
    found = getattr(owner, parts[-1])
    if not inspect.isroutine(found) or inspect.iscoroutinefunction(found):
        raise TypeError("it is not a plain function or method; for a class, name one of its methods")
    return owner, parts[-1]


def _wrap(name: str, owner: object, attribute: str) -> Callable[[], None]:
    """Put a wrapper in the function's place, and return what takes it away again."""
    own = vars(owner).get(attribute, _INHERITED)
    stored = getattr(owner, attribute)
    if inspect.isclass(owner):
        stored = inspect.getattr_static(owner, attribute)
    replacement: object
    if isinstance(stored, staticmethod | classmethod):
        replacement = type(stored)(_wrapper(name, stored.__func__))
    else:
        replacement = _wrapper(name, stored)
    setattr(owner, attribute, replacement)

    def unwrap() -> None:
        if vars(owner).get(attribute) is not replacement:  # Someone has wrapped it in turn, and ours is idle now.
            return
        if own is _INHERITED:
            delattr(owner, attribute)
        else:
            setattr(owner, attribute, own)

    return unwrap


def _wrapper(name: str, original: Function) -> Function:
    try:
        signature = inspect.signature(original)
    except (TypeError, ValueError):  # A built-in function has none.
        signature = None
    has_torch = "torch" in sys.modules
    call: Function = _call
    if has_torch:
        from torch.compiler import is_dynamo_compiling

        from mlflow_doctor.collect.torch.patches.wrappers import eagerly, never_compiled

        call = eagerly
    link = Link(f"trace {name}", listeners=_listeners, call=call)

    @functools.wraps(original)
    @portable
    def wrapper(*args: object, **kwargs: object) -> object:
        if (has_torch and is_dynamo_compiling()) or link is None:
            return original(*args, **kwargs)
        listeners = link.listeners.get(name)
        if not listeners:
            return original(*args, **kwargs)
        tracer = listeners[-1]
        summary = link.call(tracer.before, name, signature, args, kwargs)
        result = original(*args, **kwargs)
        if summary is not None:
            link.call(tracer.after, name, summary, result)
        return result

    if has_torch:
        never_compiled(wrapper)
    return wrapper


def _call(function: Function, *arguments: object) -> object:
    return function(*arguments)
