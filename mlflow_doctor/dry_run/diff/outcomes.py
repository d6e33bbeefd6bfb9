"""Decides whether two runs differ, by what alone decides a training: its gradients and its updates.

Whatever is computed on the way may differ without harm, and only serves to explain. How far is too far comes from a
third run: the baseline again, with each layer's result nudged by a rounding error.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from mlflow_doctor.core.series import Floats
from mlflow_doctor.dry_run.diff.operations import is_forward_exact
from mlflow_doctor.dry_run.diff.pairing import pair_weights
from mlflow_doctor.dry_run.trace.fingerprint import Fingerprint, distance
from mlflow_doctor.dry_run.trace.reading import Trace
from mlflow_doctor.dry_run.trace.records import WeightUpdate

MARGIN = 6.0
"""A difference counts once it is this many times that of the nudged run."""
_KINK = 0.02
"""Rounding can take a unit across a ReLU's kink. That changes a gradient by up to this share, but not the loss."""
_MEANINGLESS = 0.5
"""Once rounding alone explains this share of a gradient, later steps tell nothing."""
_NOISE_IN_A_GRADIENT = 30.0
"""Adam magnifies an element of a gradient that is mostly rounding. One counts as such under this many errors."""
_PLAIN_DIFFERENCE = 0.05


@dataclass
class Mismatch:
    """The first update in which the runs differ."""

    number: int
    is_in_gradient: bool
    weight: int | None
    """The baseline's number of the differing weight nearest to the loss. None if only the loss can be compared."""
    difference: float
    rounding: float


@dataclass
class Agreement:
    """How far two runs agree."""

    updates: int = 0
    is_exact: bool = True
    mismatch: Mismatch | None = None
    rounding: float = 0.0
    """What rounding does to the median gradient in the last update that was compared."""


@dataclass
class _Weight:
    """One weight in one update, in each of the runs."""

    number: int
    baseline: WeightUpdate
    run: WeightUpdate
    nudged: WeightUpdate

    @property
    def difference(self) -> float:
        return distance(self.baseline.gradient, self.run.gradient)

    @property
    def noise(self) -> float:
        return distance(self.baseline.gradient, self.nudged.gradient)


