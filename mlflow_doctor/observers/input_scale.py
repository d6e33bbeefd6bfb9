"""Measures how large the data is where it enters the first trained layer."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch

from mlflow_doctor import events
from mlflow_doctor.core.evidence.forward import InputScale
from mlflow_doctor.core.evidence.measurement import Measurement
from mlflow_doctor.core.evidence.questions import INPUT_SCALE
from mlflow_doctor.core.series import Floats
from mlflow_doctor.observing import (
    BATCH_ELEMENTS,
    Entry,
    Graph,
    LoopObserver,
    Node,
    ParameterRecord,
    listen,
    operations,
    readable,
    rounded,
    sample,
)

_KEPT_FIRST = 10
_KEPT_LAST = 12
_MOST_LAYERS = 8
_JUMP = 4
_WEIGHT = re.compile(r"\.weight(_[ih]h(_l0)?)?$")


class _Loaded(NamedTuple):
    step: int
    size: float


class InputSize(LoopObserver):
    """Measures the root mean square of the first layer's input."""

    measures = (InputScale, INPUT_SCALE)

    def __init__(self) -> None:
        self._layers: dict[str, InputScale] = {}
        self._loaded: _Loaded | None = None
        """The DataLoader's latest batch."""

    @listen(events.BatchFetched)
    def read_batch(self, event: events.BatchFetched) -> None:
        floats = [tensor for tensor in event.record.readable_fields().values() if tensor.is_floating_point()]
        if floats:
            (values,) = sample([max(floats, key=torch.numel)], BATCH_ELEMENTS)
            self._loaded = _Loaded(self.loop.step, _size(values))

    @listen(events.GraphWalked)
    def examine(self, event: events.GraphWalked) -> None:
        loop = self.loop
        entries = list(event.graph.entries())
        entry = _numeric_entry(entries, event.graph)
        if entry is None:
            return
        (values,) = sample([entry.data], BATCH_ELEMENTS)
        size = _size(values)
        if not math.isfinite(size):
            return
        found = InputScale(
            layer=_WEIGHT.sub("", loop.name_of(entry.weight)),
            is_normalised=_is_normalised(entry.node),
            samples=[],
            low=rounded(values.min()),
            high=rounded(values.max()),
            mean=rounded(values.mean()),
            location=loop.model_line(),
            is_convolution=entry.node.operation == "Convolution",
        )
        if _follows_frozen_layers(loop.parameter(entry.weight)):
            # These are activations, which may be large by nature, from a model that may scale its own input.
            if self._loaded is None or loop.step - self._loaded.step > 1:
                return
            size = min(size, self._loaded.size)
            found.loader_size = rounded(self._loaded.size)
        elif entry is entries[0]:
            self._count(found, size)
        self._keep(found, size, entry)

    def measurements(self) -> Iterable[Measurement]:
        return self._layers.values()

    def _count(self, found: InputScale, size: float) -> None:
        self.count(
            INPUT_SCALE,
            "measured",
            names=list(filter(None, [found.layer])),
            location=found.location,
            measure=size,
            low=found.low,
            high=found.high,
            mean=found.mean,
        )

    def _keep(self, found: InputScale, size: float, entry: Entry) -> None:
        if found.layer in self._layers:
            found.samples = self._layers[found.layer].samples
            found.gain = self._layers[found.layer].gain
        elif len(self._layers) >= _MOST_LAYERS:
            return
        else:
            found.gain = _gain(entry)
        found.samples.append((self.loop.step, rounded(size)))
        del found.samples[_KEPT_FIRST:-_KEPT_LAST]
        self._layers[found.layer] = found
        recent = [earlier for _, earlier in found.samples[-_KEPT_LAST // 2 :]]
        if size > _JUMP * min(recent):
            self.loop.keep_sampling()


def _size(values: Floats) -> float:
    return math.sqrt(float(np.dot(values, values)) / len(values))


def _gain(entry: Entry) -> float | None:
    """Return the typical norm of one unit's weights, as a frozen BatchNorm scales it, or None if it cannot be read."""
    weight = entry.weight
    is_whole = readable(weight) is weight
    if not is_whole or weight.dim() < 2:
        return None
    (values,) = sample([weight])
    unit_norm = _size(values) * math.sqrt(weight.numel() / len(weight))
    return rounded(unit_norm / _expected_size(_after(entry.node)))


def _expected_size(norm: Node) -> float:
    """Return the size of input that a frozen BatchNorm's statistics were taken from, or 1 for any other operation."""
    if norm.operation not in operations.BATCH_NORMS or norm.setting("training") is not False:
        return 1.0
    mean = norm.saved("running_mean")
    variance = norm.saved("running_var")
    if mean is None or variance is None:
        return 1.0
    means, variances = sample([mean, variance])
    return max(1.0, math.sqrt(float(np.mean(means**2 + variances))))


def _numeric_entry(entries: list[Entry], graph: Graph) -> Entry | None:
    """Return the first layer that multiplies floating-point data by a weight, if all the data can be read."""
    if not entries or any(entry.data is None for entry in entries):
        return None
    others = (entry for entry in entries if entry.node.operation not in operations.EMBEDDINGS)
    first = next(others, None) or _joined_to_embeddings(graph)
    if first is None or first.node.operation not in operations.PRODUCTS or not torch.is_floating_point(first.data):
        return None
    return first


def _follows_frozen_layers(weight: ParameterRecord | None) -> bool:
    if weight is None or weight.model is None:
        return False
    return not all(parameter.is_trainable() for parameter in weight.model.parameters[: weight.position])


def _is_normalised(layer: Node) -> bool:
    """Return whether the layer's output is divided by its own spread, which a BatchNorm in eval mode does not do."""
    if layer.operation in operations.RECURRENT:
        return False
    user = _after(layer)
    return user.operation in operations.NORMS and user.setting("training") is not False


def _after(layer: Node) -> Node:
    """Return the first operation after a layer to which the size of its output can matter."""
    user = layer.user()
    if user.operation == "Add" and layer.operation == "Mm":  # That adds its bias.
        return user.user(*operations.KEEP_SCALE)
    return layer.user(*operations.KEEP_SCALE)


def _joined_to_embeddings(graph: Graph) -> Entry | None:
    """Return the layer that takes numeric columns side by side with embedded ones, as in a tabular model."""
    for joint in graph.of("Cat")[:_MOST_LAYERS]:
        has_plain_columns = len(joint.inputs) < len(joint.operands)
        if not has_plain_columns or not all(map(_is_embedded, joint.inputs)):
            continue
        layer = joint.user(*operations.DROPOUTS)
        if layer.operation in operations.PRODUCTS:
            data = layer.saved(operations.PRODUCTS[layer.operation])
            if data is not None and layer.weight() is not None:
                return Entry(layer, data, layer.weight())
    return None


def _is_embedded(node: Node) -> bool:
    node = node.unreshaped()
    while node.operation in (*operations.DROPOUTS, "Cat"):
        node = node.source
    return node.operation in operations.EMBEDDINGS
