"""Everything that is read from the graph before a sampled backward."""

from __future__ import annotations

import math
from typing import Any

from mlflow_doctor.collect.probe.autograd.fresh_layers import FreshLayerWatch
from mlflow_doctor.collect.probe.autograd.graph import BATCH_NORMS, Graph
from mlflow_doctor.collect.probe.autograd.losses import note_loss
from mlflow_doctor.collect.probe.autograd.units import UnitWatch
from mlflow_doctor.collect.probe.data.batches import BatchWatch
from mlflow_doctor.collect.probe.facts import FactBook
from mlflow_doctor.collect.probe.modules.cast import Cast
from mlflow_doctor.collect.probe.modules.models import Parameter
from mlflow_doctor.collect.probe.tensors import readable
from mlflow_doctor.collect.probe.updates.gradients import GradientWatch


class Inspector:
    def __init__(self, book: FactBook, cast: Cast, batches: BatchWatch, gradients: GradientWatch) -> None:
        self.units = UnitWatch(book)
        self._fresh_layers = FreshLayerWatch(book)
        self.saw_compiled = False
        self.ran_in_training_mode = False
        """Whether a BatchNorm in the latest graph says so."""
        self._book, self._cast, self._batches, self._gradients = book, cast, batches, gradients

    def inspect(self, roots: Any, location: str, in_full: bool, opens_step: bool) -> list[Parameter]:
        """Returns the parameters that backward will reach. Unless `in_full`, only they and the batch are read."""
        book, cast, records = self._book, self._cast, []
        self._batches.latest_checksum, self.ran_in_training_mode = None, False
        with book.attempt("graph"):
            graph = Graph(roots)
            reached = graph.parameters()
            self.saw_compiled |= graph.is_compiled
            cast.meet([tensor for tensor, _ in reached], at_step=False)
            for tensor, used_at in reached:
                if (record := cast.find(tensor)) is not None:
                    record.used_at = used_at + 1
                    records.append(record)
            if in_full and opens_step:
                homeless = [each for each, _ in reached if _is_homeless(cast.find(each))]
                self._fresh_layers.observe(graph, homeless, self._is_trained, location)
            with book.attempt("batches"):
                self._batches.examine(graph, cast.find, in_full and opens_step, location)
            if in_full:
                self._read_loss(graph, roots, location)
                with book.attempt("activations"):
                    self.units.observe(graph, self._names)
                norms = graph.of(*BATCH_NORMS)[:4]
                self.ran_in_training_mode = any(getattr(node, "_saved_training", False) for node in norms)
        return records

    def _read_loss(self, graph: Graph, roots: Any, location: str) -> None:
        with self._book.attempt("loss"):
            scalar = readable(roots[0]) if len(roots) == 1 else None
            loss = float(scalar) if scalar is not None and scalar.numel() == 1 else None
            note_loss(graph, loss, self._book, self._names, location)
            if loss is not None and not math.isfinite(loss):
                self._gradients.trace_non_finite_loss(self._book.step, graph, self._names)

    def _is_trained(self, tensor: Any) -> bool:
        record = self._cast.find(tensor)
        return record is not None and record.model is not None and record.optimizer is not None

    def _names(self, tensor: Any) -> list[str]:
        record = None if tensor is None else self._cast.find(tensor)
        return [] if record is None else [record.name]


def _is_homeless(record: Parameter | None) -> bool:
    return record is None or (record.model is None and record.optimizer is None)
