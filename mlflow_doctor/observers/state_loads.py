"""Observes which keys `load_state_dict` left without a value, and what state training began from."""

from __future__ import annotations

import weakref
from collections import Counter, deque
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn
from torch.optim import Optimizer

from mlflow_doctor import events
from mlflow_doctor.core.evidence.measurement import Measurement
from mlflow_doctor.core.evidence.state import PartialLoad, TrainingStart
from mlflow_doctor.observing import (
    LoopObserver,
    ModelRecord,
    OptimizerRecord,
    attributes,
    descendants,
    is_a,
    listen,
    rounded,
    spread,
)

_MOST_LOADS = 16
_CHANGES_OF_A_NEW_MODEL = 30
_MOST_STARTS = 8
_STATES_TRIED = 8
_KEYS_TRIED = 32
_MOST_WORDS = 4
_PREFIXES_TRIED = 4


class _Load(NamedTuple):
    """A module that has keys with no value so far."""

    module: weakref.ref[nn.Module]
    missing: set[str]
    found: PartialLoad


class StateLoads(LoopObserver):
    """Records partial loads, and the first step after each opening of the run."""

    measures = (PartialLoad, TrainingStart)

    def __init__(self) -> None:
        self._loads: list[_Load] = []
        self._starts: deque[TrainingStart] = deque(maxlen=_MOST_STARTS)
        self._loaded: deque[weakref.ref[nn.Module]] = deque(maxlen=_MOST_LOADS)
        """The modules that have been given a state dict since training last began."""
        self._load_line = ""
        self._is_in_first_step = False
        self._trained: list[ModelRecord | None] = []

    @listen(events.StateLoaded)
    def note_load(self, event: events.StateLoaded) -> None:
        module = event.target
        if not is_a(module, nn.Module):
            return
        self._loaded.append(weakref.ref(module))
        self._load_line = event.location
        earlier = next((load for load in self._loads if load.module() is module), None)
        matched = len(event.keys) - len(event.unexpected)
        if matched or earlier:  # A load into a part of a module, or into its wrapper, may be the second try.
            self._loads = [load for load in self._loads if not _are_related(load.module(), module)]
        missing = set(event.missing)
        if earlier is not None:
            missing &= earlier.missing
        if not missing:
            return

        found = PartialLoad(
            module=type(module).__name__,
            step=self.loop.step,
            location=event.location,
            loaded=matched + len(event.missing) - len(missing),
            missing=len(missing),
            unexpected=len(event.unexpected),
            missing_key=min(missing),
            unexpected_key=next(iter(event.unexpected), ""),
        )
        _find_prefix(found, missing, event.unexpected)
        if not self.loop.step or earlier or not matched or found.would_match:
            self._loads = [*self._loads, _Load(weakref.ref(module), missing, found)][-_MOST_LOADS:]

    @listen(events.StepStarted)
    def note_start(self, event: events.StepStarted) -> None:
        loop = self.loop
        if not event.leads or (self._starts and self._starts[-1].opened_at == loop.opened_at):
            return
        optimizer = loop.optimizer(event.optimizer)
        models = [parameter.model for parameter in optimizer.few_parameters]
        start = TrainingStart(
            opened_at=loop.opened_at,
            step=loop.step,
            location=self._load_line or optimizer.location,
            optimizer=optimizer.name,
            is_new_model=not any(model in self._trained for model in models) and not _was_trained_before(optimizer),
            loaded_weights=self._was_loaded(optimizer),
            had_state=_has_state(event.optimizer),
            keeps_state=False,
            rate=rounded(optimizer.rates.latest),
            base_rate=rounded(optimizer.rates.base),
        )
        for scheduler in optimizer.schedulers:
            start.scheduler = scheduler.name
            start.scheduler_position = max(start.scheduler_position, scheduler.position())
        self._starts.append(start)
        self._trained = models
        self._is_in_first_step = True

    @listen(events.StepFinished)
    def note_state(self, event: events.StepFinished) -> None:
        if not self._is_in_first_step or not event.leads:
            return
        start = self._starts[-1]
        start.keeps_state = _has_state(event.optimizer)
        # With a closure, earlier loads are told of inside the step.
        start.loaded_weights = self._was_loaded(self.loop.optimizer(event.optimizer))
        self._is_in_first_step = False
        self._loaded.clear()
        self._load_line = ""

    def measurements(self) -> Iterator[Measurement]:
        models = self.loop.modules()
        for load in self._loads:
            # A library may hand each part of a pipeline its own keys, of which there may be none.
            had_keys = load.found.loaded or load.found.unexpected
            if had_keys or any(load.module() is model for model in models):
                yield load.found
        yield from self._starts

    def _was_loaded(self, optimizer: OptimizerRecord) -> bool:
        """Return whether loads have covered all that it trains, as those of a target network or a backbone do not."""
        loaded = [reference() for reference in self._loaded]
        covered = {id(part) for module in loaded if module is not None for _, part in descendants(module)}
        owners = [parameter.module() for parameter in optimizer.parameters if parameter.is_trainable()]
        return bool(loaded) and all(id(owner) in covered for owner in owners if owner is not None)


def _was_trained_before(optimizer: OptimizerRecord) -> bool:
    """Return whether its weights have been changed in place more often than building and loading a model does."""
    return min((parameter.changes() for parameter in optimizer.few_parameters), default=0) > _CHANGES_OF_A_NEW_MODEL


def _has_state(optimizer: Optimizer) -> bool:
    states = list(dict.values(attributes(optimizer).get("state", {})))
    for state in spread(states, _STATES_TRIED):
        if is_a(state, dict) and any(value is not None for value in dict.values(state)):
            return True
    return False


def _are_related(first: nn.Module | None, second: nn.Module) -> bool:
    return first is not None and (_contains(first, second) or _contains(second, first))


def _contains(outer: nn.Module, inner: nn.Module) -> bool:
    return any(module is inner for _, module in descendants(outer))


def _find_prefix(found: PartialLoad, missing: set[str], unexpected: list[str]) -> None:
    """Fill in the change of prefix that would make the most keys match."""
    by_ending: dict[str, list[str]] = {}
    for key in sorted(missing):
        for prefix in _prefixes(key):
            by_ending.setdefault(key.removeprefix(prefix), []).append(prefix)
    changes: Counter[tuple[str, str]] = Counter()
    for key in spread(unexpected, _KEYS_TRIED):
        for remove in _prefixes(key):
            for add in by_ending.get(key.removeprefix(remove), [])[:_KEYS_TRIED]:
                changes[remove, add] += 1

    for (remove, add), _ in changes.most_common(_PREFIXES_TRIED):
        renamed = {key: add + key.removeprefix(remove) for key in unexpected if key.startswith(remove)}
        matching = [key for key, new_key in renamed.items() if new_key in missing]
        if len(matching) > found.would_match:
            found.would_match = len(matching)
            found.remove_prefix = remove
            found.add_prefix = add
            found.unexpected_key = matching[0]
            found.missing_key = renamed[matching[0]]


def _prefixes(key: str) -> list[str]:
    """Return what might be taken off the key. The layer's own name is kept, or any head would match any other."""
    words = key.split(".")[:-2][:_MOST_WORDS]
    return ["".join(f"{word}." for word in words[:count]) for count in range(len(words) + 1)]
