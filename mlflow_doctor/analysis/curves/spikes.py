"""Sudden jumps that a curve's own noise cannot explain."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from mlflow_doctor.analysis.curves.levels import Levels, factor, loss_levels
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
_BACK_SIGMAS, _BACK_SHARE = 3, 0.1
"""A curve is back when it is within this much noise, or this share, of its level before."""
_HABIT_WINDOWS, _HABIT_FACTOR = 3, 2
"""A spike must be this many times any other jump in this many windows before it."""
_SHORT_CURVE_PENALTY = 3
"""The noise of a curve this short may be twice what it seems."""

_MOST_CANDIDATES = 200
"""Only this many jumps are examined closely, which bounds the cost."""
_CANDIDATE_LAG = 3
"""A candidate is compared with the point before it and this many back, since a spike may take two points to rise."""
_CANDIDATE_SHARE, _PLAIN_CANDIDATE_SHARE = 0.8, 0.5
"""That comparison is rough, so a candidate needs only this share of the rise, in logarithms."""
_FEW_CANDIDATES = 8
"""More candidates than this mean a noisy curve, so they are also compared with the noise nearby."""
_NEARBY = np.arange(2, WINDOW, 3)
"""That noise is sampled at these distances before a candidate."""
_NEARBY_SHARE = 0.6
"""The sample is small, so a candidate needs only this share of `sigmas`."""


@dataclass(frozen=True)
class Spike:
    position: int
    step: int
    base: float
    peak: float
    length: int
    """Points until the curve was back."""
    recovered: bool

    @property
    def ratio(self) -> float:
        return factor(self.peak - self.base)


def find_spikes(levels: Levels, ratio: float, window: int = WINDOW, sigmas: float = SIGMAS) -> list[Spike]:
    """With `sigmas` at 0, `ratio` is a plain limit on a point over the median of the `window` before it."""
    spikes: list[Spike] = []
    for position in _candidates(levels, ratio, window, sigmas).tolist():
        if spikes and position < spikes[-1].position + min(spikes[-1].length, window):
            continue
        before = levels.logs(position - window, position)
        base = median(before[-_BASE_POINTS:] if sigmas else before)
        rise = float(levels.logs(position, position + 1)[0]) - base
        if rise >= math.log(ratio) and (not sigmas or _stands_out(levels, position, rise, window, sigmas, spikes)):
            after = levels.logs(position, position + _RECOVERY_WINDOWS * window)
            back = after < base + min(max(_BACK_SIGMAS * noise(before), _BACK_SHARE), rise / 2)
            length = int(back.argmax()) if back.any() else len(after)
            peak = float(after[: min(length, window)].max())
            spikes.append(Spike(position, levels.step(position), base, peak, length, bool(back.any())))
    return spikes


def _stands_out(levels: Levels, position: int, rise: float, window: int, sigmas: float, earlier: list[Spike]) -> bool:
    first = max(0, position - _HABIT_WINDOWS * window)
    before = levels.logs(first, position)
    if rise < sigmas * noise(before[-window:]) * (1 + _SHORT_CURVE_PENALTY / len(before)):
        return False
    # Bursty curves have rare large jumps as a habit, which the noise between neighbours does not show.
    jumps = before[1:] - before[:-1]
    for spike in earlier:
        jumps[max(0, spike.position - first - 2) : max(0, spike.position - first + spike.length)] = 0
    return rise >= _HABIT_FACTOR * jumps.max(initial=0)


def _candidates(levels: Levels, ratio: float, window: int, sigmas: float) -> Ints:
    """The positions that may be spikes, found cheaply over the whole curve."""
    values = levels.points.values + levels.offset if levels.offset else levels.points.values
    if len(values) <= FEWEST_POINTS:
        return np.empty(0, np.int64)
    lower = np.minimum(values[FEWEST_POINTS - 1 : -1], values[FEWEST_POINTS - _CANDIDATE_LAG : -_CANDIDATE_LAG])
    if not sigmas:
        lower = np.minimum(lower, values[np.maximum(0, np.arange(FEWEST_POINTS, len(values)) - window // 2)])
    rises = values[FEWEST_POINTS:] / lower
    found = np.flatnonzero(rises >= ratio ** (_CANDIDATE_SHARE if sigmas else _PLAIN_CANDIDATE_SHARE))
    if len(found) > _FEW_CANDIDATES and sigmas:
        nearby = np.clip(found[:, None] + FEWEST_POINTS - _NEARBY, 0, None)
        usual = np.sort(np.abs(np.log(values[nearby + 1] / values[nearby])), axis=1)[:, (len(_NEARBY) - 1) // 2]
        found = found[np.log(rises[found]) >= usual * sigmas * _NEARBY_SHARE]
    if len(found) > _MOST_CANDIDATES:
        found = np.sort(found[np.argsort(rises[found])[-_MOST_CANDIDATES:]])
    return found + FEWEST_POINTS


def loss_spikes(run: Run) -> list[Spike]:
    return find_spikes(run.derive(loss_levels), SMALLEST_RATIO)
