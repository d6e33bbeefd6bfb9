"""The feature that a boosted model leans on most, from the files that autologging stores with the run."""

from __future__ import annotations

import json
import math
import sys
from typing import TYPE_CHECKING

from mlflow_doctor.core.collector import Collector
from mlflow_doctor.core.evidence.data import TopFeature
from mlflow_doctor.core.signals import ignoring
from mlflow_doctor.tracking.artifacts import DoctorFolder
from mlflow_doctor.tracking.client import TrackedRun

if TYPE_CHECKING:
    from mlflow.entities import Run as MlflowRun

# LightGBM stores the first and the last, and XGBoost the third unless it is asked for others.
_MEASURES = ("gain", "total_gain", "weight", "split")
_STORE_WAIT = 1.5


class ImportanceCollector(Collector):
    """Asks the store once, at the end of a run whose process has imported a boosting library."""

    name = TopFeature.kind

    def __init__(self, tracked: TrackedRun) -> None:
        self._tracked = tracked
        self._found: list[TopFeature] = []
        self._has_asked = False
        self._stopped = False

    def stop(self) -> None:
        self._stopped = True

    def collect(self, wait: bool) -> list[TopFeature]:
        is_closing = wait and self._stopped
        may_have_boosted = "xgboost" in sys.modules or "lightgbm" in sys.modules
        if is_closing and may_have_boosted and not self._has_asked:
            self._has_asked = True
            thread = self._tracked.in_background(self._read, "mlflow-doctor-importance")
            if thread:
                thread.join(_STORE_WAIT)
        return self._found

    def _read(self) -> None:
        with ignoring(Exception):  # A store that is down is reported by the writing of the report.
            run = self._tracked.client.get_run(self._tracked.run_id)
            self._found = top_feature(self._tracked.tracking_uri, run)


def top_feature(tracking_uri: str, run: MlflowRun) -> list[TopFeature]:
    """Return the one feature, or nothing if the run has no such file that can be read."""
    if "num_boost_round" not in run.data.params:
        return []
    with ignoring(Exception):
        root = DoctorFolder(tracking_uri, run.info.artifact_uri)
        for measure in _MEASURES:
            text = root.read_beside(f"feature_importance_{measure}.json")
            if not text:
                continue
            importances = {name: value for name, value in json.loads(text).items() if 0 < value < math.inf}
            name = max(importances, key=importances.__getitem__)
            return [TopFeature(name, share=importances[name] / sum(importances.values()), by=measure)]
    return []
