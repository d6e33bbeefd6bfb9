"""The feature that a boosted model leans on most, from the files that autologging stores with the run."""

from __future__ import annotations

import json
import math
import sys
from typing import TYPE_CHECKING

from mlflow_doctor.core.collector import Collector
from mlflow_doctor.core.errors import describe
from mlflow_doctor.core.evidence.data import IMPORTANCE_FILE, TopFeature
from mlflow_doctor.core.evidence.measurement import Measurement, Missing
from mlflow_doctor.core.signals import ignoring, reraise_if_from_signal
from mlflow_doctor.tracking.artifacts import DoctorFolder
from mlflow_doctor.tracking.client import TrackedRun

if TYPE_CHECKING:
    from mlflow.entities import Run as MlflowRun

# LightGBM stores the first and the last, and XGBoost the third unless it is asked for others.
_MEASURES = ("gain", "total_gain", "weight", "split")
_STORE_WAIT = 1.5
_NONE_STORED = Missing(TopFeature.kind, TopFeature.when_missing)
"""As a record, it takes the place of an earlier read that failed."""


class ImportanceCollector(Collector):
    """Asks the store once, at the end of a run whose process has imported a boosting library."""

    name = TopFeature.kind

    def __init__(self, tracked: TrackedRun) -> None:
        self._tracked = tracked
        self._found: list[Measurement] = []
        self._has_asked = False
        self._stopped = False

    def stop(self) -> None:
        self._stopped = True

    def collect(self, wait: bool) -> list[Measurement]:
        is_closing = wait and self._stopped
        may_have_boosted = "xgboost" in sys.modules or "lightgbm" in sys.modules
        if is_closing and may_have_boosted and not self._has_asked:
            self._has_asked = True
            self._found = [_unread("the store did not answer in time")]
            thread = self._tracked.in_background(self._read, "mlflow-doctor-importance")
            if thread:
                thread.join(_STORE_WAIT)
        return self._found

    def _read(self) -> None:
        with ignoring(Exception):  # A store that is down is reported by the writing of the report.
            run = self._tracked.client.get_run(self._tracked.run_id)
            self._found = top_feature(self._tracked.tracking_uri, run)


def top_feature(tracking_uri: str, run: MlflowRun) -> list[Measurement]:
    """Return the one feature of a boosted run, or why there is none."""
    if "num_boost_round" not in run.data.params:
        return []
    try:
        root = DoctorFolder(tracking_uri, run.info.artifact_uri)
        for measure in _MEASURES:
            text = root.read_beside(f"feature_importance_{measure}.json")
            if text:
                return [_top_feature_in(text, measure)]
    except Exception as error:
        reraise_if_from_signal()
        return [_unread(describe(error))]
    return [_NONE_STORED]


def _top_feature_in(text: bytes, measure: str) -> Measurement:
    with ignoring(Exception):  # The file may be someone else's.
        importances = {name: value for name, value in json.loads(text).items() if 0 < value < math.inf}
        name = max(importances, key=importances.__getitem__)
        return TopFeature(name, share=importances[name] / sum(importances.values()), by=measure)
    return _NONE_STORED


def _unread(why: str) -> Missing:
    return Missing(IMPORTANCE_FILE, f"the feature importance could not be read: {why}", may_hide_fault=True)
