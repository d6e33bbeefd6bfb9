"""Notices a layer that is built inside `forward`, and so has new random weights on every step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mlflow_doctor.collect.probe.attach.weak_tensors import WeakTensor
from mlflow_doctor.collect.probe.autograd.graph import PRODUCTS, Graph, inputs, operation, weight_of
from mlflow_doctor.collect.probe.facts import FactBook
from mlflow_doctor.collect.probe.tensors import checksum, readable, sample

_MOST_NODES = 256


class FreshLayerWatch:
    def __init__(self, book: FactBook) -> None:
        self._book = book
        self._earlier: tuple[WeakTensor, list[int], int] | None = None
        """Such a weight at the sample before, with its shape and checksum."""

    def observe(self, graph: Graph, homeless: list[Any], is_trained: Callable[[Any], bool], location: str) -> None:
        """`homeless` are the parameters in the graph that no living module or optimizer holds."""
        earlier, self._earlier = self._earlier, None
        wanted = {id(each) for each in homeless if each.dim() > 1 and readable(each) is each}
        if not wanted:
            return
        # Random layers are used on purpose to augment the data, and meta-learning adapts a new head before its use.
        wanted -= {id(weight_of(node)) for node in graph.of("Sub", "Add", "Clone")}
        layers = [node for node in graph.of(*PRODUCTS) if id(weight_of(node)) in wanted]
        weight = next((weight_of(node) for node in layers[:4] if _follows(node, is_trained)), None)
        if weight is None or weight.grad is not None:
            return
        shape, values = list(weight.shape), checksum(sample([weight]))
        self._earlier = WeakTensor(weight), shape, values
        if earlier is not None and earlier[0]() is not weight and earlier[1] == shape:
            # A blur or an edge filter is often built that way too, but is given the same values each time.
            value = "fixed" if values == earlier[2] else "random"
            self._book.note("fresh_weights", value, detail=str(shape), location=location)


def _follows(layer: Any, is_trained: Callable[[Any], bool]) -> bool:
    """Whether its input comes from a model that is being trained."""
    nodes = [layer]
    for node in nodes:
        if operation(node) == "AccumulateGrad" and is_trained(node.variable):
            return True
        nodes += inputs(node) if len(nodes) < _MOST_NODES else ()
    return False
