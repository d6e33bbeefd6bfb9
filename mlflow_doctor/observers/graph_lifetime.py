"""Observes how long the autograd graphs of sampled steps stay alive."""

from __future__ import annotations

import gc
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from mlflow_doctor import events
from mlflow_doctor.core.evidence.measurement import Measurement
from mlflow_doctor.core.evidence.state import Release, RetainedGraphs
from mlflow_doctor.observing import LoaderPass, LoopObserver, creation_order, instances_of, leaves, listen, operations

_MOST_GRAPHS = 16
_YOUNGEST_WORTH_JUDGING = 16
_FEWEST_WORTH_JUDGING = 2
_MOST_ITEMS_A_STEP = 64


class _Followed(NamedTuple):
    step: int
    lifetime: weakref.ref[object]
    location: str
    source: LoaderPass | None
    operations: int
    order: int
    """That of its last layer, among all operations of autograd."""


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
            size = sum(len(nodes) for name, nodes in event.graph.nodes.items() if name != operations.LEAF)
            loop = self.loop
            self._graphs.append(_Followed(loop.step, last.lifetime(), loop.user_line(), loop.feeding, size, last.order))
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
        self._found.operations = oldest.operations
        self._found.is_in_its_epoch = oldest.source is not None and oldest.source is self.loop.feeding
        if _is_worth_judging(self._found) and not _is_worth_judging(worst):
            _find_holders(self._found, since=oldest.order)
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


def _find_holders(kept: RetainedGraphs, since: int) -> None:
    """Note the deques and the lists whose newest item has a graph. This reads every object, so it is done once."""
    for holder in instances_of(deque, list):
        if type(holder) is deque and holder.maxlen and _has_graph(list(holder)[-1:], since):
            kept.window = max(kept.window, holder.maxlen)
        elif type(holder) is list and kept.age <= len(holder) <= _MOST_ITEMS_A_STEP * kept.age:
            # Another thread may be filling it from C, and only the collector's walk is safe with its empty places.
            kept.is_listed |= _has_graph(gc.get_referents(holder)[:1], since)


def _has_graph(items: list[object], since: int) -> bool:
    """Return whether an item, or a field of it, has a graph. One from before `since` is left from other work."""
    values = [value for item in items for _, value in leaves("", item)]
    nodes = [value.grad_fn for value in values if type(value) is Tensor]
    return any(node is not None and creation_order(node) >= since for node in nodes)
