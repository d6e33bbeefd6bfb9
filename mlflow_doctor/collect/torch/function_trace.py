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
from typing import Any

from mlflow_doctor.collect.loop import call_summaries, events
from mlflow_doctor.collect.loop.facts import CountingObserver
from mlflow_doctor.collect.loop.location import user_line
from mlflow_doctor.collect.loop.observer import listen
from mlflow_doctor.collect.loop.portable import Link, portable
from mlflow_doctor.collect.loop.sampler import OPENING_STEPS
from mlflow_doctor.collect.loop.values import WeakTensor
from mlflow_doctor.core.errors import describe
from mlflow_doctor.core.evidence import questions
from mlflow_doctor.core.evidence.questions import Match
from mlflow_doctor.core.signals import dropper, reraise_if_from_signal

_ALWAYS_SUMMARISED = 64
"""Later calls are summarised ever more rarely, and each is still counted."""
_INHERITED = object()

_listeners: dict[str, list[FunctionTracer]] = {}
"""For each wrapped name, the tracers of the open runs, newest last."""
_unwrappers: dict[str, Callable[[], None]] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_listeners.clear)


class FunctionTracer(CountingObserver):
    def __init__(self, names: Sequence[str], lock: Any) -> None:
        super().__init__()
        self.loop: Any = SimpleNamespace(step=0)  # A script without torch has no loop to take its place.
        self.calls: Counter[str] = Counter()
        self.problems: dict[str, str] = {}
        self._names, self._lock = names, lock
        self._latest_arguments: dict[str, int] = {}
        """A checksum of the form of each function's arguments in the latest step, to compare between ranks."""
        self._unattached: list[str] = []
        self._given: dict[str, dict[int, WeakTensor]] = {}
        self._arguments: dict[str, int] = {}
        self._called: set[str] = set()

    def attach(self, may_import: bool = False) -> None:
        """Called when a run opens, and again on the first steps for what the script had not yet defined."""
        for name in list(self._names if may_import else self._unattached):
            try:
                if name not in _listeners:
                    _unwrappers[name] = _wrap(name, *_resolve(name, may_import))
                _listeners[name] = [*(other for other in _listeners.get(name, ()) if other is not self), self]
                self.problems.pop(f"trace {name}", None)
            except Exception as error:
                reraise_if_from_signal()
                self.problems[f"trace {name}"] = f"{name} could not be traced: {describe(error)}"
        self._unattached = [name for name in self._names if f"trace {name}" in self.problems]

    def detach(self) -> None:
        self._unattached = []
        for name in self._names:
            if self in _listeners.get(name, ()):
                _listeners[name].remove(self)
                if not _listeners[name]:
                    del _listeners[name]
                    _unwrappers.pop(name)()

    def before(self, name: str, signature: inspect.Signature | None, args: Any, kwargs: Any) -> dict[str, Any] | None:
        """A summary of the arguments, taken now because the call may change them."""
        with self._attempt(name):
            self.calls[name] += 1
            self._called.add(name)
            arguments = call_summaries.named(signature, args, kwargs)
            summary = call_summaries.of_arguments(arguments)
            self._arguments[name] = call_summaries.checksum(summary, self._arguments.get(name, 0))
            if (target := call_summaries.target(arguments)) is not None:
                given, key = self._given.setdefault(name, {}), id(target)
                again = key in given
                given[key] = WeakTensor(target, dropper(given, key))
                self.count(questions.TRACE_REPEAT, "again" if again else "once", name, location=user_line())
            count = self.calls[name]
            if count <= _ALWAYS_SUMMARISED or count % (1 << (count // _ALWAYS_SUMMARISED).bit_length()) == 0:
                return summary
        return None

    def after(self, name: str, summary: dict[str, Any], result: Any) -> None:
        with self._attempt(name):
            location = user_line()
            for question, answer, subject, details in call_summaries.answers(summary, result):
                self.count(question, answer, f"{name}: {subject}", location=location, **details)

    @contextlib.contextmanager
    def _attempt(self, name: str) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except Exception as error:
                reraise_if_from_signal()
                self.problems[f"calls of {name}"] = f"the probe could not read the calls of {name}: {describe(error)}"

    @listen(events.BackwardStarted, every=1)
    def begin_step(self, event: events.BackwardStarted) -> None:
        if self._unattached and self.loop.step < OPENING_STEPS:
            self.attach()
        if self.loop.is_stepped:
            called, self._called = self._called, set()
            for name in self._names if self.loop.sampler.sampling else ():
                if name not in self._unattached:
                    self.count(questions.TRACE_STEP, "called" if name in called else "not called", name)

    @listen(events.StepFinished, every=1)
    def end_step(self, event: events.StepFinished) -> None:
        # Before its first step, a rank without a run was not yet tracing.
        self._latest_arguments, self._arguments = self._arguments if self.loop.step else {}, {}

    @listen(events.ExchangeStarted)
    def share(self, event: events.ExchangeStarted) -> None:
        event.share("calls", self._latest_arguments)

    @listen(events.RankAnswered)
    def compare(self, event: events.RankAnswered) -> None:
        ours, theirs = event.ours.get("calls", {}), event.theirs.get("calls", {})
        for name in ours.keys() | theirs.keys():
            match = Match.of(ours.get(name), theirs.get(name))
            self.count(questions.TRACE_RANKS, match, name, step=event.step, rank=self.loop.rank, peer=event.rank)


def _resolve(name: str, may_import: bool) -> tuple[Any, str]:
    """The module or class that holds the function, and its name there."""
    parts = name.replace(":", ".").split(".")
    if len(parts) == 1:
        parts.insert(0, "__main__")
    owner: Any = sys.modules.get(parts[0]) or (import_module(parts[0]) if may_import else sys.modules[parts[0]])
    for position, part in enumerate(parts[1:-1], 2):
        if may_import and inspect.ismodule(owner) and not hasattr(owner, part):
            with contextlib.suppress(ModuleNotFoundError):
                import_module(".".join(parts[:position]))
        owner = getattr(owner, part)
    found = getattr(owner, parts[-1])
    if not inspect.isroutine(found) or inspect.iscoroutinefunction(found):
        raise TypeError("it is not a plain function or method; for a class, name one of its methods")
    return owner, parts[-1]


def _wrap(name: str, owner: Any, attribute: str) -> Callable[[], None]:
    """Put a wrapper in the function's place, and return what takes it away again."""
    own = vars(owner).get(attribute, _INHERITED)
    stored = inspect.getattr_static(owner, attribute) if inspect.isclass(owner) else getattr(owner, attribute)
    binder = type(stored) if isinstance(stored, staticmethod | classmethod) else None
    wrapper = _wrapper(name, stored.__func__ if binder else stored)
    replacement = binder(wrapper) if binder else wrapper
    setattr(owner, attribute, replacement)

    def unwrap() -> None:
        if vars(owner).get(attribute) is not replacement:  # Someone has wrapped it in turn, and ours is idle now.
            return
        if own is _INHERITED:
            delattr(owner, attribute)
        else:
            setattr(owner, attribute, own)

    return unwrap


def _wrapper(name: str, original: Any) -> Any:
    try:
        signature = inspect.signature(original)
    except (TypeError, ValueError):  # A built-in function has none.
        signature = None
    has_torch = "torch" in sys.modules
    call: Callable[..., Any] = _call
    if has_torch:
        from torch.compiler import is_dynamo_compiling

        from mlflow_doctor.collect.torch.wrappers import eagerly, never_compiled

        call = eagerly
    probe = Link(f"trace {name}", listeners=_listeners, call=call)

    @functools.wraps(original)
    @portable
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if (has_torch and is_dynamo_compiling()) or probe is None:
            return original(*args, **kwargs)
        listeners = probe.listeners.get(name)
        if not listeners:
            return original(*args, **kwargs)
        tracer = listeners[-1]
        summary = probe.call(tracer.before, name, signature, args, kwargs)
        result = original(*args, **kwargs)
        if summary is not None:
            probe.call(tracer.after, name, summary, result)
        return result

    if has_torch:
        never_compiled(wrapper)
    return wrapper


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)
