"""Observes tied weights, devices and dtypes, which only invariants ask about."""

from __future__ import annotations

from collections.abc import Iterable

from mlflow_doctor.collect.loop import events
from mlflow_doctor.collect.loop.observer import listen
from mlflow_doctor.collect.torch.graph import PRODUCTS, RESHAPES, WITH_TARGET
from mlflow_doctor.collect.torch.loop import TorchObserver
from mlflow_doctor.collect.torch.models import by_pattern
from mlflow_doctor.collect.torch.tensors import dtype_name
from mlflow_doctor.core.evidence.questions import COMPUTE_DTYPE, DEVICE, OUTPUT_DTYPE, TIED, WEIGHT_DTYPE

_STEPS = 3
"""Of each optimizer. The structure does not change after those."""


class ModelStructure(TorchObserver):
    measures = (TIED, WEIGHT_DTYPE, DEVICE, COMPUTE_DTYPE, OUTPUT_DTYPE)

    @listen(events.StepFinished)
    def read_weights(self, event: events.StepFinished) -> None:
        known = self.loop.known(event.optimizer)
        held = {each.model for each in known.records()} if known.steps <= _STEPS else set()
        for model in (each for each in self.loop.registry.trained() if each in held):
            for pattern, records in by_pattern(model.parameters).items():
                if aliases := [alias for record in records for alias in record.aliases]:
                    self.count(TIED, "tied", pattern, names=aliases)
                elif len(records[0].shape) > 1:
                    self.count(TIED, "separate", pattern)
            label = model.prefix.removesuffix(":")
            self.count(WEIGHT_DTYPE, _joined(each.dtype for each in model.parameters), label)
            self.count(DEVICE, _joined(each.device for each in model.parameters), label)

    @listen(events.GraphWalked)
    def read_dtypes(self, event: events.GraphWalked) -> None:
        if not event.graph.is_partial and (products := event.graph.of(*PRODUCTS)):
            self.count(COMPUTE_DTYPE, _joined(map(dtype_name, {node.dtype for node in products})))
        outputs = set()
        for loss in event.graph.of(*WITH_TARGET)[:8]:
            node = loss.first
            while node.operation in RESHAPES or node.operation in ("LogSoftmax", "Expand"):
                node = node.first
            outputs |= {dtype_name(node.dtype)} if node else set()
        if outputs:
            self.count(OUTPUT_DTYPE, _joined(outputs))


def _joined(names: Iterable[str]) -> str:
    return " and ".join(sorted(set(names)))
