"""Finds a batch's inputs and targets in the graph, and takes checksums by which two batches can be told apart."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from mlflow_doctor.collect.loop.values import is_a, spread
from mlflow_doctor.collect.torch.graph import COMPILED, WITH_TARGET, Graph
from mlflow_doctor.collect.torch.loaders import Batch
from mlflow_doctor.collect.torch.tensors import checksum, readable, sample
from mlflow_doctor.core.series import Ints

ELEMENTS = 512
MOST_TENSORS = 8
_MUCH_LARGER = 4
_MOST_INTEGERS = 2**20


def readable_fields(batch: Batch) -> dict[str, Any]:
    return dict([(path, each) for path, each in batch.tensors().items() if readable(each) is each][:MOST_TENSORS])


def field_checksums(batch: Batch) -> dict[str, int]:
    fields = readable_fields(batch)
    return {path: checksum(row) for path, row in zip(fields, sample(list(fields.values()), ELEMENTS), strict=True)}


def integers(tensor: Any, dimensions: int | None = None) -> Ints | None:
    """A copy of a tensor of ids, labels or a mask. None for anything else, or if it is very large."""
    if not is_a(tensor, torch.Tensor) or readable(tensor) is not tensor or tensor.is_floating_point():
        return None
    is_wanted = dimensions in (None, tensor.dim()) and tensor.numel() <= _MOST_INTEGERS
    return tensor.cpu().numpy().astype(np.int64) if is_wanted else None


def bytes_spanned(tensor: Any) -> int:
    elements = max(size * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return int(max(1, elements) * tensor.element_size())


class GraphBatch:
    """It holds the user's tensors, so it must not outlive the event."""

    def __init__(self, graph: Graph, loaded: dict[str, int] | None) -> None:
        """`loaded` are the checksums of the DataLoader's latest batch."""
        self.targets = [each for node in graph.of(*WITH_TARGET) if (each := node.saved("target")) is not None]
        self.inputs = [entry.data for entry in graph.entries()]
        self.inputs = [] if any(each is None for each in self.inputs) else self.inputs
        if not self.inputs and self.targets:
            # Among what a compiled region saved, only a slice of something much larger can be told to be data.
            saved = [each for node in graph.of(COMPILED) for each in node.all_saved() if not each.requires_grad]
            self.inputs = [
                each
                for each in saved
                if each.dim() > 1 and each.untyped_storage().nbytes() >= _MUCH_LARGER * bytes_spanned(each)
            ]
        chosen = spread(self.inputs, MOST_TENSORS)
        self.rows = sample(chosen + spread(self.targets, MOST_TENSORS), ELEMENTS)
        self.target_rows = self.rows[len(chosen) :]
        # Indices alone, with no target beside them, may be only the positions of a sequence.
        self.is_telling = bool(chosen) and (bool(self.targets) or any(each.is_floating_point() for each in chosen))
        from_loader = checksum(np.array(list(loaded.values()), np.float64)) if loaded else None
        self.checksum = checksum(self.rows) if self.is_telling else from_loader
