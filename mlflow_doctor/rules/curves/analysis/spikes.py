"""Sudden jumps that a curve's own noise cannot explain."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from mlflow_doctor.core.run import Run
from mlflow_doctor.core.series import Ints, median, noise
from mlflow_doctor.rules.curves.analysis.levels import Levels, loss_levels

WINDOW, SIGMAS, SMALLEST_RATIO = 50, 7.0, 1.5
FEWEST_POINTS = 6
_MOST_CANDIDATES = 200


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
        return math.exp(min(self.peak - self.base, 700))


def find_spikes(levels: Levels, ratio: float, window: int = WINDOW, sigmas: float = SIGMAS) -> list[Spike]:
    """With `sigmas` at 0, `ratio` is a plain limit on a point over the median of the `window` before it."""
    spikes: list[Spike] = []
    for position in _candidates(levels, ratio, window, sigmas).tolist():
        if spikes and position < spikes[-1].position + min(spikes[-1].length, window):
            continue
        before = levels.logs(position - window, position)
        base = median(before[-7:] if sigmas else before)
        rise = float(levels.logs(position, position + 1)[0]) - base
        if rise >= math.log(ratio) and (not sigmas or _stands_out(levels, position, rise, window, sigmas, spikes)):
            after = levels.logs(position, position + 100 * window)
            back = after < base + min(max(3 * noise(before), 0.1), rise / 2)
            length = int(back.argmax()) if back.any() else len(after)
            peak = float(after[: min(length, window)].max())
            spikes.append(Spike(position, levels.step(position), base, peak, length, bool(back.any())))
    return spikes


def _stands_out(levels: Levels, position: int, rise: float, window: int, sigmas: float, earlier: list[Spike]) -> bool:
    first = max(0, position - 3 * window)
    before = levels.logs(first, position)
    # Few points give a poor idea of the noise, so they must be exceeded by more.
    if rise < sigmas * noise(before[-window:]) * (1 + 3 / len(before)):
        return False
    # Bursty curves have rare large jumps as a habit, which the noise between neighbours does not show.
    jumps = before[1:] - before[:-1]
    for spike in earlier:
        jumps[max(0, spike.position - first - 2) : max(0, spike.position - first + spike.length)] = 0
    return rise >= 2 * jumps.max(initial=0)


def _candidates(levels: Levels, ratio: float, window: int, sigmas: float) -> Ints:
    """A cheap first sieve over the whole curve."""
    values = levels.points.values + levels.offset if levels.offset else levels.points.values
    if len(values) <= FEWEST_POINTS:
        return np.empty(0, np.int64)
    lower = np.minimum(values[FEWEST_POINTS - 1 : -1], values[FEWEST_POINTS - 3 : -3])
    if not sigmas:
        lower = np.minimum(lower, values[np.maximum(0, np.arange(FEWEST_POINTS, len(values)) - window // 2)])
    rises = values[FEWEST_POINTS:] / lower
    found = np.flatnonzero(rises >= (ratio**0.8 if sigmas else ratio**0.5))
    if len(found) > 8 and sigmas:  # a noisy curve: keep those that are large for their neighbourhood
        nearby = np.clip(found[:, None] + FEWEST_POINTS - np.arange(2, 50, 3), 0, None)
        usual = np.sort(np.abs(np.log(values[nearby + 1] / values[nearby])), axis=1)[:, 7]
        found = found[np.log(rises[found]) >= usual * sigmas * 0.6]
    if len(found) > _MOST_CANDIDATES:
        found = np.sort(found[np.argsort(rises[found])[-_MOST_CANDIDATES:]])
    return found + FEWEST_POINTS


def loss_spikes(run: Run) -> list[Spike]:
    return find_spikes(run.derive(loss_levels), SMALLEST_RATIO)
