"""Takes checksums of the batch behind a backward, by which two batches can be told apart."""

from __future__ import annotations

import numpy as np
from torch import Tensor

from mlflow_doctor.core.series import Floats
from mlflow_doctor.observing import BATCH_ELEMENTS, Graph, LoaderPass, checksum, sample, spread

_MOST_TENSORS = 8


class GraphBatch:
    """A batch as the graph shows it. It holds the user's tensors, so it must not outlive the event."""

    def __init__(self, graph: Graph, source: LoaderPass | None) -> None:
        self.loaded: dict[str, int] | None = None
        """The checksums of the fields of the DataLoader's latest batch."""
        if source is not None:
            self.loaded = source.latest_checksums()
        self.inputs = graph.inputs()
        inputs = spread(self.inputs, _MOST_TENSORS)
        self.targets = spread(graph.targets(), _MOST_TENSORS)
        self.rows = sample(inputs + self.targets, BATCH_ELEMENTS)
        """A sample of each input, and then of each target."""
        self.target_rows = self.rows[len(inputs) :]
        has_data = any(_may_be_data(tensor, row, source) for tensor, row in zip(inputs, self.rows, strict=False))
        self.is_telling = has_data or bool(inputs and self.targets)

    def checksum(self) -> int | None:
        if self.is_telling:
            return checksum(self.rows)
        if not self.loaded:
            return None
        return checksum(np.array(list(self.loaded.values()), np.float64))

    def was_loaded(self, row: Floats) -> bool:
        """Return whether one of `rows` is a field of the DataLoader's latest batch."""
        return self.loaded is not None and checksum(row) in self.loaded.values()


def _may_be_data(tensor: Tensor, row: Floats, source: LoaderPass | None) -> bool:
    """Return whether a layer's input may be the batch. `row` is its sample.

    A layer may also read a constant, such as the positions of a sequence or the zeros of a prior, while the data enters
    by an operation that saves nothing.
    """
    if not tensor.is_floating_point() or row.min() == row.max():
        return False
    if source is None or source.latest is None or not source.latest.sizes:
        return True
    return tensor.numel() in source.latest.sizes
