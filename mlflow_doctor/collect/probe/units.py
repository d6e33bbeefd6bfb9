"""Follows which ReLU units have stopped firing."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from mlflow_doctor.collect.probe.facts import spread
from mlflow_doctor.collect.probe.graph import BATCH_NORMS, Graph, inputs, operation, saved, source, weight_of
from mlflow_doctor.core.loop import Units

_LAYERS_A_SAMPLE = 8
_MOST_LAYERS = 32
_MOST_UNITS = 256
_MOST_ELEMENTS = 32_768
_SAMPLES = 8


class UnitWatch:
    def __init__(self) -> None:
        self._layers: dict[str, deque[tuple[int, int, Any]]] = {}
        """The latest samples of each layer: the step, the number of examples, and which units fired."""

    def observe(self, graph: Graph, step: int, name: Callable[[Any], list[str]]) -> None:
        seen: dict[str, tuple[int, Any]] = {}
        for node in spread(graph.of("Relu"), _LAYERS_A_SAMPLE):
            layer = source(node)  # a ReLU with no layer right before it may be a hinge loss, which should be 0
            if operation(layer) in ("Mul", "NativeDropout") and len(inputs(layer)) == 1:  # dropout
                layer = source(layer)
            names = [] if layer is None or operation(layer) == "CompiledFunction" else name(weight_of(layer))
            output = saved(node, "result") if names else None
            if output is None or output.dim() < 2:
                continue
            axis = 1 if operation(layer) in ("Convolution", *BATCH_NORMS) else output.dim() - 1
            output = output.narrow(axis, 0, min(output.shape[axis], _MOST_UNITS))
            output = output[: max(2, _MOST_ELEMENTS * len(output) // output.numel())]
            fired = (output.amax([each for each in range(output.dim()) if each != axis]) != 0).cpu().numpy()
            examples = len(output) if axis == 1 else output.numel() // len(fired)
            earlier, also_fired = seen.get(names[0], (0, fired))  # a layer may be used more than once
            if len(also_fired) == len(fired):
                seen[names[0]] = earlier + examples, fired | also_fired
        for layer_name, (examples, fired) in seen.items():
            if layer_name in self._layers or len(self._layers) < _MOST_LAYERS:
                samples = self._layers.setdefault(layer_name, deque(maxlen=_SAMPLES))
                if samples and len(samples[-1][2]) != len(fired):
                    samples.clear()
                samples.append((step, examples, fired))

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
