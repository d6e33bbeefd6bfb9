"""Notices a layer that is built inside `forward`, and so has new random weights on every step."""

from __future__ import annotations

from mlflow_doctor.collect.loop import events
from mlflow_doctor.collect.loop.observer import listen
from mlflow_doctor.collect.loop.values import WeakTensor
from mlflow_doctor.collect.torch.graph import PRODUCTS, Node
from mlflow_doctor.collect.torch.loop import TorchObserver
from mlflow_doctor.collect.torch.tensors import checksum, readable, sample
from mlflow_doctor.core.evidence.questions import NEW_WEIGHTS, NewWeights

_MOST_NODES = 256


class NewLayers(TorchObserver):
    measures = (NEW_WEIGHTS,)
    _earlier: tuple[WeakTensor, list[int], int] | None = None
    """Such a weight at the sample before, with its shape and checksum."""

    @listen(events.GraphWalked)
    def examine(self, event: events.GraphWalked) -> None:
        if self.loop.backwards_in_step > 1:
            return
        graph, earlier, self._earlier = event.graph, self._earlier, None
        found = ((each, self.loop.registry.find(each)) for each, _ in graph.parameters())
        unheld = [each for each, record in found if record is None or not (record.model or record.optimizer)]
        if not (wanted := {id(each) for each in unheld if each.dim() > 1 and readable(each) is each}):
            return
        # Random layers are used on purpose to augment the data, and meta-learning adapts a new head before its use.
        wanted -= {id(node.weight()) for node in graph.of("Sub", "Add", "Clone")}
        layers = [node for node in graph.of(*PRODUCTS) if id(node.weight()) in wanted]
        weight = next((node.weight() for node in layers[:4] if self._follows_trained_layer(node)), None)
        if weight is None or weight.grad is not None:
            return
        shape, values = list(weight.shape), checksum(sample([weight]))
        self._earlier = WeakTensor(weight), shape, values
        if earlier is not None and earlier[0]() is not weight and earlier[1] == shape:
            # A blur or an edge filter is often built that way too, but is given the same values each time.
            answer = NewWeights.FIXED if values == earlier[2] else NewWeights.RANDOM
            self.count(NEW_WEIGHTS, answer, location=self.loop.user_line(), shape=shape)

    def _follows_trained_layer(self, layer: Node) -> bool:
        nodes = [layer]
        for node in nodes:
            if (record := self.loop.registry.find(node.variable)) and record.model and record.optimizer:
                return True
            nodes += node.inputs if len(nodes) < _MOST_NODES else ()
        return False
