"""Observes where a loop begins to minimise something else, as it does in a second stage of training."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from mlflow_doctor import events
from mlflow_doctor.core.evidence.measurement import Measurement
from mlflow_doctor.core.evidence.stages import ObjectiveChange
from mlflow_doctor.observing import Graph, LoopObserver, listen

_MOST_OPERATIONS = 32
"""A loss is told by this many of its last operations."""
_MOST_OBJECTIVES = 32
"""A loop with more than this builds its loss or its dataset anew all the time, which makes no stages."""
_JUMP_SHARE = 0.25
_JUMP_CHANGES = 5
"""A loss has jumped when it rises by that share of its size, and by this many times its usual change."""
_NEW_CHANGE_WEIGHT = 0.1
_FREE_LOOKS = 10
_STEPS_TO_EARN_A_LOOK = 1000
"""A look at the graph takes milliseconds, so those outside sampled steps are rationed."""


class _Objective(NamedTuple):
    """What a backward minimises, as far as that shows without reading a value."""

    data: int | None
    loss: frozenset[str]
    line: str


class Objectives(LoopObserver):
    """Looks at the objective on sampled steps, and at once when the loss jumps."""

    measures = (ObjectiveChange,)

    def __init__(self) -> None:
        self._changes: list[ObjectiveChange] = []
        self._changes_before: dict[_Objective, int] = {}
        """For each objective so far, the number of changes that led up to it."""
        self._latest: _Objective | None = None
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
        return self._changes

    def _look_at(self, graph: Graph) -> None:
        if len(self._changes_before) > _MOST_OBJECTIVES:
            self._changes = []
            return
        source = self.loop.feeding
        data = None if source is None else source.dataset
        objective = _Objective(data, _last_operations(graph), self.loop.user_line())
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
