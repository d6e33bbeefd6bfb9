"""Hands each event to the observers that want it, and switches off an observer that fails."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from mlflow_doctor.collect.loop.sampler import Sampler
from mlflow_doctor.collect.torch.compat import TorchTooOld, unnoticed
from mlflow_doctor.collect.torch.events import ALWAYS_DELIVERED, Event
from mlflow_doctor.collect.torch.observer import Loop, LoopObserver, Subscription
from mlflow_doctor.core.errors import describe
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.evidence.store import Encoded, encoded
from mlflow_doctor.core.signals import reraise_if_from_signal

_MOST_RECORDS = 1000
"""The most that one observer may return. They are stored with the run, and written again at each new finding."""
_FAILURES = (Exception, SystemExit)
"""A plugin that calls `sys.exit` must not end the user's training."""


@dataclass(eq=False, slots=True)
class _Listener:
    observer: LoopObserver
    method: Callable[[Any], None]
    every: int | None
    when: Callable[[Any], bool] | None


class EventDispatcher:
    """Knows the observers of one run, and what each listens to."""

    def __init__(self, loop: Loop, sampler: Sampler, on_failure: Callable[[str, BaseException], None]) -> None:
        self.unobserved: dict[str, str] = {}
        """Why each kind that an observer could not measure is missing."""
        self.lost: dict[str, str] = {}
        """The kinds of evidence that an observer's failure has left incomplete, each with the reason."""
        self._loop = loop
        self._sampler = sampler
        self._on_failure = on_failure
        self._observers: list[LoopObserver] = []
        self._failed: dict[int, LoopObserver] = {}
        """By id, since a plugin's observer need not be hashable."""
        self._listeners: dict[type[Event], list[_Listener]] = {}
        self._frequent: dict[type[Event], list[_Listener]] = {}
        """Those of the listeners that may hear steps which are not sampled."""
        self._current: LoopObserver | None = None

    def add(self, observers: Iterable[LoopObserver]) -> None:
        for observer in observers:
            observer.loop = self._loop
            self._observers.append(observer)
            for name, (event, every, when) in _subscriptions(type(observer)):
                if event in ALWAYS_DELIVERED:
                    every = 1
                listener = _Listener(observer, getattr(observer, name), every, when)
                self._listeners.setdefault(event, []).append(listener)
                if every or when:
                    self._frequent.setdefault(event, []).append(listener)

    def wants(self, *events: type[Event]) -> bool:
        """Return whether anyone would hear one of these events now."""
        if self._sampler.is_sampling:
            return True
        return not self._frequent.keys().isdisjoint(events) and any(map(self._due, events))

    def next_turn(self, events: Iterable[type[Event]]) -> int:
        """Return the first step, from this one, on which a listener to one of these events has its turn."""
        step = self._loop.step
        gaps = [listener.every for event in events for listener in self._frequent.get(event, ()) if listener.every]
        return min((step + -step % gap for gap in gaps), default=sys.maxsize)

    def emit(self, event: Event) -> None:
        heard = self.emit_frequent(event)
        # One of those listeners may have asked for samples, which then begin with this very event.
        if self._sampler.is_sampling:
            self.emit_sampled(event, heard)

    def emit_frequent(self, event: Event) -> list[_Listener]:
        """Call the listeners that would hear it even if this step were not sampled, and return them."""
        listeners = self._due(type(event))
        if listeners:
            unnoticed(self._call_each, listeners, event)
        return listeners

    def emit_sampled(self, event: Event, heard: list[_Listener]) -> None:
        """Call the listeners that have not heard the event yet."""
        listeners = [listener for listener in self._listeners.get(type(event), ()) if listener not in heard]
        if listeners:
            with np.errstate(all="ignore"):  # NumPy's warnings about a NaN would reach the user's console.
                unnoticed(self._call_each, listeners, event)

    def guarded(self, callback: Callable[[Any], None]) -> Callable[[Any], None]:
        """Return a callback whose failure counts against the observer that is being called now."""
        assert self._current is not None
        return np.errstate(all="ignore")(partial(self._call, self._current, callback))

    def measurements(self) -> list[Encoded]:
        """Return a copy of each observer's records and series. What one found before it failed still counts."""
        measured = []
        for observer in self._observers:
            try:
                measured += _measurements_of(observer)
            except _FAILURES as error:
                reraise_if_from_signal()
                self._switch_off(observer, error)
                self._observers = [other for other in self._observers if other is not observer]
        return measured

    def _due(self, event: type[Event]) -> list[_Listener]:
        due = []
        for listener in self._frequent.get(event, ()):
            is_its_turn = listener.every and self._loop.step % listener.every == 0
            try:
                if is_its_turn or (listener.when is not None and listener.when(listener.observer)):
                    due.append(listener)
            except _FAILURES as error:
                reraise_if_from_signal()
                listener.when = None
                self._switch_off(listener.observer, error)
        return due

    def _call_each(self, listeners: list[_Listener], event: Event) -> None:
        for listener in listeners:
            self._call(listener.observer, listener.method, event)

    def _call(self, observer: LoopObserver, method: Callable[[Any], None], argument: object) -> None:
        if id(observer) in self._failed:
            return
        self._current = observer
        try:
            method(argument)
        except TorchTooOld as error:
            self.unobserved = dict.fromkeys(_kinds_of(observer), str(error)) | self.unobserved
        except _FAILURES as error:
            reraise_if_from_signal()
            self._switch_off(observer, error)

    def _switch_off(self, observer: LoopObserver, error: BaseException) -> None:
        self._failed[id(observer)] = observer
        name = f"the loop observer {type(observer).__name__}"
        kinds = _kinds_of(observer)
        if type(observer).__module__.startswith("mlflow_doctor."):
            kinds.append(LoopCounts.kind)  # Our own rules ask for the loop as a whole, and not for each kind.
        self.lost = dict.fromkeys(kinds, f"{name} failed: {describe(error)}") | self.lost
        self._on_failure(name, error)


def _kinds_of(observer: LoopObserver) -> list[str]:
    kinds = [getattr(measure, "kind", str(measure)) for measure in observer.measures]
    return kinds or [type(observer).__name__]


def _measurements_of(observer: LoopObserver) -> list[Encoded]:
    """Return a copy of the observer's facts, records and series."""
    found = [*observer.fact_counter.facts(), *observer.measurements()]
    if len(found) > _MOST_RECORDS:
        raise ValueError(f"an observer may return at most {_MOST_RECORDS:,} measurements")
    return [encoded(record) for record in found]


def _subscriptions(kind: type[LoopObserver]) -> Iterator[tuple[str, Subscription]]:
    """Yield the name of each method that listens, with what it listens to."""
    members: dict[str, object] = {}
    for base in reversed(kind.__mro__):
        members.update(vars(base))
    for name, member in members.items():
        for subscription in getattr(member, "listens_to", ()):
            yield name, subscription
