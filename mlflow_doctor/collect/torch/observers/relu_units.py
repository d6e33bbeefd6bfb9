"""Follows which ReLU units have stopped firing."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np

from mlflow_doctor.collect.loop import events
from mlflow_doctor.collect.loop.observer import listen
from mlflow_doctor.collect.loop.values import spread
from mlflow_doctor.collect.torch.graph import BATCH_NORMS
from mlflow_doctor.collect.torch.loop import TorchObserver
from mlflow_doctor.collect.torch.tensors import as_array
from mlflow_doctor.core.evidence.forward import SilentUnits
from mlflow_doctor.core.evidence.measurement import Measurement

_LAYERS_A_SAMPLE, _MOST_LAYERS = 8, 32
_MOST_UNITS, _MOST_ELEMENTS = 256, 32_768
_SAMPLES = 8


class ReluUnits(TorchObserver):
    measures = (SilentUnits,)

    def __init__(self) -> None:
        super().__init__()
        self._layers: dict[str, deque[tuple[int, int, Any]]] = {}
        """The latest samples of each layer: the step, the number of examples, and which units fired."""
        self._outputs: set[str] = set()

    @listen(events.GraphWalked)
    def examine(self, event: events.GraphWalked) -> None:
        seen: dict[str, tuple[int, Any]] = {}
        relu6 = [node for node in spread(event.graph.of("Hardtanh"), _LAYERS_A_SAMPLE) if node.setting("min_val") == 0]
        for node in spread(event.graph.of("Relu") + relu6, _LAYERS_A_SAMPLE):
            layer = node.source  # A ReLU with no layer right before it may be a hinge loss, which should be 0.
            if layer.operation in ("Mul", "NativeDropout") and len(layer.inputs) == 1:
                layer = layer.source
            name = self.loop.name_of(layer.weight())
            output = node.saved("self" if node in relu6 else "result") if name else None
            if output is None or output.dim() < 2:
                continue
            examples, fired = _fired(
                output, 1 if layer.operation in ("Convolution", *BATCH_NORMS) else output.dim() - 1
            )
            earlier, also_fired = seen.get(name, (0, fired))  # A layer may be used more than once.
            if len(also_fired) == len(fired):
                seen[name] = earlier + examples, fired | also_fired
            if name not in self._layers and node.feeds_the_loss():
                self._outputs.add(name)
        for name, (examples, fired) in seen.items():
            if name in self._layers or len(self._layers) < _MOST_LAYERS:
                samples = self._layers.setdefault(name, deque(maxlen=_SAMPLES))
                if samples and len(samples[-1][2]) != len(fired):
                    samples.clear()
                samples.append((self.loop.step, examples, fired))
                if fired.sum() < samples[0][2].sum() / 4:  # Most units have only just fallen silent.
                    self.loop.keep_sampling()

    def measurements(self) -> Iterable[Measurement]:
        for name, samples in self._layers.items():
            if len(samples) == _SAMPLES:
                steps, examples, fired = zip(*samples, strict=True)
                silent, layer = int((~np.any(fired, axis=0)).sum()), name.removesuffix(".weight")
                yield SilentUnits(layer, len(fired[0]), silent, sum(examples), steps[0], name in self._outputs)


def _fired(output: Any, axis: int) -> tuple[int, Any]:
    """The number of examples read, and which of the first units fired for any. NaN does not count as silence."""
    shape = list(output.shape)
    shape[axis] = min(shape[axis], _MOST_UNITS)
    shape[0] = min(shape[0], max(2, _MOST_ELEMENTS * shape[0] // math.prod(shape)))
    peaks = output.as_strided(shape, output.stride()).amax([each for each in range(len(shape)) if each != axis])
    return shape[0] if axis == 1 else math.prod(shape[:-1]), ~(as_array(peaks) <= 0)
