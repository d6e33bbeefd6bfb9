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
_RISES_PER_FALL = 2
"""A weight that is drawn at random, or counts a batch's tokens, falls as often as it rises. A schedule seldom does."""
_STILL_SHARE = 0.1
"""A schedule is over once the weights have held still for this share of the time that they took to rise."""
_SUMS = ("Add", "Sub")
_SCALINGS = ("Mul", "Div")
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
        self._falls = 0
        self._highest = -math.inf
        self._before_rising: _Terms = ()
        self._rising = RisingWeights(first_step=0, last_step=0)

    @property
    def rising(self) -> RisingWeights | None:
        is_schedule = self._rises >= _FEWEST_RISES + _RISES_PER_FALL * self._falls
        return self._rising if is_schedule else None

    @property
    def may_be_rising(self) -> bool:
        """Whether the weights have just risen, and it takes more looks to tell a schedule from a single change."""
        return 0 < self._rises < _FEWEST_RISES and sum(self._recent[-1]) > sum(self._recent[0])

    @property
    def latest_growth(self) -> float | None:
        return _growth(self._recent[0], self._recent[-1])

    def settle(self, terms: _Terms, step: int) -> _Terms:
        """Take note of the weights that were just seen, and return those that count now."""
        self._follow(terms, step)
        is_sudden = len(self._recent) == 2 and self._recent[0] == self._recent[1] != terms
        self._recent.append(terms)
        if terms in self._counted:
            self._current = terms
        elif not self._counted or (is_sudden and len(self._counted) < _MOST_WEIGHTINGS):
            self._counted.append(terms)
            self._current = terms
        return self._current

    def _follow(self, terms: _Terms, step: int) -> None:
        rising = self._rising
        previous = self._recent[-1] if self._recent else terms
        if sum(terms) > sum(previous):
            self._rises += 1
            rising.last_step = step
            if sum(terms) >= self._highest:
                self._highest = sum(terms)
                rising.growth = _growth(self._before_rising, terms)
        elif not self._rises:
            self._before_rising = terms
            rising.first_step = step
        elif sum(terms) < sum(previous):
            self._falls += 1
        rising.is_over = step - rising.last_step > _STILL_SHARE * (rising.last_step - rising.first_step)


def _growth(old: _Terms, new: _Terms) -> float | None:
    """Return the largest factor by which a weight has grown, or None if no factor turns the old ones into the new."""
    if len(old) != len(new):
        return None
    grown = [(before, after) for before, after in zip(old, new, strict=True) if after > before]
    if any(before == 0 for before, _ in grown):
        return None
    return max((after / before for before, after in grown), default=1.0)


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
        if parts == ["weights"]:
            change.growth = self._weights[new.loss].latest_growth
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
    while loss.operation in _SCALINGS and len(loss.inputs) == 1:
        loss = loss.inputs[0]
    return loss


def _factor(term: Node) -> float:
    """Return the size of the plain numbers that a term was multiplied by, as `beta * -0.5 * kl / rows` has three."""
    product = 1.0
    while term.operation in _SCALINGS and len(term.inputs) == 1:
        product *= _multiplier(term)
        term = term.inputs[0]
    return abs(product)


def _multiplier(scaling: Node) -> float:
    """Return the number that one operation multiplies by. One on a GPU is not read, since that would wait for it."""
    number = scaling.saved("other")
    if number is None or number.dim() or not number.is_cpu or number.requires_grad:
        return 1.0
    if scaling.operation == "Div":
        return float(number.double().reciprocal())
    return float(number)
