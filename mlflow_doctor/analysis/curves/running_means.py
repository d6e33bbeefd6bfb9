"""Recognises a loss that is logged as the mean of its epoch so far, as by a progress bar or an `AverageMeter`.

Such a curve is calm at the end of an epoch, and as noisy as one batch at the start of the next, which looks like a
spike. It is told by its noise, which is in inverse proportion to the number of points since the epoch began.
"""

from __future__ import annotations

import math

import numpy as np

from mlflow_doctor.analysis.curves.levels import Levels
from mlflow_doctor.core.series import Floats, Ints, median

_SHORTEST_EPOCH = 5
"""Within fewer points the noise cannot be seen to fall."""
_OPENING_POINTS = 4
"""A spike that the start of an epoch makes is found among this many of its points."""
_FEWEST_BENDS = 8
"""Fewer give no slope worth testing."""
_READ_POINTS = 1000
"""About this many points are read, which bounds the cost."""
_SLOPES = (-1.4, -0.6)
"""The logarithm of the noise falls about as fast as that of the number of points rises."""
_SIGMAS = 3
"""That slope must be this many standard errors from 0, since several lengths of an epoch are tried."""
_REVERSALS = (0.2, 0.6)
"""Half of a running mean's moves undo the one before. Two in three of a plain loss's do, and none of a smooth one's."""


def noise_of_new_mean(levels: Levels, position: int) -> float:
    """Return the noise of one batch if a running mean begins again at this point or just before, and else 0."""
    moves = np.diff(levels.logs(position - _READ_POINTS, position))
    if not _REVERSALS[0] < (moves[1:] * moves[:-1] < 0).mean() < _REVERSALS[1]:
        return 0.0
    stride = 1 + position // _READ_POINTS
    read = np.arange(2, position, stride)
    older, old, new = (levels.logs(2 - back, position - back, stride) for back in (2, 1, 0))
    bends = np.abs(new - 2 * old + older)  # Second differences leave the trend out.
    lengths = {length for back in range(_OPENING_POINTS) for length in _divisors(position - back)}
    for length in sorted(lengths, reverse=True):  # A part of an epoch would pass too, and show too little noise.
        # Any loss bends most as it begins to fall, so the first epoch is not read. Nor is a bend across two epochs.
        is_usable = (read >= length) & (read % length >= 2) & (bends > 0)
        counts = read[is_usable] % length
        if length >= _SHORTEST_EPOCH and _falls_in_proportion(bends[is_usable], counts):
            return median(bends[is_usable] * counts)
    return 0.0


def _divisors(number: int) -> set[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return {*small, *(number // each for each in small)}


def _falls_in_proportion(sizes: Floats, counts: Ints) -> bool:
    if len(counts) < _FEWEST_BENDS or np.ptp(counts) == 0:
        return False
    x = np.log(counts)
    y = np.log(sizes)
    slope = np.cov(x, y, bias=True)[0, 1] / x.var()
    error = (y - slope * x).std() / (x.std() * math.sqrt(len(x)))
    return bool(_SLOPES[0] < slope < min(_SLOPES[1], -_SIGMAS * error))
