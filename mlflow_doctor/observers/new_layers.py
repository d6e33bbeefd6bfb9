"""Notices a layer that is built inside `forward`, and so has new random weights on every step."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from mlflow_doctor import events
from mlflow_doctor.core.evidence.questions import NEW_WEIGHTS, NewWeights
from mlflow_doctor.observing import (
    Graph,
    LoopObserver,
    Node,
    WeakTensor,
    checksum,
    listen,
    operations,
    readable,
    sample,
)

_MOST_NODES = 256
_MOST_LAYERS = 4


class _Weight(NamedTuple):
    tensor: WeakTensor
    shape: list[int]
    checksum: int


class NewLayers(LoopObserver):
    """Compares a weight that belongs to no model and no optimizer with that of the sample before."""

    measures = (NEW_WEIGHTS,)

    def __init__(self) -> None:
        self._earlier: _Weight | None = None

    @listen(events.GraphWalked)
    def examine(self, event: events.GraphWalked) -> None:
        if self.loop.backwards_in_step > 1:
            return
        earlier = self._earlier
        self._earlier = None
        tensor = self._stray_weight(event.graph)
        if tensor is None or tensor.grad is not None:
            return
        weight = _Weight(WeakTensor(tensor), list(tensor.shape), checksum(sample([tensor])))
        self._earlier = weight
        if earlier is None or earlier.tensor() is tensor or earlier.shape != weight.shape:
            return
        answer = NewWeights.RANDOM
        if weight.checksum == earlier.checksum:  # A blur or an edge filter is often built that way too.
            answer = NewWeights.FIXED
        self.count(NEW_WEIGHTS, answer, location=self.loop.model_line(), shape=weight.shape)

    def _stray_weight(self, graph: Graph) -> Tensor | None:
        strays = {id(tensor) for tensor, _ in graph.parameters() if self._is_stray(tensor)}
        if not strays:
            return None
        # Meta-learning adapts a new head before its use, and random layers before any trained one augment the data.
        strays -= {id(node.weight()) for node in graph.of("Sub", "Add", "Clone")}
        layers = [node for node in graph.of(*operations.PRODUCTS) if id(node.weight()) in strays]
        return next((layer.weight() for layer in layers[:_MOST_LAYERS] if self._follows_trained_layer(layer)), None)

    def _is_stray(self, tensor: Tensor) -> bool:
        parameter = self.loop.parameter(tensor)
        is_held = parameter is not None and (parameter.model is not None or parameter.optimizer is not None)
        return not is_held and tensor.dim() > 1 and readable(tensor) is tensor

    def _follows_trained_layer(self, layer: Node) -> bool:
        nodes = [layer]
        for node in nodes:
            parameter = self.loop.parameter(node.variable)
            if parameter is not None and parameter.model is not None and parameter.optimizer is not None:
                return True
            if len(nodes) < _MOST_NODES:
                nodes.extend(node.inputs)
        return False
