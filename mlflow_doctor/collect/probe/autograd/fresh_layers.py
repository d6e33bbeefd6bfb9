"""Notices a layer that is built inside `forward`, and so has new random weights on every step."""

from __future__ import annotations

import weakref
from typing import Any

from mlflow_doctor.collect.probe.autograd.graph import PRODUCTS, Graph, weight_of
from mlflow_doctor.collect.probe.facts import FactBook
from mlflow_doctor.collect.probe.tensors import checksum, readable, sample


class FreshLayerWatch:
    def __init__(self, book: FactBook) -> None:
        self._book = book
        self._earlier: tuple[weakref.ref[Any], list[int], int] | None = None
        """Such a weight at the sample before, with its shape and checksum."""

    def observe(self, graph: Graph, homeless: list[Any], location: str) -> None:
        """`homeless` are the parameters in the graph that no living module or optimizer holds."""
        earlier, self._earlier = self._earlier, None
        wanted = {id(each) for each in homeless if each.dim() > 1 and readable(each) is each}
        weights = (weight_of(node) for node in graph.of(*PRODUCTS)) if wanted else ()
        weight = next((each for each in weights if id(each) in wanted), None)
        if weight is None:
            return
        shape, values = list(weight.shape), checksum(sample([weight]))
        self._earlier = weakref.ref(weight), shape, values
        if earlier is not None and earlier[0]() is not weight and earlier[1] == shape:
            # A blur or an edge filter is often built that way too, but is given the same values each time.
            value = "fixed" if values == earlier[2] else "random"
            self._book.note("fresh_weights", value, detail=str(shape), location=location)
