"""Measures how large the data is where it enters the first trained layer."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from mlflow_doctor.collect.loop import events
from mlflow_doctor.collect.loop.observer import listen
from mlflow_doctor.collect.loop.values import rounded
from mlflow_doctor.collect.torch.batch_data import ELEMENTS, readable_fields
from mlflow_doctor.collect.torch.graph import EMBEDDINGS, NORMS, PRODUCTS, RECURRENT, Entry, Graph, Node
from mlflow_doctor.collect.torch.loop import TorchObserver
from mlflow_doctor.collect.torch.tensors import sample
from mlflow_doctor.core.evidence.forward import InputScale
from mlflow_doctor.core.evidence.measurement import Measurement
from mlflow_doctor.core.evidence.questions import INPUT_SCALE

_KEPT_FIRST, _KEPT_LAST, _MOST_LAYERS = 10, 12, 8
_JUMP = 4
_DROPOUTS = ("Mul", "NativeDropout")
_WEIGHT = re.compile(r"\.weight(_[ih]h(_l0)?)?$")


class InputSize(TorchObserver):
    measures = (InputScale, INPUT_SCALE)

    def __init__(self) -> None:
        super().__init__()
        self._layers: dict[str, InputScale] = {}
        self._loaded: tuple[int, float] | None = None
        """The step and the size of the latest batch."""

    @listen(events.BatchFetched)
    def read_batch(self, event: events.BatchFetched) -> None:
        source = self.loop.loaders.fetching
        fields = readable_fields(source.latest).values() if source and source.latest else ()
        if floats := [each for each in fields if each.is_floating_point()]:
            self._loaded = self.loop.step, _size(sample([max(floats, key=lambda each: each.numel())], ELEMENTS)[0])

    @listen(events.GraphWalked)
    def examine(self, event: events.GraphWalked) -> None:
        loop, entries = self.loop, list(event.graph.entries())
        if not entries or any(each.data is None for each in entries):
            return
        entry = next((each for each in entries if each.node.operation not in EMBEDDINGS), None)
        entry = entry or _joined_to_embeddings(event.graph)
        if entry is None or entry.node.operation not in PRODUCTS or not entry.data.is_floating_point():
            return
        values, record = sample([entry.data], ELEMENTS)[0], loop.registry.find(entry.weight)
        if not math.isfinite(size := _size(values)):
            return
        layer, location, loaded = _WEIGHT.sub("", record.name) if record else "", loop.user_line(), None
        low, high, mean = (rounded(each) for each in (values.min(), values.max(), values.mean()))
        before = record.model.parameters[: record.position] if record and record.model else []
        if not all(each.is_trainable() for each in before):
            # These are activations, which may be large by nature, from a model that may scale its own input.
            if self._loaded is None or loop.step - self._loaded[0] > 1:
                return
            size, loaded = min(size, self._loaded[1]), rounded(self._loaded[1])
        elif entry is entries[0]:
            names = [layer] if layer else []
            self.count(
                INPUT_SCALE, "measured", names=names, location=location, measure=size, low=low, high=high, mean=mean
            )
        if layer in self._layers or len(self._layers) < _MOST_LAYERS:
            samples = self._layers[layer].samples if layer in self._layers else []
            samples = [*samples[:_KEPT_FIRST], *samples[_KEPT_FIRST:][1 - _KEPT_LAST :], (loop.step, rounded(size))]
            self._layers[layer] = InputScale(
                layer, _is_normalised(entry.node), samples, low, high, mean, location, loaded
            )
            if size > _JUMP * min(earlier for _, earlier in samples[-_KEPT_LAST // 2 :]):
                loop.keep_sampling()

    def measurements(self) -> Iterable[Measurement]:
        return [*super().measurements(), *self._layers.values()]


def _size(values: Any) -> float:
    return math.sqrt(float(np.dot(values, values)) / len(values))


def _is_normalised(layer: Node) -> bool:
    """Whether the layer's output is divided by its own spread, which a BatchNorm in eval mode does not do."""
    user = layer.user()
    if user.operation == "Add" and layer.operation == "Mm":  # That adds its bias.
        user = user.user()
    return layer.operation not in RECURRENT and user.operation in NORMS and user.setting("training") is not False


def _joined_to_embeddings(graph: Graph) -> Entry | None:
    """The layer that takes numeric columns side by side with embedded ones, as in a tabular model."""
    for joint in graph.of("Cat")[:8]:
        if len(joint.inputs) < len(joint.operands) and all(map(_is_embedded, joint.inputs)):
            layer = joint.user(*_DROPOUTS)
            data = layer.saved(PRODUCTS[layer.operation]) if layer.operation in PRODUCTS else None
            if data is not None and (weight := layer.weight()) is not None:
                return Entry(layer, data, weight)
    return None


def _is_embedded(node: Node) -> bool:
    node = node.unreshaped()
    while node.operation in (*_DROPOUTS, "Cat"):
        node = node.source
    return node.operation in EMBEDDINGS
