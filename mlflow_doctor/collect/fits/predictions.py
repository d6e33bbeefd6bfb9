"""A model's outputs for some rows, which wait for a metric to bring their labels."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mlflow_doctor.collect.fits.models import Model
from mlflow_doctor.collect.rows import quality
from mlflow_doctor.collect.rows.sample import Sample, correlation, rounded
from mlflow_doctor.core.evidence.rows import Evaluation, Quality

_LEAST_CORRELATION = 0.6
"""A threshold or an exponential leaves at least this much of an output, and other rows' outputs have none of it."""
_MOST_SCORES = 20
_MOST_CLASSES_COMPARED = 20


@dataclass(eq=False)
class Prediction:
    """The outputs for the sampled rows, each as a table."""

    model: Model
    found: Evaluation
    given: Sample
    answers: np.ndarray | None
    """Classes, or the numbers of a regression."""
    scores: np.ndarray | None
    """Probabilities or margins."""
    has_seen_labels: bool = False

    def _outputs(self) -> list[np.ndarray]:
        return [each for each in (self.answers, self.scores) if each is not None]

    def made(self, values: np.ndarray) -> bool:
        """Return whether these are the outputs, or a column of them."""
        for output in self._outputs():
            if np.array_equal(output, values) or (values.shape[1] == 1 and (output == values).all(axis=0).any()):
                return True
        return False

    def led_to(self, values: np.ndarray) -> bool:
        """Return whether these were computed from the outputs, as by a threshold, `argmax` or `expm1`."""
        if values.shape[1] != 1:
            return False
        columns = [column for output in self._outputs() for column in output.T[:_MOST_CLASSES_COMPARED]]
        if self.scores is not None:
            columns.append(self.scores.argmax(axis=1).astype(float))
        return any(correlation(column, values[:, 0]) > _LEAST_CORRELATION for column in columns)

    def add_score(self, score: object) -> None:
        self.found.has_labels = True
        if isinstance(score, float) and score not in self.found.scores and len(self.found.scores) < _MOST_SCORES:
            self.found.scores.append(float(score))

    def add_labels(self, labels: np.ndarray | None, scored: np.ndarray | None) -> None:
        """Measure the outputs against the first labels that come. `scored` is what the metric got beside them."""
        if labels is None or self.has_seen_labels or not np.isfinite(labels).all():
            return
        model = self.model
        if model.trained.labels is None or model.ranks:
            return
        is_own_answer = scored is None or (self.answers is not None and np.array_equal(scored, self.answers))
        found = self.found.quality or Quality(len(labels))
        if model.has_classes:
            are_like_training = self._measure_classes(found, labels, scored, is_own_answer)
        else:
            are_like_training = is_own_answer
            self._measure_numbers(found, labels, scored, is_own_answer)
        if found == Quality(len(labels)):
            return
        self.has_seen_labels = True
        copies = self.found.copies
        is_first = self.found.quality is None or (copies is not None and copies.is_training_set)
        self.found.quality = found
        if is_first and are_like_training:
            model.compare_labelled(self.found, self.given, labels)

    def _measure_classes(
        self, found: Quality, labels: np.ndarray, scored: np.ndarray | None, is_own_answer: bool
    ) -> bool:
        """Return whether the labels are written as in training. They may be decoded, or one class against the rest."""
        classes = self.model.classes
        unknown = float((~np.isin(labels, classes)).mean())
        if self.scores is not None and self.scores.shape[1] <= 2:
            quality.measure_ranking(found, labels, self.scores[:, -1])
        if is_own_answer and self.answers is not None and self.answers.shape[1] == 1:
            found.unknown_labels = rounded(unknown)
            quality.measure_classes(found, labels, self.answers[:, 0])
            return True
        if len(classes) > 2 and len(np.unique(labels)) <= 2:
            return False
        if scored is not None and scored.shape[1] == 1 and np.isin(scored, labels).all():
            quality.measure_classes(found, labels, scored[:, 0])
        return not unknown

    def _measure_numbers(
        self, found: Quality, labels: np.ndarray, scored: np.ndarray | None, is_own_answer: bool
    ) -> None:
        if is_own_answer and self.answers is not None and self.answers.shape[1] == 1:
            quality.measure_numbers(found, labels, self.answers[:, 0], self.model.trained.labels)
        elif scored is not None and scored.shape[1] == 1:
            quality.measure_numbers(found, labels, scored[:, 0], trained=None)
