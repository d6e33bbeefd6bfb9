"""Observes tied weights, devices and dtypes, which only invariants ask about."""

from __future__ import annotations

from collections.abc import Iterable

from mlflow_doctor import events
from mlflow_doctor.core.evidence.questions import COMPUTE_DTYPE, DEVICE, OUTPUT_DTYPE, TIED, WEIGHT_DTYPE
from mlflow_doctor.observing import LoopObserver, ModelRecord, Node, dtype_name, listen, operations

_STEPS = 3
"""The steps of each optimizer at which the weights are read. The structure does not change after those."""
_MOST_LOSSES = 8


class ModelStructure(LoopObserver):
    """Counts what the weights are made of."""

    measures = (TIED, WEIGHT_DTYPE, DEVICE)

    @listen(events.StepFinished)
    def read_weights(self, event: events.StepFinished) -> None:
        optimizer = self.loop.optimizer(event.optimizer)
        if optimizer.steps > _STEPS:
            return
        held = {parameter.model for parameter in optimizer.parameters}
        for model in self.loop.trained_models():
            if model in held:
                self._count_weights(model)

    def _count_weights(self, model: ModelRecord) -> None:
        for pattern, parameters in model.by_pattern().items():
            aliases = [alias for parameter in parameters for alias in parameter.aliases]
            if aliases:
                self.count(TIED, "tied", pattern, names=aliases)
            elif len(parameters[0].shape) > 1:
                self.count(TIED, "separate", pattern)
        label = model.prefix.removesuffix(":")
        self.count(WEIGHT_DTYPE, _joined(parameter.dtype for parameter in model.parameters), label)
        self.count(DEVICE, _joined(parameter.device for parameter in model.parameters), label)


class ComputedDtypes(LoopObserver):
    """Counts what the products and the outputs are made of, which an older torch does not always show."""

    measures = (COMPUTE_DTYPE, OUTPUT_DTYPE)

    @listen(events.GraphWalked)
    def read_dtypes(self, event: events.GraphWalked) -> None:
        products = event.graph.of(*operations.PRODUCTS)
        if products and not event.graph.is_partial:
            self.count(COMPUTE_DTYPE, _joined(dtype_name(node.dtype) for node in products))
        losses = event.graph.of(*operations.WITH_TARGET)[:_MOST_LOSSES]
        outputs = list(filter(None, map(_output_before, losses)))
        if outputs:
            self.count(OUTPUT_DTYPE, _joined(dtype_name(node.dtype) for node in outputs))


def _output_before(loss: Node) -> Node:
    node = loss.first
    while node.operation in operations.RESHAPES or node.operation in ("LogSoftmax", "Expand"):
        node = node.first
    return node


def _joined(names: Iterable[str]) -> str:
    return " and ".join(sorted(set(names)))
