"""The collectors that look at the machine, the data and resource use of a live MLflow run."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mlflow_doctor.core.collector import Collector, RunContext

if TYPE_CHECKING:
    from mlflow_doctor.tracking.tracked import TrackedRun


def collectors(context: RunContext, tracked: TrackedRun) -> list[Collector]:
    return []
