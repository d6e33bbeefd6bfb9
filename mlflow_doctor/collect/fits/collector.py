"""The records of one run's fits."""

from __future__ import annotations

from collections.abc import Callable

from mlflow_doctor.core.collector import Collector
from mlflow_doctor.core.evidence.measurement import Measurement, Missing
from mlflow_doctor.core.evidence.rows import Evaluation, EvaluationPass, Fit, FitProgress

_MOST_RECORDS = 300


class FitCollector(Collector):
    """Holds what the watcher has measured for one run. Records may still arrive after the run has ended."""

    name = "fits"

    def __init__(self) -> None:
        self.fits: list[Fit] = []
        self.evaluations: list[Evaluation] = []
        self.passes: list[EvaluationPass] = []
        self.progress = FitProgress()
        self.unexamined = ""
        """Why a model of the run could not be examined. The others must not make the run look healthy."""
        self.on_change: Callable[[], None] = lambda: None

    @property
    def is_full(self) -> bool:
        return len(self.fits) + len(self.evaluations) + len(self.passes) >= _MOST_RECORDS

    def collect(self, wait: bool) -> list[Measurement]:
        if not self.fits:
            return []
        found: list[Measurement] = [*self.fits, *self.evaluations, *self.passes, self.progress]
        if self.unexamined:
            found.append(Missing(Fit.kind, self.unexamined, may_hide_fault=True))
        return found
