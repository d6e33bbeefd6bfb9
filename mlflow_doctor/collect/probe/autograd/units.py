"""Follows which ReLU units have stopped firing."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from mlflow_doctor.collect.probe.autograd.graph import (
    BATCH_NORMS,
    PRODUCTS,
    Graph,
    inputs,
    operation,
    saved,
    source,
    weight_of,
)
from mlflow_doctor.collect.probe.facts import FactBook, spread
from mlflow_doctor.core.loop import Units

_LAYERS_A_SAMPLE = 8
_MOST_LAYERS = 32
_MOST_UNITS = 256
_MOST_ELEMENTS = 32_768
_SAMPLES = 8
_MOST_HOPS = 24


class UnitWatch:
    def __init__(self, book: FactBook) -> None:
        self._book = book
        self._layers: dict[str, deque[tuple[int, int, Any]]] = {}
        """The latest samples of each layer: the step, the number of examples, and which units fired."""

    def observe(self, graph: Graph, name: Callable[[Any], list[str]]) -> None:
        seen: dict[str, tuple[int, Any]] = {}
        capped = [node for node in spread(graph.of("Hardtanh"), _LAYERS_A_SAMPLE) if node._saved_min_val == 0]  # ReLU6
        for node in spread(graph.of("Relu") + capped, _LAYERS_A_SAMPLE):
            layer = source(node)  # a ReLU with no layer right before it may be a hinge loss, which should be 0
            if operation(layer) in ("Mul", "NativeDropout") and len(inputs(layer)) == 1:  # dropout
                layer = source(layer)
            names = [] if layer is None or operation(layer) == "CompiledFunction" else name(weight_of(layer))
            output = saved(node, "self" if node in capped else "result") if names else None
            if output is None or output.dim() < 2:
                continue
            axis = 1 if operation(layer) in ("Convolution", *BATCH_NORMS) else output.dim() - 1
            output = _corner(output, axis)
            peaks = output.amax([each for each in range(output.dim()) if each != axis]).cpu()
            fired = ~((peaks.float() if peaks.dtype is torch.bfloat16 else peaks).numpy() <= 0)  # NaN is not silence
            if 0 < np.count_nonzero(fired) < len(fired) / 2 and _is_output(graph, node):
                fired[:] = True  # the targets may well be 0, so only a wholly silent output is dead
            examples = output.shape[0] if axis == 1 else output.numel() // len(fired)
            earlier, also_fired = seen.get(names[0], (0, fired))  # a layer may be used more than once
            if len(also_fired) == len(fired):
                seen[names[0]] = earlier + examples, fired | also_fired
        for layer_name, (examples, fired) in seen.items():
            if layer_name in self._layers or len(self._layers) < _MOST_LAYERS:
                samples = self._layers.setdefault(layer_name, deque(maxlen=_SAMPLES))
                if samples and len(samples[-1][2]) != len(fired):
                    samples.clear()
                samples.append((self._book.step, examples, fired))
        if seen:  # so that a layer that has just fallen silent is followed up
            is_silent = any(np.count_nonzero(fired) <= len(fired) / 10 for _, fired in seen.values())
            self._book.note("quietest_layer", "silent" if is_silent else "firing")

    def export(self) -> list[Units]:
        return [
            Units(
                layer=name.removesuffix(".weight"),
                units=len(samples[0][2]),
                silent=int((~np.any([fired for _, _, fired in samples], axis=0)).sum()),
                examples=sum(examples for _, examples, _ in samples),
                since=samples[0][0],
            )
            for name, samples in self._layers.items()
            if len(samples) == _SAMPLES
        ]


def _corner(output: Any, axis: int) -> Any:
    """The first units, for the first examples, as one view."""
    shape = list(output.shape)
    shape[axis] = min(shape[axis], _MOST_UNITS)
    shape[0] = min(shape[0], max(2, _MOST_ELEMENTS * shape[0] // math.prod(shape)))
    return output.as_strided(shape, output.stride())


def _is_output(graph: Graph, node: Any) -> bool:
    """Whether no layer comes between the node and the loss."""
    for _ in range(_MOST_HOPS):
        if (node := graph.consumer.get(node)) is None:
            return True
        name = operation(node)
        if name == "CompiledFunction" or (name in PRODUCTS and (name != "Mm" or weight_of(node) is not None)):
            break
    return False
