"""Sudden jumps that a curve's own noise cannot explain."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from mlflow_doctor.analysis.curves.levels import Levels, factor, loss_levels
from mlflow_doctor.analysis.curves.running_means import noise_of_new_mean
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.series import Ints, median, noise

WINDOW = 50
"""This many earlier points show what is usual."""
SIGMAS = 7.0
"""Losses have heavy tails, so a jump must be this many times their noise."""
SMALLEST_RATIO = 1.5
"""A smaller jump is an ordinary hard batch, however calm the curve."""
FEWEST_POINTS = 6
"""The points before a spike that are needed to know the noise."""
BAD_BATCH_POINTS = 2
"""A spike that is gone within this many points has left the weights unharmed."""
_BASE_POINTS = 7
"""A spike is measured from the median of this many points, which follows a falling curve closely."""
_RECOVERY_WINDOWS = 100
"""Recovery is looked for over this many windows, which bounds the cost."""
_BACK_SIGMAS = 3
"""A curve is back when it is within this many times its noise of its level before."""
_BACK_SHARE = 0.1
"""It is also back when it is within this share of that level."""
_HABIT_WINDOWS = 3
"""A spike is compared with the other jumps in this many windows before it."""
_HABIT_FACTOR = 2
"""It must be this many times the largest of them."""
_SHORT_CURVE_PENALTY = 3
"""The noise of a curve this short may be twice what it seems."""

_MOST_CANDIDATES = 200
"""Only this many jumps are examined closely, which bounds the cost."""
_CANDIDATE_LAG = 3
"""A candidate is compared with the point before it and this many back, since a spike may take two points to rise."""
_CANDIDATE_SHARE = 0.8
"""That comparison is rough, so a candidate needs only this share of the rise, in logarithms."""
_PLAIN_CANDIDATE_SHARE = 0.5
"""It needs this share where the limit is a plain ratio."""
_FEW_CANDIDATES = 8
"""More candidates than this mean a noisy curve, so they are also compared with the noise nearby."""
_NEARBY = np.arange(2, WINDOW, 3)
"""That noise is sampled at these distances before a candidate."""
_NEARBY_SHARE = 0.6
"""The sample is small, so a candidate needs only this share of `sigmas`."""


@dataclass(frozen=True)
class Spike:
    """A sudden jump of a curve from the level `base` to the level `peak`, both in logarithms."""

    position: int
    step: int
    base: float
    peak: float
    peak_position: int
    length: int
    """The number of points until the curve was back."""
    recovered: bool

    @property
    def ratio(self) -> float:
        return factor(self.peak - self.base)


def find_spikes(levels: Levels, ratio: float, window: int = WINDOW, sigmas: float = SIGMAS) -> list[Spike]:
    """Return the spikes of a curve, earliest first.

    With `sigmas` at 0, `ratio` is a plain limit on a point over the median of the `window` before it.
    """
    spikes: list[Spike] = []
    for position in _candidates(levels, ratio, window, sigmas).tolist():
        if spikes and position < spikes[-1].position + min(spikes[-1].length, window):
            continue
        before = levels.logs(position - window, position)
        if sigmas:
            base = median(before[-_BASE_POINTS:])
        else:
            base = median(before)
        rise = float(levels.logs(position, position + 1)[0]) - base
        is_high_enough = rise >= math.log(ratio)
        if not is_high_enough:
            continue
        if sigmas and not _stands_out(levels, position, rise=rise, window=window, sigmas=sigmas, earlier=spikes):
            continue
        back_below = base + min(max(_BACK_SIGMAS * noise(before), _BACK_SHARE), rise / 2)
        spikes.append(_spike_at(levels, position, base=base, back_below=back_below, window=window))
    return spikes


def _spike_at(levels: Levels, position: int, base: float, back_below: float, window: int) -> Spike:
    """Return the spike that begins at a position and lasts until the curve is below the level `back_below`."""
    after = levels.logs(position, position + _RECOVERY_WINDOWS * window)
    is_back = after < back_below
    recovered = bool(is_back.any())
    length = len(after)
    if recovered:
        length = int(is_back.argmax())
    highest = int(after[: min(length, window)].argmax())
    return Spike(
        position=position,
        step=levels.step(position),
        base=base,
        peak=float(after[highest]),
        peak_position=position + highest,
        length=length,
        recovered=recovered,
    )


def _stands_out(levels: Levels, position: int, rise: float, window: int, sigmas: float, earlier: list[Spike]) -> bool:
    """Return whether a rise is far above both the noise and the other jumps before it, earlier spikes aside."""
    first = max(0, position - _HABIT_WINDOWS * window)
    before = levels.logs(first, position)
    if rise < sigmas * noise(before[-window:]) * (1 + _SHORT_CURVE_PENALTY / len(before)):
        return False
    # Bursty curves have rare large jumps as a habit, which the noise between neighbours does not show.
    jumps = before[1:] - before[:-1]
    for spike in earlier:
        start = spike.position - first
        jumps[max(0, start - 2) : max(0, start + spike.length)] = 0
    if rise < _HABIT_FACTOR * jumps.max(initial=0):
        return False
    return rise >= sigmas * noise_of_new_mean(levels, position)


def _candidates(levels: Levels, ratio: float, window: int, sigmas: float) -> Ints:
    """Return the positions that may be spikes, found cheaply over the whole curve."""
    values = levels.points.values
    if levels.offset:
        values = values + levels.offset
    if len(values) <= FEWEST_POINTS:
        return np.empty(0, np.int64)
    lower = np.minimum(values[FEWEST_POINTS - 1 : -1], values[FEWEST_POINTS - _CANDIDATE_LAG : -_CANDIDATE_LAG])
    share = _CANDIDATE_SHARE
    if not sigmas:
        half_a_window_back = np.maximum(0, np.arange(FEWEST_POINTS, len(values)) - window // 2)
        lower = np.minimum(lower, values[half_a_window_back])
        share = _PLAIN_CANDIDATE_SHARE
    rises = values[FEWEST_POINTS:] / lower
    found = np.flatnonzero(rises >= ratio**share)
    if len(found) > _FEW_CANDIDATES and sigmas:
        nearby = np.clip(found[:, None] + FEWEST_POINTS - _NEARBY, 0, None)
        nearby_changes = np.abs(np.log(values[nearby + 1] / values[nearby]))
        usual = np.sort(nearby_changes, axis=1)[:, (len(_NEARBY) - 1) // 2]
        found = found[np.log(rises[found]) >= usual * sigmas * _NEARBY_SHARE]
    if len(found) > _MOST_CANDIDATES:
        highest = np.argsort(rises[found])[-_MOST_CANDIDATES:]
        found = np.sort(found[highest])
    return found + FEWEST_POINTS


def loss_spikes(run: Run) -> list[Spike]:
    """Return the spikes of the loss, under the default thresholds."""
    return find_spikes(run.derive(loss_levels), SMALLEST_RATIO)
