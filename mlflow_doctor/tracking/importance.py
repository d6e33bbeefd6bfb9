"""The feature that a boosted model leans on most, from the files that autologging stores with the run."""

from __future__ import annotations

import json
import math
import sys
from typing import Any

from mlflow_doctor.core.collector import Collector
from mlflow_doctor.core.evidence.data import TopFeature
from mlflow_doctor.core.signals import ignoring
from mlflow_doctor.tracking.artifacts import DoctorFolder
from mlflow_doctor.tracking.client import TrackedRun

# LightGBM stores the first and the last, and XGBoost the third unless it is asked for others.
_MEASURES = ("gain", "total_gain", "weight", "split")
_STORE_WAIT = 1.5


class ImportanceCollector(Collector):
    """Asks the store once, at the end of a run whose process has imported a boosting library."""

    name = TopFeature.kind

    def __init__(self, tracked: TrackedRun) -> None:
        self._tracked = tracked
        self._found: list[TopFeature] = []
        self._has_asked = self._stopped = False

    def stop(self) -> None:
        self._stopped = True

    def collect(self, wait: bool) -> list[TopFeature]:
        if wait and self._stopped and not self._has_asked and ("xgboost" in sys.modules or "lightgbm" in sys.modules):
            self._has_asked = True
            if thread := self._tracked.in_background(self._read, "mlflow-doctor-importance"):
                thread.join(_STORE_WAIT)
        return self._found

    def _read(self) -> None:
        with ignoring(Exception):  # A store that is down is reported by the writing of the report.
            self._found = top_feature(self._tracked.tracking_uri, self._tracked.client.get_run(self._tracked.run_id))


def top_feature(tracking_uri: str, run: Any) -> list[TopFeature]:
    """Return the one feature, or nothing if the run has no such file that can be read."""
    if "num_boost_round" not in run.data.params:
        return []
    with ignoring(Exception):
        root = DoctorFolder(tracking_uri, run.info.artifact_uri)
        for measure in _MEASURES:
            if text := root.read_beside(f"feature_importance_{measure}.json"):
                numbers = {name: value for name, value in json.loads(text).items() if 0 < value < math.inf}
                name = max(numbers, key=numbers.__getitem__)
                return [TopFeature(name, share=numbers[name] / sum(numbers.values()), by=measure)]
    return []
