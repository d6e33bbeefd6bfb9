"""Observes where a loop begins to minimise something else, as it does in a second stage of training."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import NamedTuple

from mlflow_doctor import events
from mlflow_doctor.core.evidence.measurement import Measurement
from mlflow_doctor.core.evidence.stages import LossOperations, ObjectiveChange, RisingWeights
from mlflow_doctor.observing import Graph, LoopObserver, Node, listen

_MOST_OPERATIONS = 32
"""A loss is told by this many of its last operations."""
_MOST_OBJECTIVES = 32
"""A loop with more than this builds its loss or its dataset anew all the time, which makes no stages."""
_MOST_WEIGHTINGS = 8
"""Weights that change more often than this follow a schedule, which makes no stages either."""
_FEWEST_RISES = 3
_SUMS = ("Add", "Sub")
_JUMP_SHARE = 0.25
_JUMP_CHANGES = 5
"""A loss has jumped when it rises by that share of its size, and by this many times its usual change."""
_NEW_CHANGE_WEIGHT = 0.1
_FREE_LOOKS = 10
_STEPS_TO_EARN_A_LOOK = 1000
"""A look at the graph takes milliseconds, so those outside sampled steps are rationed."""

_Terms = tuple[float, ...]
"""The weight of each term of a sum."""


class _Objective(NamedTuple):
    """What a backward minimises, as far as that shows without reading a batch."""

    data: int | None
    loss: frozenset[str]
    weights: _Terms
    line: str


class _Weights:
    """The weights of one loss's terms. Only a sudden change counts, so one that is annealed makes no stages."""

    def __init__(self) -> None:
        self._counted: list[_Terms] = []
        self._recent: deque[_Terms] = deque(maxlen=2)
        self._current: _Terms = ()
        self._rises = 0
        self._rising = RisingWeights(first_step=0, last_step=0)

    @property
    def rising(self) -> RisingWeights | None:
        return self._rising if self._rises >= _FEWEST_RISES else None

    @property
    def may_be_rising(self) -> bool:
        """Whether the weights have just risen, and it takes more looks to tell a schedule from a single change."""
        return 0 < self._rises < _FEWEST_RISES and sum(self._recent[-1]) > sum(self._recent[0])

    def settle(self, terms: _Terms, step: int) -> _Terms:
        """Take note of the weights that were just seen, and return those that count now."""
        if self._recent and sum(terms) > sum(self._recent[-1]):
            self._rises += 1
            self._rising.last_step = step
        elif not self._rises:
            self._rising.first_step = step
        were_steady = len(self._recent) == 2 and self._recent[0] == self._recent[1]
        self._recent.append(terms)
        if terms in self._counted:
            self._current = terms
        elif not self._counted or (were_steady and len(self._counted) < _MOST_WEIGHTINGS):
            self._counted.append(terms)
            self._current = terms
        return self._current


class Objectives(LoopObserver):
    """Looks at the objective on sampled steps, and at once when the loss jumps."""

    measures = (ObjectiveChange, RisingWeights, LossOperations)

    def __init__(self) -> None:
        self._changes: list[ObjectiveChange] = []
        self._changes_before: dict[_Objective, int] = {}
        """For each objective so far, the number of changes that led up to it."""
        self._latest: _Objective | None = None
        self._weights: defaultdict[frozenset[str], _Weights] = defaultdict(_Weights)
        self._seen_at = 0
        self._last_loss: float | None = None
        self._usual_change = 0.0
        self._has_jumped = False
        self._looks = 0

    @listen(events.LossRead)
    def notice_jump(self, event: events.LossRead) -> None:
        last = self._last_loss
        self._last_loss = event.value
        if last is None:
            return
        rise = event.value - last
        if rise > _JUMP_CHANGES * self._usual_change and rise > _JUMP_SHARE * abs(last):
            self._has_jumped = self._looks < _FREE_LOOKS + event.step // _STEPS_TO_EARN_A_LOOK
        elif math.isfinite(rise):
            self._usual_change += _NEW_CHANGE_WEIGHT * (abs(rise) - self._usual_change)

    @listen(events.BackwardStarted, when=lambda self: self._has_jumped)
    def look_after_jump(self, event: events.BackwardStarted) -> None:
        if self._has_jumped and not self.loop.is_sampled:
            self._looks += 1
            self._look_at(event.graph())
        self._has_jumped = False

    @listen(events.GraphWalked)
    def look_at_sample(self, event: events.GraphWalked) -> None:
        self._look_at(event.graph)

    def measurements(self) -> Iterable[Measurement]:
        names = sorted(frozenset().union(*self._weights))
        rising = filter(None, (weights.rising for weights in self._weights.values()))
        return [*self._changes, *rising, LossOperations(names)]

    def _look_at(self, graph: Graph) -> None:
        if len(self._changes_before) > _MOST_OBJECTIVES:
            self._changes = []
            return
        source = self.loop.feeding
        data = None if source is None else source.dataset
        loss = _last_operations(graph)
        weights = self._weights[loss].settle(_terms(graph), self.loop.step)
        if self._weights[loss].may_be_rising:
            self.loop.keep_sampling()
        objective = _Objective(data, loss, weights, self.loop.user_line())
        if objective in self._changes_before:
            # Objectives that take turns, as those of a GAN do, belong to one stage.
            del self._changes[self._changes_before[objective] :]
        else:
            if self._latest is not None:
                self._note_change(self._latest, objective)
            self._changes_before[objective] = len(self._changes)
        self._latest = objective
        self._seen_at = self.loop.step

    def _note_change(self, old: _Objective, new: _Objective) -> None:
        parts = [part for part in new._fields if getattr(old, part) != getattr(new, part)]
        if "loss" in parts and "weights" in parts:
            parts.remove("weights")  # Other terms have other weights, which needs no saying.
        change = ObjectiveChange(after_step=self._seen_at, step=self.loop.step, parts=parts, location=new.line)
        self._changes.append(change)


def _last_operations(graph: Graph) -> frozenset[str]:
    """Return the names of the operations between the model's last layers and the loss."""
    names = set()
    waiting = deque(graph.roots)
    for _ in range(_MOST_OPERATIONS):
        if not waiting:
            break
        node = waiting.popleft()
        names.add(node.operation)
        if node.weight() is None:
            waiting.extend(node.inputs)
    return frozenset(names)


def _terms(graph: Graph) -> _Terms:
    """Return the weight of each term that the loss is the sum of."""
    weights: list[float] = []
    waiting = deque(_without_factor(root) for root in graph.roots)
    while waiting and len(weights) + len(waiting) < _MOST_OPERATIONS:
        node = waiting.popleft()
        if node.operation in _SUMS:
            waiting.extend(node.inputs)
        else:
            weights.append(_factor(node))
    return tuple(weights)


def _without_factor(loss: Node) -> Node:
    """Return the loss before it was divided for accumulation, or scaled for float16."""
    while loss.operation in ("Mul", "Div") and len(loss.inputs) == 1:
        loss = loss.inputs[0]
    return loss


def _factor(term: Node) -> float:
    """Return the plain number that a term was multiplied by. One on a GPU is not read, since that would wait for it."""
    if term.operation != "Mul" or len(term.inputs) != 1:
        return 1.0
    factor = term.saved("other")
    if factor is None or factor.dim() or not factor.is_cpu:
        return 1.0
    return float(factor)
