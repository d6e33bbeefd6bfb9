"""Notes which dataset each point was logged for, in a run that uses MLflow 3's `log_metric(..., dataset=)`."""

from __future__ import annotations

import threading
import time
from dataclasses import replace

from mlflow_doctor.core.collector import Collector
from mlflow_doctor.core.evidence.data import DatasetPoints
from mlflow_doctor.core.evidence.measurement import Measurement, Missing, points_left_out
from mlflow_doctor.core.roles import is_of_validation, recognise

_MOST_POINTS = 20_000
"""For one metric on one dataset. Only a training set has more, and its points are those that no other claims."""
_MOST_RECORDS = 64
"""A stream of training data may have a new digest for each of its chunks."""


class DatasetPointsCollector(Collector):
    """Keeps the points of each loss and score by their dataset."""

    def __init__(self) -> None:
        # A name of its own keeps what the earlier attempts of a resumed run have noted.
        self.name = f"{DatasetPoints.kind} {time.time_ns()}"
        self._lock = threading.RLock()
        self._records: dict[tuple[str, str], DatasetPoints] = {}
        self._left_out: Missing | None = None

    def add(self, metric: str, dataset: str, digest: str, step: int, value: float) -> None:
        if recognise(metric, {}).role is None:
            return
        with self._lock:
            record = self._records.get((metric, digest))
            if record is None and len(self._records) < _MOST_RECORDS:
                record = self._records[metric, digest] = DatasetPoints(metric, dataset, digest, [], [])
            if record is not None and len(record.steps) < _MOST_POINTS:
                record.steps.append(step)
                record.values.append(value)
            elif is_of_validation(dataset) and not is_of_validation(metric):
                reason = f"{metric} has too many points on {dataset} to keep them apart from those of training"
                self._left_out = points_left_out(reason)

    def collect(self, wait: bool) -> list[Measurement]:
        with self._lock:
            found: list[Measurement] = [
                replace(each, steps=each.steps[: len(each.values)], values=each.values[:])
                for each in self._records.values()
            ]
        if self._left_out:
            found.append(self._left_out)
        return found
