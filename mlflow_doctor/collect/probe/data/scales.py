"""Measures how large the data is where it enters the model."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from mlflow_doctor.collect.probe.autograd.graph import (
    EMBEDDINGS,
    NORMS,
    PRODUCTS,
    RECURRENT,
    RESHAPES,
    Entry,
    Graph,
    inputs,
    operation,
    saved,
    source,
    unreshaped,
    weight_of,
)
from mlflow_doctor.collect.probe.facts import FactBook
from mlflow_doctor.collect.probe.modules.models import Parameter
from mlflow_doctor.collect.probe.tensors import sample

_LARGE = 20.0
_ELEMENTS = 512
_DROPOUTS = ("Mul", "NativeDropout")
_WEIGHT = re.compile(r"\.weight(_[ih]h(_l0)?)?$")


class ScaleWatch:
    def __init__(self, book: FactBook) -> None:
        self._book = book
        self._is_hidden = False
        """Whether frozen layers keep the data out of the graph, so that the loader's batches must be measured."""
        self._loaded: tuple[int, float] | None = None
        """The step and the size of the latest such batch."""

    def read_batch(self, fields: list[Any], rows: Any) -> None:
        if self._is_hidden:
            floats = [pair for pair in zip(fields, rows, strict=False) if pair[0].is_floating_point()]
            largest = max(floats, key=lambda pair: pair[0].numel(), default=None)
            self._loaded = None if largest is None else (self._book.step, _size(largest[1]))

    def observe(
        self, graph: Graph, entries: list[Entry], first: Any, find: Callable[[Any], Parameter | None], location: str
    ) -> None:
        """`first` is a sample of the first entry's data."""
        entry = next((each for each in entries if operation(each.node) not in EMBEDDINGS), None)
        entry = entry or _joined_to_embeddings(graph)
        if entry is None or operation(entry.node) not in PRODUCTS or not entry.data.is_floating_point():
            return
        values = first if entry is entries[0] else sample([entry.data], _ELEMENTS)[0]
        size, weight = _size(values), find(entry.weight)
        if not math.isfinite(size):
            return
        low, high = values.min(), values.max()
        detail = f"values from {low:.3g} to {high:.3g}, with mean {values.sum() / len(values):.3g}"
        names = [_WEIGHT.sub("", weight.name)] if weight else []
        if weight is not None and weight.position and _follows_frozen_layers(weight):
            # These are activations, which may be large by nature, from a model that may scale its own input.
            self._is_hidden = True
            if self._loaded is None or self._book.step - self._loaded[0] > 1:
                return
            size, detail = min(size, self._loaded[1]), f"{detail}, from data of size {self._loaded[1]:.3g}"
        elif entry is entries[0]:
            self._book.note("input_scale", "measured", names=names, location=location, detail=detail, measure=size)
        # Pretrained weights and whatever serves the model expect scaled pixels, whether or not a norm follows.
        are_pixels = low >= 0 and 200 < high <= 255
        when = "" if are_pixels or not _is_normalised(graph, entry.node) else "a normalisation follows"
        value, layer = "large" if size > _LARGE else "usual", "".join(names)
        self._book.note("input_size", value, layer, when, names=names, location=location, detail=detail, measure=size)


def _size(values: Any) -> float:
    return math.sqrt(float(np.dot(values, values)) / len(values))


def _follows_frozen_layers(weight: Parameter) -> bool:
    earlier = weight.model.parameters[: weight.position] if weight.model else []
    return any(not getattr(each.tensor(), "requires_grad", True) for each in earlier)


def _user(graph: Graph, node: Any, passing: tuple[str, ...]) -> Any:
    node = graph.consumer.get(node)
    while operation(node) in RESHAPES or operation(node) in passing:
        node = graph.consumer.get(node)
    return node


def _is_normalised(graph: Graph, layer: Any) -> bool:
    """Whether the layer's output is divided by its own spread, which a BatchNorm in eval mode does not do."""
    if operation(layer) in RECURRENT:
        return False
    user = _user(graph, layer, ())
    if operation(user) == "Add" and operation(layer) == "Mm":  # its bias
        user = _user(graph, user, ())
    return operation(user) in NORMS and getattr(user, "_saved_training", True)


def _joined_to_embeddings(graph: Graph) -> Entry | None:
    """The layer that takes numeric columns side by side with embedded ones, as in a tabular model."""
    for joint in graph.of("Cat")[:8]:
        parts = inputs(joint)
        if len(parts) < len(joint.next_functions) and all(map(_is_embedded, parts)):
            layer = _user(graph, joint, _DROPOUTS)
            data = saved(layer, PRODUCTS[operation(layer)]) if operation(layer) in PRODUCTS else None
            if data is not None and (weight := weight_of(layer)) is not None:
                return Entry(layer, data, weight)
    return None


def _is_embedded(node: Any) -> bool:
    node = unreshaped(node)
    while operation(node) in (*_DROPOUTS, "Cat"):
        node = source(node)
    return operation(node) in EMBEDDINGS