@dataclass
class Outcomes:
    """Compares the updates of two runs in order."""

    baseline: Trace
    run: Trace
    pairs: dict[int, int] = field(init=False)

    def __post_init__(self) -> None:
        self.pairs = pair_weights(self.baseline.weights, self.run.weights)
        self._noisy: dict[int, np.ndarray[tuple[int], np.dtype[np.bool_]]] = {}
        self._passed: dict[int, float] = {}
        """The largest difference that has been let pass in each weight's gradient."""

    @property
    def is_split_differently(self) -> bool:
        return self.baseline.split(0) != self.run.split(0)

    @property
    def length(self) -> int:
        """The number of updates that can be compared. Epochs that are cut short end alike only under one split."""
        common = min(len(self.baseline.updates), len(self.run.updates))
        closing = self.baseline.closing_step or self.run.closing_step
        if self.is_split_differently and closing is not None:
            return min(common, sum(update.step < closing for update in self.baseline.updates))
        return common

    def first_inexact(self) -> int | None:
        """Return the first update that is not the same to the last bit."""
        return next((number for number in range(self.length) if not self._is_exact(number)), None)

    def first_plain_difference(self) -> int | None:
        """Return the first update whose gradients are so far apart that later ones need not be nudged."""
        for number in range(self.length):
            differences = [each.difference for each in self._weights(number, self.baseline) if each.baseline.gradient]
            if statistics.median(differences or [0.0]) > _PLAIN_DIFFERENCE:
                return number
        return None

    def compare(self, nudged: Trace, nudge: float) -> Agreement:
        found = Agreement()
        for number in range(min(self.length, len(nudged.updates))):
            was_exact = found.is_exact
            if not (was_exact and self._is_exact(number)):
                weights = self._weights(number, nudged)
                allowance = MARGIN * self._growth(weights)
                found.rounding = _median(each.noise for each in weights)
                found.mismatch = self._of_gradients(number, weights, nudged, allowance, nudge, was_exact)
                found.mismatch = found.mismatch or self._of_updates(number, weights, allowance, was_exact)
                if found.mismatch or allowance * found.rounding > _MEANINGLESS:
                    break
                found.is_exact = False
            found.updates += 1
        return found

    def _is_exact(self, number: int) -> bool:
        weights = self._weights(number, self.baseline)
        if not weights:
            return self.baseline.loss(number) == self.run.loss(number)
        if self._trained_on_one_side(number):
            return False
        return all(
            _equal(_ends(each.baseline, each.run), _ends(each.run, each.baseline)) and not each.difference
            for each in weights
        )

    def _weights(self, number: int, nudged: Trace) -> list[_Weight]:
        ours = self.baseline.updates[number].weights
        theirs = self.run.updates[number].weights
        third = nudged.updates[number].weights
        paired = [each for each in ours if self.pairs.get(each) in theirs and each in third]
        return [_Weight(each, ours[each], theirs[self.pairs[each]], third[each]) for each in paired]

    def _trained_on_one_side(self, number: int) -> list[int]:
        """Return the weights that one run's optimizer moves, and the other's does not even hold."""
        ours = self.baseline.updates[number].weights
        theirs = self.run.updates[number].weights
        found = []
        for weight, twin in self.pairs.items():
            our_change = ours.get(weight)
            their_change = theirs.get(twin)
            only_run_trains = not our_change and _moves(their_change)
            only_baseline_trains = not their_change and _moves(our_change)
            if only_run_trains or only_baseline_trains:
                found.append(weight)
        return found

    def _growth(self, weights: list[_Weight]) -> float:
        """Return how much further than the nudged run the run has drifted, by differences that were let pass."""
        drift = _median(_rms(np.subtract(each.baseline.before, each.run.before)) for each in weights)
        nudged_drift = _median(_rms(np.subtract(each.baseline.before, each.nudged.before)) for each in weights)
        if not nudged_drift:
            return 1.0
        return max(1.0, drift / nudged_drift)

    def _of_gradients(
        self, number: int, weights: list[_Weight], nudged: Trace, allowance: float, nudge: float, was_exact: bool
    ) -> Mismatch | None:
        loss = self.baseline.loss(number)
        loss_noise = max(_relative(loss, nudged.loss(number)), nudge)
        loss_difference = _relative(loss, self.run.loss(number))
        is_loss_different = loss_difference > allowance * loss_noise
        if not weights:  # The runs keep their weights in different forms, so only their losses can be compared.
            if not is_loss_different:
                return None
            return Mismatch(number, is_in_gradient=True, weight=None, difference=loss_difference, rounding=loss_noise)

        usual_noise = max(_median(each.noise for each in weights), nudge)
        usual_size = _median(_size(each.baseline.gradient) for each in weights)
        had_same_forward = was_exact and not loss_difference and is_forward_exact(self.baseline, self.run, number)
        for each in reversed(weights):
            noise = max(each.noise, usual_noise)
            size = max(_size(each.baseline.gradient), _size(each.run.gradient))
            is_negligible = size * min(each.difference, 1.0) <= allowance * usual_noise * usual_size
            self._passed[each.number] = max(self._passed.get(each.number, 0.0), min(each.difference, 1.0))
            if each.difference <= allowance * noise or is_negligible:
                continue
            if each.difference > _KINK or is_loss_different or had_same_forward:
                return Mismatch(number, True, each.number, each.difference, noise)
        return None

    def _of_updates(self, number: int, weights: list[_Weight], allowance: float, was_exact: bool) -> Mismatch | None:
        for weight in self._trained_on_one_side(number):
            return Mismatch(number, False, weight, 1.0, 0.0)

        if was_exact and not any(each.difference for each in weights):
            allowance = 0.0  # With the same gradients, only the optimizer's own rounding is left.
        for each in reversed(weights):
            steady = self._steady_elements(each)
            before = np.array(each.baseline.before)[steady]
            ours = np.array(_ends(each.baseline, each.run))[steady] - before
            theirs = np.subtract(_ends(each.run, each.baseline), each.run.before)[steady]
            third = np.subtract(each.nudged.after, each.nudged.before)[steady]
            by_nudge = _rms(np.subtract(each.baseline.after, each.baseline.before)[steady] - third)

            size = max(_rms(ours), _rms(theirs))
            # Weights that one side keeps in a coarser type lose updates that the other side makes.
            rounding_error = min(self.baseline.weights[each.number].rounding_error, self._run_error(each.number))
            rounding = max(by_nudge * allowance / MARGIN, size * self._passed.get(each.number, 0.0))
            rounding += 2 * rounding_error * (_rms(before) + 10 * size)
            if _rms(ours - theirs) > MARGIN * rounding:
                return Mismatch(number, False, each.number, _rms(ours - theirs) / size, rounding / size)
        return None

    def _run_error(self, number: int) -> float:
        return self.run.weights[self.pairs[number]].rounding_error

    def _steady_elements(self, weight: _Weight) -> np.ndarray[tuple[int], np.dtype[np.bool_]]:
        """Return which of the sampled elements have never had a gradient that was mostly rounding."""
        count = len(weight.baseline.before)
        zeros = [0.0] * count
        ours = np.array(weight.baseline.gradient_sample or zeros)
        theirs = np.array(weight.run.gradient_sample or zeros)
        third = np.array(weight.nudged.gradient_sample or zeros)
        error = _rms(ours - theirs)
        if error:
            error = max(error, _rms(ours - third))
        is_noisy = (np.abs(ours) < _NOISE_IN_A_GRADIENT * error) & ((ours != 0) | (theirs != 0))
        self._noisy[weight.number] = self._noisy.get(weight.number, is_noisy) | is_noisy
        return ~self._noisy[weight.number]


def _ends(change: WeightUpdate, other: WeightUpdate) -> list[float]:
    """Return the weight's values at the end of an update, as late as both runs have them."""
    if change.after_all is not None and other.after_all is not None:
        return change.after_all
    return change.after


def _moves(change: WeightUpdate | None) -> bool:
    return change is not None and not _equal(change.before, change.after)


def _equal(first: list[float], second: list[float]) -> bool:
    return bool(np.array_equal(first, second, equal_nan=True))


def _size(gradient: Fingerprint | None) -> float:
    """Return the typical size of an element."""
    if gradient is None or not gradient.size:
        return 0.0
    return gradient.norm / math.sqrt(gradient.size)


def _relative(first: float, second: float) -> float:
    if first == second or (math.isnan(first) and math.isnan(second)):
        return 0.0
    if not math.isfinite(first - second):
        return math.inf
    return abs(first - second) / max(abs(first), abs(second))


def _rms(values: Floats) -> float:
    if not len(values):
        return 0.0
    return float(np.sqrt(np.mean(np.square(np.nan_to_num(values, nan=0.0, posinf=0.0, neginf=0.0)))))


def _median(values: Iterable[float]) -> float:
    """Return the median of those that are not 0, as frozen and unused weights say nothing."""
    return statistics.median([each for each in values if each] or [0.0])
