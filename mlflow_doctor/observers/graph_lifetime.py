"""Observes how long the autograd graphs of sampled steps stay alive."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from mlflow_doctor import events
from mlflow_doctor.core.evidence.measurement import Measurement
from mlflow_doctor.core.evidence.state import Release, RetainedGraphs
from mlflow_doctor.observing import LoaderPass, LoopObserver, instances_of, leaves, listen, operations

_MOST_GRAPHS = 16
_YOUNGEST_WORTH_JUDGING = 16
_FEWEST_WORTH_JUDGING = 2


class _Followed(NamedTuple):
    step: int
    lifetime: weakref.ref[object]
    location: str
    source: LoaderPass | None


class GraphLifetime(LoopObserver):
    """Follows the last layer of each sampled graph, since both a kept loss and a kept output hold that."""

    measures = (RetainedGraphs,)

    def __init__(self) -> None:
        self._graphs: deque[_Followed] = deque()
        self._found: RetainedGraphs | None = None
        self._checked_at = 0
        self._source: LoaderPass | None = None
        """The step of the latest count, and the pass that fed it."""

    @listen(events.GraphWalked)
    def follow(self, event: events.GraphWalked) -> None:
        layers = event.graph.of(*operations.PRODUCTS, operations.COMPILED)
        if layers and self.loop.backwards_in_step == 1:
            last = max(layers, key=lambda node: node.order)
            self._graphs.append(_Followed(self.loop.step, last.lifetime(), self.loop.user_line(), self.loop.feeding))
        if len(self._graphs) > _MOST_GRAPHS:
            # It takes graphs of all ages to tell a sum from a window, so the one nearest to another is left out.
            steps = [graph.step for graph in self._graphs]
            del self._graphs[min(range(1, len(steps)), key=lambda place: steps[place] - steps[place - 1])]

    @listen(events.LightCheck)
    def count_alive(self, event: events.LightCheck) -> None:
        if self._found is None:
            self._found = RetainedGraphs(step=0, graphs=0, age=0, location="")
        if not self._found.release:
            self._found.release = self._release()
            if self._found.release:
                self.loop.request_check()
        self._checked_at = self.loop.step
        self._source = self.loop.feeding

        # One graph that is kept among others that go is no leak.
        while any(graph.lifetime() is None for graph in self._graphs):
            self._graphs.popleft()
        if not self._graphs:
            return
        worst = self._found
        oldest = self._graphs[0]
        age = self.loop.step - oldest.step
        if len(self._graphs) * age <= worst.graphs * worst.age:
            return
        self._found = replace(worst, step=oldest.step, graphs=len(self._graphs), age=age, location=oldest.location)
        if _is_worth_judging(self._found) and not _is_worth_judging(worst):
            self._found.window = _longest_window()
        has_passed_a_power_of_two = age.bit_length() > worst.age.bit_length()
        if has_passed_a_power_of_two and worst.age >= _YOUNGEST_WORTH_JUDGING:
            self.loop.request_check()

    def _release(self) -> Release:
        """Return how old graphs have gone since the latest count, if any have."""
        if not self._graphs:
            return ""
        oldest = self._graphs[0]
        reached_age = self._checked_at - oldest.step
        if oldest.lifetime() is not None or reached_age < _YOUNGEST_WORTH_JUDGING:
            return ""
        if oldest.source is not None and oldest.source is self.loop.feeding:  # Its epoch still goes on.
            return "window"
        counted = [graph for graph in self._graphs if graph.step < self._checked_at]
        gone = [graph for graph in counted if graph.lifetime() is None]
        # A window lets each graph go at the same age. A sum lets go of the young ones with the old.
        has_one_gone_young = self.loop.step - gone[-1].step < reached_age
        has_its_epoch_just_ended = oldest.source is self._source and self._source is not self.loop.feeding
        if has_one_gone_young or (len(gone) == len(counted) and has_its_epoch_just_ended):
            return "epoch"
        return "window"

    def measurements(self) -> Iterator[Measurement]:
        if self._found is not None:
            yield self._found


def _is_worth_judging(kept: RetainedGraphs) -> bool:
    return kept.graphs >= _FEWEST_WORTH_JUDGING and kept.age >= _YOUNGEST_WORTH_JUDGING


def _longest_window() -> int:
    """Return the bound of the longest deque that holds graphs, or 0. This reads every object, so it is done once."""
    windows = [each for each in instances_of(deque) if type(each) is deque and each.maxlen]
    return max((each.maxlen or 0 for each in windows if _holds_graphs(each)), default=0)


def _holds_graphs(window: deque[Any]) -> bool:
    """Return whether the newest item has a graph, by itself or in a tuple or a dictionary."""
    newest = list(window)[-1:]  # Another thread cannot change it during the copy.
    values = [value for item in newest for _, value in leaves("", item)]
    return any(type(value) is Tensor and value.grad_fn is not None for value in values)
