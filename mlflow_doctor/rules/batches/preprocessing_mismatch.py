"""The rule preprocessing-mismatch."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.evidence.batches import SplitInputs
from mlflow_doctor.core.run import Run
from mlflow_doctor.rules.loop import reading

_LIMITS_OF_IMAGES = 2.2, 0.8
"""The factor between the spreads, and the shift of the mean in standard deviations. Augmentation stays within both."""
_LIMITS = {2: (2.5, 8.0), 3: (8.0, 8.0)}
"""The same for tables and sequences, by their dimensions. A series may drift far from where it began."""
_SAME_END = 0.15
"""Two ranges are the same if their ends are within this share of their width."""
_FEWEST_BATCHES = 3
"""Fewer training batches do not show how much they vary."""


@dataclass
class PreprocessingMismatch(Detector):
    """Evaluation inputs have another scale or offset than those of training.

    The validation scores are then poor for no fault of the model, and look like overfitting.

    Fires when the mean or the spread of what enters the first layer differs widely between the first training batches
    and each of the first evaluation batches. Augmentation, masking, another crop or resolution, and a series with a
    trend are quiet.

    Bad:

        train_transform = Compose([ToTensor(), Normalize(mean, std)])
        val_transform = ToTensor()

    Mended:

        train_transform = val_transform = Compose([ToTensor(), Normalize(mean, std)])
    """

    rule = "preprocessing-mismatch"
    needs = ("loop",)
    explains = ("overfitting", "split-mismatch", "not-learning", "plateau", "divergence", "worse-than-reference")

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        found = [
            each for each in run.evidence.all(SplitInputs) if each.evaluation and len(each.training) >= _FEWEST_BATCHES
        ]
        if not found:
            reading.skip(run, "no floating-point input was seen in both training and evaluation", SplitInputs.kind)
        for inputs in [each for each in found if _differs(each)][:1]:
            yield self.diagnose(
                Severity.WARNING,
                "Evaluation inputs are scaled differently from training inputs",
                explanation="The model is scored on inputs unlike those that it learned from.",
                confidence=0.85,
                step=inputs.step,
                evidence=[
                    Evidence(inputs.name, f"{_described(inputs.training)} in training"),
                    Evidence(inputs.name, f"{_described(inputs.evaluation)} in evaluation"),
                    *reading.located(inputs.location, "evaluation runs here"),
                ],
                suggestions=["Give both splits the same scaling and Normalize, with the training set's statistics."],
            )


def _differs(inputs: SplitInputs) -> bool:
    factor, shift = _LIMITS.get(inputs.dimensions, _LIMITS_OF_IMAGES)
    if inputs.dimensions in _LIMITS and (_drifts(inputs.training) or _drifts(inputs.evaluation)):
        return False
    if inputs.training_range and inputs.evaluation_range:
        (low, high), (own_low, own_high) = inputs.training_range, inputs.evaluation_range
        near = _SAME_END * (high - low)
        if abs(own_low - low) < near and abs(own_high - high) < near:
            return False  # Masks and borders change the mean and the spread. Another scaling would move an end too.
        is_one_centred = min(low, own_low) < -near and max(low, own_low) >= 0
        if is_one_centred and inputs.dimensions not in _LIMITS:  # That is a second sign, so the usual batch will do.
            (mean, spread), (own_mean, own_spread) = _usual(inputs.training), _usual(inputs.evaluation)
            if abs(own_mean - mean) > shift * max(spread, own_spread):
                return True

    def is_far(mean: float, spread: float, own_mean: float, own_spread: float) -> bool:
        # Neighbouring rows of a table or a series may be much alike, so there only their whole size can be too small.
        size = own_spread if inputs.dimensions not in _LIMITS else math.hypot(own_mean, own_spread)
        is_scaled = own_spread > factor * spread or size < spread / factor
        return is_scaled or abs(own_mean - mean) > shift * max(spread, own_spread)

    return all(is_far(*training, *evaluation) for training in inputs.training for evaluation in inputs.evaluation)


def _drifts(batches: list[tuple[float, float]]) -> bool:
    """The batches of a series that is read in order differ more than their own values do."""
    means = [mean for mean, _ in batches]
    return max(means) - min(means) > _usual(batches)[1]


def _usual(batches: list[tuple[float, float]]) -> tuple[float, float]:
    means, spreads = zip(*batches, strict=True)
    return median(means), median(spreads)


def _described(batches: list[tuple[float, float]]) -> str:
    return "mean {:.2g} and standard deviation {:.2g}".format(*_usual(batches))
