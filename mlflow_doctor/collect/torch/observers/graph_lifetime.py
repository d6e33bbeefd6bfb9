"""Observes how long the autograd graphs of sampled steps stay alive."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Iterable

from mlflow_doctor.collect.loop import events
from mlflow_doctor.collect.loop.observer import listen
from mlflow_doctor.collect.torch.graph import COMPILED, PRODUCTS
from mlflow_doctor.collect.torch.loop import LightCheck, TorchObserver
from mlflow_doctor.core.evidence.measurement import Measurement
from mlflow_doctor.core.evidence.state import RetainedGraphs

_MOST_GRAPHS = 16


class GraphLifetime(TorchObserver):
    measures = (RetainedGraphs,)

    def __init__(self) -> None:
        super().__init__()
        self._graphs: deque[tuple[int, weakref.ref[object], str]] = deque()
        self._found: RetainedGraphs | None = None

    @listen(events.GraphWalked)
    def follow(self, event: events.GraphWalked) -> None:
        """The last layer is followed, since both a kept loss and a kept output hold it."""
        layers = event.graph.of(*PRODUCTS, COMPILED)
        if layers and self.loop.backwards_in_step == 1 and len(self._graphs) < _MOST_GRAPHS:
            last = max(layers, key=lambda node: node.order)
            self._graphs.append((self.loop.step, last.lifetime(), self.loop.user_line()))

    @listen(LightCheck, every=1)
    def count_alive(self, event: LightCheck) -> None:
        graphs = self._graphs
        # One graph that is kept among others that go is no leak.
        while any(alive() is None for _, alive, _ in graphs):
            graphs.popleft()
        self._found = self._found or RetainedGraphs(0, 0, 0, "")
        if graphs and len(graphs) * (age := self.loop.step - graphs[0][0]) > self._found.graphs * self._found.age:
            if age.bit_length() > self._found.age.bit_length() > 4:
                self.loop.request_check()
            self._found = RetainedGraphs(graphs[0][0], len(graphs), age, graphs[0][2])

    def measurements(self) -> Iterable[Measurement]:
        return [self._found] if self._found else []
