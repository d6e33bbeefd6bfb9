"""Hands each event to the observers that want it, and switches off an observer that fails."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from mlflow_doctor.collect.loop.events import ALWAYS_DELIVERED, Event
from mlflow_doctor.collect.loop.observer import Loop, LoopObserver
from mlflow_doctor.collect.loop.sampler import Sampler
from mlflow_doctor.core.errors import describe
from mlflow_doctor.core.evidence.store import Encoded, encoded
from mlflow_doctor.core.signals import reraise_if_from_signal

_Listener = tuple[LoopObserver, Callable[[Any], None], int]
"""An observer, its method, and every how many steps it is called."""

_MOST_RECORDS = 1000
"""Of one observer. The evidence is stored with the run, and is written again at each new finding."""
# A plugin that calls `sys.exit` must not end the user's training.
_FAILURES = (Exception, SystemExit)


class EventDispatcher:
    def __init__(self, loop: Loop, sampler: Sampler, on_failure: Callable[[str, BaseException], None]) -> None:
        self.unobserved: dict[str, str] = {}
        """Why each kind that a failed observer measures is missing."""
        self._loop, self._sampler, self._on_failure = loop, sampler, on_failure
        self._observers: list[LoopObserver] = []
        self._failed: dict[int, LoopObserver] = {}
        """By id, since a plugin's observer need not be hashable."""
        self.frequent: dict[type, list[_Listener]] = {}
        """It has only the events that someone listens to on unsampled steps."""
        self._sampled: dict[type, list[_Listener]] = {}
        self._heard: list[_Listener] = []
        self._current: LoopObserver | None = None

    def add(self, observers: Iterable[LoopObserver]) -> None:
        for observer in observers:
            observer.loop = self._loop
            self._observers.append(observer)
            methods = {name: each for base in type(observer).__mro__[::-1] for name, each in vars(base).items()}
            for name, method in methods.items():
                for event, every in getattr(method, "listens_to", ()):
                    every = 1 if event in ALWAYS_DELIVERED else every
                    table = self.frequent if every else self._sampled
                    table.setdefault(event, []).append((observer, getattr(observer, name), every or 1))

    def hear_every_step(self, method: Any, is_wanted: bool) -> None:
        """Have a listener of sampled steps called on the others too, or no longer. Each such call costs every step."""
        source, target = (self._sampled, self.frequent) if is_wanted else (self.frequent, self._sampled)
        for event, _ in method.listens_to:
            if moved := [each for each in source.get(event, ()) if each[1] == method]:
                _remove(source, event, moved)
                target[event] = [*target.get(event, ()), *moved]

    def wants(self, event: type[Event]) -> bool:
        """Whether anyone may hear the event on this step."""
        return self._sampler.sampling or event in self.frequent

    def emit(self, event: Event, may_sample: bool = True) -> None:
        """`may_sample` is false for an event that is not to be examined even if its step is sampled."""
        self._heard = self.frequent.get(type(event), [])
        if self._heard:
            self._call(self._heard, event)
        # One of those may have asked for samples, which then begin with this very event.
        if may_sample and self._sampler.sampling:
            self.emit_sampled(event)

    def emit_sampled(self, event: Event) -> None:
        # A listener that has just stopped hearing every step has had this event already.
        listeners = [each for each in self._sampled.get(type(event), ()) if each not in self._heard]
        if listeners:
            with np.errstate(all="ignore"):  # NumPy's warnings about a NaN would reach the user's console.
                self._call(listeners, event)

    def guarded(self, callback: Callable[[Any], None]) -> Callable[[Any], None]:
        """A callback whose failure counts against the observer that is being called now."""
        observer = self._current
        assert observer is not None
        return np.errstate(all="ignore")(partial(self._call, [(observer, callback, 1)]))

    def _call(self, listeners: list[_Listener], argument: Any) -> None:
        for observer, method, every in listeners:
            if (not self._loop.step % every or self._sampler.sampling) and id(observer) not in self._failed:
                self._current = observer
                try:
                    method(argument)
                except _FAILURES as error:
                    reraise_if_from_signal()
                    self._switch_off(observer, error)

    def _switch_off(self, observer: LoopObserver, error: BaseException) -> None:
        self._failed[id(observer)] = observer
        for event, listeners in list(self.frequent.items()):
            _remove(self.frequent, event, [each for each in listeners if each[0] is observer])
        name = f"the loop observer {type(observer).__name__}"
        for kind in [getattr(each, "kind", str(each)) for each in observer.measures] or [type(observer).__name__]:
            self.unobserved.setdefault(kind, f"{name} failed: {describe(error)}")
        self._on_failure(name, error)

    def measurements(self) -> list[Encoded]:
        """Return a copy of each observer's records and series. What one found before it failed still counts."""
        measured = []
        for observer in self._observers:
            try:
                found = [encoded(each) for each in observer.measurements()]
                if len(found) > _MOST_RECORDS:
                    raise ValueError(f"an observer may return at most {_MOST_RECORDS:,} measurements")
            except _FAILURES as error:
                reraise_if_from_signal()
                self._switch_off(observer, error)
                self._observers = [each for each in self._observers if each is not observer]
                continue
            measured += found
        return measured


def _remove(table: dict[type, list[_Listener]], event: type, listeners: list[_Listener]) -> None:
    table[event] = [each for each in table[event] if each not in listeners]
    if not table[event]:
        del table[event]
