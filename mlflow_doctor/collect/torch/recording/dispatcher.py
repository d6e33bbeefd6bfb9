"""Hands each event to the observers that want it, and switches off an observer that fails."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from mlflow_doctor.collect.loop.sampler import Sampler
from mlflow_doctor.collect.torch.compat import TorchTooOld
from mlflow_doctor.collect.torch.events import ALWAYS_DELIVERED, Event
from mlflow_doctor.collect.torch.observer import Loop, LoopObserver
from mlflow_doctor.core.errors import describe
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
    """Every how many steps it is called, or None for sampled steps only."""


class EventDispatcher:
    """Knows the observers of one run, and what each listens to."""

    def __init__(self, loop: Loop, sampler: Sampler, on_failure: Callable[[str, BaseException], None]) -> None:
        self.unobserved: dict[str, str] = {}
        """Why each kind that an observer could not measure is missing."""
        self._loop = loop
        self._sampler = sampler
        self._on_failure = on_failure
        self._observers: list[LoopObserver] = []
        self._failed: dict[int, LoopObserver] = {}
        """By id, since a plugin's observer need not be hashable."""
        self._listeners: dict[type[Event], list[_Listener]] = {}
        self._frequent: dict[type[Event], list[_Listener]] = {}
        """Those of the listeners that hear steps which are not sampled."""
        self._current: LoopObserver | None = None

    def add(self, observers: Iterable[LoopObserver]) -> None:
        for observer in observers:
            observer.loop = self._loop
            self._observers.append(observer)
            for name, event, every in _subscriptions(type(observer)):
                if event in ALWAYS_DELIVERED:
                    every = 1
                self._listeners.setdefault(event, []).append(_Listener(observer, getattr(observer, name), every))
        for event in self._listeners:
            self._list_frequent(event)

    def hear_every_step(self, method: Callable[..., None], is_wanted: bool) -> None:
        every = None
        if is_wanted:
            every = 1
        for event, _ in getattr(method, "listens_to", ()):
            for listener in self._listeners[event]:
                if listener.every != every and listener.method == method:
                    listener.every = every
                    self._list_frequent(event)

    def wants(self, event: type[Event]) -> bool:
        """Return whether anyone may hear the event on this step."""
        return self._sampler.is_sampling or bool(self._frequent.get(event))

    def emit(self, event: Event) -> None:
        heard = self.emit_frequent(event)
        # One of those listeners may have asked for samples, which then begin with this very event.
        if self._sampler.is_sampling:
            self.emit_sampled(event, heard)

    def emit_frequent(self, event: Event) -> Sequence[_Listener]:
        """Call the listeners that hear steps which are not sampled, and return them."""
        listeners = self._frequent.get(type(event), ())
        for listener in listeners:
            if listener.every == 1 or self._is_due(listener):
                self._call(listener.observer, listener.method, event)
        return listeners

    def emit_sampled(self, event: Event, heard: Sequence[_Listener]) -> None:
        """Call the listeners that have not heard the event yet."""
        with np.errstate(all="ignore"):  # NumPy's warnings about a NaN would reach the user's console.
            for listener in self._listeners.get(type(event), ()):
                if listener not in heard:
                    self._call(listener.observer, listener.method, event)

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

    def _list_frequent(self, event: type[Event]) -> None:
        self._frequent[event] = [listener for listener in self._listeners[event] if listener.every]

    def _is_due(self, listener: _Listener) -> bool:
        return self._sampler.is_sampling or self._loop.step % (listener.every or 1) == 0

    def _call(self, observer: LoopObserver, method: Callable[[Any], None], argument: object) -> None:
        if id(observer) in self._failed:
            return
        self._current = observer
        try:
            method(argument)
        except TorchTooOld as error:
            self._note_gap(observer, str(error))
        except _FAILURES as error:
            reraise_if_from_signal()
            self._switch_off(observer, error)

    def _switch_off(self, observer: LoopObserver, error: BaseException) -> None:
        self._failed[id(observer)] = observer
        name = f"the loop observer {type(observer).__name__}"
        self._note_gap(observer, f"{name} failed: {describe(error)}")
        self._on_failure(name, error)

    def _note_gap(self, observer: LoopObserver, reason: str) -> None:
        kinds = [getattr(measure, "kind", str(measure)) for measure in observer.measures]
        for kind in kinds or [type(observer).__name__]:
            self.unobserved.setdefault(kind, reason)


def _measurements_of(observer: LoopObserver) -> list[Encoded]:
    """Return a copy of the observer's facts, records and series."""
    found = [*observer.fact_counter.facts(), *observer.measurements()]
    if len(found) > _MOST_RECORDS:
        raise ValueError(f"an observer may return at most {_MOST_RECORDS:,} measurements")
    return [encoded(record) for record in found]


def _subscriptions(kind: type[LoopObserver]) -> list[tuple[str, type[Event], int | None]]:
    """Return each method's name with an event that it listens to, and how often."""
    members: dict[str, object] = {}
    for base in reversed(kind.__mro__):
        members.update(vars(base))
    return [
        (name, event, every) for name, member in members.items() for event, every in getattr(member, "listens_to", ())
    ]
