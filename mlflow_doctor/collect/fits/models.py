"""A fitted model, and the making of its records."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from mlflow_doctor.collect.fits import estimators
from mlflow_doctor.collect.fits.collector import FitCollector
from mlflow_doctor.collect.fits.steps import FittedStep
from mlflow_doctor.collect.loop.location import user_line
from mlflow_doctor.collect.rows.copies import count_copies
from mlflow_doctor.collect.rows.predictors import find_predictors
from mlflow_doctor.collect.rows.relatives import find_means_of_label, find_relatives
from mlflow_doctor.collect.rows.sample import Sample, drifts
from mlflow_doctor.collect.rows.shift import measure_shift
from mlflow_doctor.collect.rows.slices import Slice, SlicedPass
from mlflow_doctor.collect.rows.windows import find_windows
from mlflow_doctor.core.evidence.rows import Evaluation, Fit, Shift

_MOST_MISPLACED = 6
_MOST_CALLS = 300
"""Only so many predictions of one model are looked at for slices, since it may go on to serve requests."""


@dataclass(eq=False)
class Model:
    """What is remembered of one fit. It holds no reference to the estimator."""

    name: str
    estimator_class: type
    location: str
    trained: Sample
    is_classifier: bool
    ranks: bool
    """Whether it only orders rows, so that its outputs are on no scale of the labels'."""
    is_baseline: bool
    may_drop_columns: bool
    goes_by_position: bool
    steps: list[FittedStep]
    run: FitCollector | None = None
    number: int = 0
    evaluations: dict[tuple[int, int], Evaluation] = field(default_factory=dict)
    """By the length and the hash of their rows, so that `predict` and `predict_proba` make one."""
    sliced: SlicedPass | None = None
    """The slices of a table that it has been given lately."""
    calls: int = 0
    """Its predictions of several rows."""

    @classmethod
    def of(cls, estimator: Any, trained: Sample, location: str, steps: list[FittedStep], objective: str = "") -> Model:
        """Return the model of a fitted estimator. A booster has no class that tells its task, only an `objective`."""
        inner = estimators.innermost(estimator)
        name = type(inner).__name__
        if inner is not estimator:
            name += f" in {type(estimator).__name__}"
        objective = objective or str(getattr(inner, "objective", ""))
        aim = f"{type(inner).__name__} {objective} {estimators.loss_of(inner)}".lower()
        is_ranker = estimators.is_a(inner, "XGBRanker", "LGBMRanker", "CatBoostRanker")
        return cls(
            name=name,
            estimator_class=type(estimator),
            location=location,
            trained=trained,
            is_classifier=estimators.is_classifier(estimator) or objective.startswith(("binary", "multi")),
            ranks=is_ranker or any(word in aim for word in ("rank", "survival", "quantile")),
            is_baseline=estimators.is_a(inner, "DummyClassifier", "DummyRegressor"),
            may_drop_columns=estimators.may_drop_columns(estimator),
            goes_by_position=estimators.goes_by_position(estimator),
            steps=steps,
        )

    @cached_property
    def classes(self) -> np.ndarray:
        """The distinct labels that were read."""
        if self.trained.labels is None:
            return np.zeros(0)
        return np.unique(self.trained.labels)

    @property
    def has_classes(self) -> bool:
        return self.is_classifier or len(self.classes) == 2

    def join(self, run: FitCollector) -> None:
        """Record the fit in this run, which then gets each of its evaluations."""
        self.run = run
        run.progress.is_registering = False
        self.number = len(run.fits)
        found = Fit(self.number, self.name, self.location, self.trained.rows, self.trained.width)
        found.is_classifier = self.is_classifier
        found.is_baseline = self.is_baseline
        found.may_drop_columns = self.may_drop_columns
        labels = self.trained.labels
        if labels is not None:
            found.labels_read = len(labels)
            found.distinct_labels = len(self.classes)
            found.labels_drift = not self.has_classes and drifts(labels)
            found.predictors = find_predictors(self.trained, self.has_classes)
        run.fits.append(found)

    def count_call(self) -> bool:
        """Count a prediction, and return whether its slices are still followed."""
        self.calls += 1
        if self.calls <= _MOST_CALLS:
            return True
        if self.sliced is not None and self.run is not None and not self.sliced.found.is_over:
            # The end of this pass will not be seen, so it would seem to leave rows out.
            self.run.passes = [each for each in self.run.passes if each is not self.sliced.found]
        self.sliced = None
        return False

    def count_slice(self, part: Slice) -> None:
        """Follow predictions on one slice of a table after another. They are recorded from the second on."""
        if self.sliced is None or not self.sliced.add(part):
            self.sliced = None
            if part.stop < part.rows:
                self.sliced = SlicedPass(part, user_line())
            return
        found = self.sliced.found
        run = self.run
        if found.batches == 2 and run is not None and not run.is_full and found not in run.passes:
            run.passes.append(found)

    def score_slices(self, rows: int) -> None:
        """Take a metric of so many rows for that of the joined slices, if they are as many."""
        if self.sliced is None or self.run is None:
            return
        found = self.sliced.found
        if found.batches > 1 and found.rows == rows and not found.is_scored:
            found.is_scored = True
            found.is_over = True
            self.run.on_change()

    def compare_inputs(self, found: Evaluation, given: Sample) -> None:
        """Add what can be told of the rows without their labels."""
        found.copies = count_copies(self.trained, given)
        if found.copies.is_training_set:
            return
        found.shift = self._shift(given)
        found.windows = find_windows(self.trained, given)

    def _shift(self, given: Sample) -> Shift | None:
        ours = self.trained.header
        if self.goes_by_position and given.header != ours and set(given.header) == set(ours):
            pairs = [(repr(str(new)), repr(str(old))) for new, old in zip(given.header, ours, strict=True)]
            misplaced = [(new, old) for new, old in pairs if new != old]
            return Shift(compared=len(ours), moved=len(misplaced), misplaced=misplaced[:_MOST_MISPLACED])
        return measure_shift(self.trained, given)

    def compare_labelled(self, found: Evaluation, given: Sample, labels: np.ndarray) -> None:
        """Add what needs labels that are written as those of training were."""
        labelled = replace(given, labels=labels)
        if found.copies is not None and found.copies.equal:
            found.copies = count_copies(self.trained, labelled)
        if found.copies is not None and not found.copies.is_training_set:
            found.relatives = find_relatives(self.trained, labelled, self.has_classes)
            found.means_of_label = find_means_of_label(self.trained, labelled)
