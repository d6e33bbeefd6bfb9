"""Observes which keys `load_state_dict` left without a value, and what state training began from."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch

from mlflow_doctor.collect.loop import events
from mlflow_doctor.collect.loop.observer import listen
from mlflow_doctor.collect.loop.values import attributes, is_a, rounded, spread
from mlflow_doctor.collect.torch.instances import descendants
from mlflow_doctor.collect.torch.loop import TorchObserver
from mlflow_doctor.core.evidence.measurement import Measurement
from mlflow_doctor.core.evidence.state import PartialLoad, TrainingStart

_MOST_LOADS, _MOST_STARTS, _KEYS_TRIED, _MOST_WORDS = 16, 8, 32, 4


class StateLoads(TorchObserver):
    measures = (PartialLoad, TrainingStart)

    def __init__(self) -> None:
        super().__init__()
        self._loads: list[tuple[weakref.ref[Any], set[str], PartialLoad]] = []
        """Each module that has keys with no value so far."""
        self._starts: list[TrainingStart] = []
        self._loaded_weights = self._is_stepping = False
        self._trained: list[Any] = []

    @listen(events.StateLoaded)
    def note_load(self, event: events.StateLoaded) -> None:
        if not is_a(event.target, torch.nn.Module):
            return
        self._loaded_weights, target = True, event.target
        earlier = next((load for load in self._loads if load[0]() is target), None)
        matched = len(event.keys) - len(event.unexpected)
        if matched or earlier:  # A load into a part of a module, or into its wrapper, may be the second try.
            self._loads = [
                load for load in self._loads if (other := load[0]()) is None or not _are_related(other, target)
            ]
        missing = set(event.missing) if earlier is None else earlier[1].intersection(event.missing)
        if not missing:
            return
        found = PartialLoad(
            type(target).__name__, self.loop.step, event.location, matched + len(event.missing) - len(missing),
            len(missing), len(event.unexpected), min(missing), next(iter(event.unexpected), ""),
        )  # fmt: skip
        _find_prefix(found, missing, event.unexpected)
        if not self.loop.step or earlier or not matched or found.would_match:
            self._loads = [*self._loads[1 - _MOST_LOADS :], (weakref.ref(target), missing, found)]

    @listen(events.StepStarted)
    def note_start(self, event: events.StepStarted) -> None:
        loop = self.loop
        if not event.leads or (self._starts and self._starts[-1].opened_at == loop.opened_at):
            return
        known = loop.known(event.optimizer)
        known.read_rates()
        is_new = not any(each.model in self._trained for each in known.few_parameters)
        self._trained = [each.model for each in known.few_parameters]
        start = TrainingStart(
            loop.opened_at, loop.step, known.location, known.name, is_new, self._loaded_weights,
            _has_state(event.optimizer), False, rounded(known.rate), rounded(known.base_rate),
        )  # fmt: skip
        for scheduler in known.schedulers:
            start.scheduler, start.scheduler_position = (
                scheduler.name,
                max(start.scheduler_position, scheduler.current_position()),
            )
        self._starts, self._is_stepping = [*self._starts[1 - _MOST_STARTS :], start], True

    @listen(events.StepFinished)
    def note_state(self, event: events.StepFinished) -> None:
        if self._is_stepping and event.leads:
            self._starts[-1].keeps_state, self._is_stepping = _has_state(event.optimizer), False
            self._starts[-1].loaded_weights |= self._loaded_weights  # With a closure, backward comes inside the step.
            self._loaded_weights = False

    def measurements(self) -> Iterable[Measurement]:
        # A library may hand each part of a pipeline its own keys, of which there may be none.
        models = self.loop.modules()
        loads = [
            found
            for target, _, found in self._loads
            if found.loaded or found.unexpected or any(target() is each for each in models)
        ]
        return [*loads, *self._starts]


def _has_state(optimizer: Any) -> bool:
    states = spread(list(dict.values(attributes(optimizer).get("state", {}))), 8)
    return any(is_a(each, dict) and any(value is not None for value in dict.values(each)) for each in states)


def _are_related(first: Any, second: Any) -> bool:
    return any(each is inner for outer, inner in ((first, second), (second, first)) for _, each in descendants(outer))


def _find_prefix(found: PartialLoad, missing: set[str], unexpected: list[str]) -> None:
    """The change of prefix that would make the most keys match."""
    by_ending: dict[str, list[str]] = {}
    for key in sorted(missing):
        for prefix in _prefixes(key):
            by_ending.setdefault(key.removeprefix(prefix), []).append(prefix)
    changes = Counter(
        (remove, add)
        for key in spread(unexpected, _KEYS_TRIED)
        for remove in _prefixes(key)
        for add in by_ending.get(key.removeprefix(remove), ())[:_KEYS_TRIED]
    )
    for (remove, add), _ in changes.most_common(_MOST_WORDS):
        pairs = [(key, add + key.removeprefix(remove)) for key in unexpected if key.startswith(remove)]
        pairs = [pair for pair in pairs if pair[1] in missing]
        if len(pairs) > found.would_match:
            found.would_match, found.remove_prefix, found.add_prefix = len(pairs), remove, add
            found.unexpected_key, found.missing_key = pairs[0]


def _prefixes(key: str) -> list[str]:
    """The layer's own name is kept, or any head would match any other."""
    words = key.split(".")[:-2][:_MOST_WORDS]
    return ["".join(f"{word}." for word in words[:count]) for count in range(len(words) + 1)]
