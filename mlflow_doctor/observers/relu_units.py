"""Follows which ReLU units have stopped firing."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mlflow_doctor import events
from mlflow_doctor.core.evidence.forward import SilentUnits
from mlflow_doctor.core.evidence.measurement import Measurement
from mlflow_doctor.observing import LoopObserver, Node, ParameterRecord, as_array, listen, operations, spread

_LAYERS_A_SAMPLE = 8
_MOST_LAYERS = 32
_MOST_UNITS = 256
_MOST_ELEMENTS = 32_768
_SAMPLES = 8


class _Sample(NamedTuple):
    step: int
    examples: int
    fired: NDArray[np.bool_]
    """For each of the first units, whether it fired for any of those examples."""


class ReluUnits(LoopObserver):
    """Reads the outputs of a few ReLUs in each sampled graph."""

    measures = (SilentUnits,)

    def __init__(self) -> None:
        self._layers: dict[str, deque[_Sample]] = {}
        """The latest samples, by the name of each layer's weight."""
        self._outputs: set[str] = set()
        """The layers that feed the loss."""
        self._lines: dict[str, str] = {}

    @listen(events.GraphWalked)
    def examine(self, event: events.GraphWalked) -> None:
        seen: dict[str, _Sample] = {}
        relu6 = [node for node in spread(event.graph.of("Hardtanh"), _LAYERS_A_SAMPLE) if node.setting("min_val") == 0]
        for relu in spread(event.graph.of("Relu") + relu6, _LAYERS_A_SAMPLE):
            weight = _layer_before(relu).weight()
            name = self.loop.name_of(weight)
            if not name:  # A ReLU with no layer right before it may be a hinge loss, which should be 0.
                continue
            found = self._read(relu)
            if found is None:
                continue
            earlier = seen.get(name)  # A layer may be used more than once.
            if earlier is None:
                seen[name] = found
            elif len(earlier.fired) == len(found.fired):
                seen[name] = _Sample(found.step, earlier.examples + found.examples, earlier.fired | found.fired)
            if name not in self._lines:
                self._lines[name] = self._rate_line(self.loop.parameter(weight))
            if name not in self._layers and relu.feeds_the_loss():
                self._outputs.add(name)
        for name, found in seen.items():
            if name in self._layers or len(self._layers) < _MOST_LAYERS:
                self._keep(name, found)

    def measurements(self) -> Iterator[Measurement]:
        for name, samples in self._layers.items():
            if len(samples) < _SAMPLES:
                continue
            fired = np.any([found.fired for found in samples], axis=0)
            yield SilentUnits(
                layer=name.removesuffix(".weight"),
                units=fired.size,
                silent=int((~fired).sum()),
                examples=sum(found.examples for found in samples),
                since=samples[0].step,
                feeds_the_loss=name in self._outputs,
                location=self._lines[name],
            )

    def _rate_line(self, weight: ParameterRecord | None) -> str:
        """Return the line that created the weight's optimizer, or else that of backward."""
        if weight is None or weight.optimizer is None:
            return self.loop.user_line()
        return weight.optimizer.creation_line or self.loop.user_line()

    def _read(self, relu: Node) -> _Sample | None:
        if relu.operation == "Relu":
            output = relu.saved("result")
        else:
            output = relu.saved("self")
        if output is None or output.dim() < 2:
            return None
        unit_axis = output.dim() - 1
        if _layer_before(relu).operation in ("Convolution", *operations.BATCH_NORMS):
            unit_axis = 1

        shape = list(output.shape)
        shape[unit_axis] = min(shape[unit_axis], _MOST_UNITS)
        shape[0] = min(shape[0], max(2, _MOST_ELEMENTS * shape[0] // math.prod(shape)))
        other_axes = [axis for axis in range(len(shape)) if axis != unit_axis]
        peaks = as_array(output.as_strided(shape, output.stride()).amax(other_axes))
        is_silent = peaks <= 0  # NaN does not count as silence.
        return _Sample(self.loop.step, examples=math.prod(shape[:unit_axis]), fired=~is_silent)

    def _keep(self, name: str, found: _Sample) -> None:
        samples = self._layers.setdefault(name, deque(maxlen=_SAMPLES))
        if samples and len(samples[-1].fired) != len(found.fired):
            samples.clear()
        samples.append(found)
        if found.fired.sum() < samples[0].fired.sum() / 2:  # Most units have only just fallen silent.
            self.loop.keep_sampling()


def _layer_before(relu: Node) -> Node:
    layer = relu.source
    if layer.operation in operations.DROPOUTS and len(layer.inputs) == 1:
        return layer.source
    return layer
