"""The rule preprocessing-mismatch."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity, worst
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.batches import SplitInputs
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.evidence.rows import Evaluation
from mlflow_doctor.core.run import Run
from mlflow_doctor.rules.loop import reading
from mlflow_doctor.rules.rows import mismatches
from mlflow_doctor.rules.rows.reading import unless_unchecked

_Moments = tuple[float, float]
"""The mean and the standard deviation of a batch."""


@dataclass(frozen=True)
class _Limits:
    """How far two batches may differ and still have been prepared in the same way."""

    factor: float
    """The factor between their spreads."""
    shift: float
    """The shift of the mean, in standard deviations."""


_LIMITS_OF_IMAGES = _Limits(factor=2.2, shift=0.8)
"""Augmentation stays within these."""
_LIMITS = {2: _Limits(factor=2.5, shift=8.0), 3: _Limits(factor=8.0, shift=8.0)}
"""The limits for tables and sequences, by their dimensions. A series may drift far from where it began."""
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
    trend are quiet. It is only info for a further dataset when the first agrees with training, since that may be a
    test of robustness.

    After a fit of scikit-learn or a boosting library, it fires when most columns reach `predict` on another scale, when
    they come in another order, and when they went through a step that was fitted again on them.

    Bad:

        train_transform = Compose([ToTensor(), Normalize(mean, std)])
        val_transform = ToTensor()

    Mended:

        train_transform = val_transform = Compose([ToTensor(), Normalize(mean, std)])
    """

    rule = "preprocessing-mismatch"
    needs = ("loop",)
    or_needs = (Evaluation,)
    explains = ("overfitting", "split-mismatch", "not-learning", "plateau", "divergence", "worse-than-reference")

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        yield from mismatches.in_fits(self, run)
        if LoopCounts in run.evidence:
            yield from unless_unchecked(self._in_loop(run), bool(run.derive(mismatches.compared)))
        elif not run.derive(mismatches.compared):
            raise NotChecked("no numeric columns of new rows were given to a fitted model")

    def _in_loop(self, run: Run) -> Iterator[Diagnosis]:
        found = [
            each for each in run.evidence.all(SplitInputs) if each.evaluation and len(each.training) >= _FEWEST_BATCHES
        ]
        if not found:
            reading.skip(run, "no floating-point input was seen in both training and evaluation", SplitInputs.kind)
        first_sets = {each.name: each for each in reversed(found)}
        yield from worst(self._finding(each, each is first_sets[each.name]) for each in found if _differs(each))

    def _finding(self, inputs: SplitInputs, is_first_set: bool) -> Diagnosis:
        severity = Severity.WARNING
        problem = "Evaluation inputs are scaled differently from training inputs"
        if not is_first_set:
            severity = Severity.INFO
            problem = "One evaluation set is scaled differently from training inputs, though the first is not"
        return self.diagnose(
            severity,
            problem,
            explanation="The model is scored on inputs unlike those that it learned from.",
            confidence=0.85,
            step=inputs.step,
            location=inputs.location,
            evidence=[
                Evidence(inputs.name, f"{_described(inputs.training)} in training"),
                Evidence(inputs.name, f"{_described(inputs.evaluation)} in evaluation"),
            ],
            suggestions=["Give both splits the same scaling and Normalize, with the training set's statistics."],
        )


def _differs(inputs: SplitInputs) -> bool:
    """Return whether the evaluation batches have another scale or offset than the training batches."""
    limits = _LIMITS.get(inputs.dimensions, _LIMITS_OF_IMAGES)
    is_image = inputs.dimensions not in _LIMITS
    if not is_image and (_drifts(inputs.training) or _drifts(inputs.evaluation)):
        return False
    if inputs.training_range and inputs.evaluation_range:
        low, high = inputs.training_range
        eval_low, eval_high = inputs.evaluation_range
        near = _SAME_END * (high - low)
        if abs(eval_low - low) < near and abs(eval_high - high) < near:
            return False  # Masks and borders change the mean and the spread. Another scaling would move an end too.
        is_one_centred = min(low, eval_low) < -near and max(low, eval_low) >= 0
        # That is a second sign, so the usual batch will do.
        if is_one_centred and is_image and _is_shifted(_usual(inputs.training), _usual(inputs.evaluation), limits):
            return True
    return all(
        _is_scaled(training, evaluation, limits, is_image) or _is_shifted(training, evaluation, limits)
        for training in inputs.training
        for evaluation in inputs.evaluation
    )


def _is_scaled(training: _Moments, evaluation: _Moments, limits: _Limits, is_image: bool) -> bool:
    _, spread = training
    eval_mean, eval_spread = evaluation
    size = eval_spread
    if not is_image:
        # Neighbouring rows of a table or a series may be much alike, so there only their whole size can be too small.
        size = math.hypot(eval_mean, eval_spread)
    return eval_spread > limits.factor * spread or size < spread / limits.factor


def _is_shifted(training: _Moments, evaluation: _Moments, limits: _Limits) -> bool:
    mean, spread = training
    eval_mean, eval_spread = evaluation
    return abs(eval_mean - mean) > limits.shift * max(spread, eval_spread)


def _drifts(batches: list[_Moments]) -> bool:
    """Return whether the batches differ more than their own values do, as those of a series read in order do."""
    means = [mean for mean, _ in batches]
    _, usual_spread = _usual(batches)
    return max(means) - min(means) > usual_spread


def _usual(batches: list[_Moments]) -> _Moments:
    means, spreads = zip(*batches, strict=True)
    return median(means), median(spreads)


def _described(batches: list[_Moments]) -> str:
    mean, spread = _usual(batches)
    return f"mean {mean:.2g} and standard deviation {spread:.2g}"
