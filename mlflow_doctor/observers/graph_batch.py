"""Takes checksums of the batch behind a backward, by which two batches can be told apart."""

from __future__ import annotations

import numpy as np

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
        # Indices alone, with no target beside them, may be only the positions of a sequence.
        self.is_telling = bool(inputs) and (bool(self.targets) or any(tensor.is_floating_point() for tensor in inputs))

    def checksum(self) -> int | None:
        if self.is_telling:
            return checksum(self.rows)
        if not self.loaded:
            return None
        return checksum(np.array(list(self.loaded.values()), np.float64))

    def was_loaded(self, row: Floats) -> bool:
        """Return whether one of `rows` is a field of the DataLoader's latest batch."""
        return self.loaded is not None and checksum(row) in self.loaded.values()
