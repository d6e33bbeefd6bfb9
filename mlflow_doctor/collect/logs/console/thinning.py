"""Thins the lines of a long log, and keeps those in which a fault would show."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from mlflow_doctor.core.series import Floats

_WINDOW = 64
"""A line is compared with this many of the kept lines around it."""
_LEAST_RISE = 0.25
"""As a share of the highest value around it. A rounded number may otherwise stand out by its last digit."""
_FEWEST_OUTLIERS_KEPT = 8
_LINES_PER_OUTLIER_KEPT = 4


def thin(block: Floats, stride: int, first: int) -> tuple[Floats, int]:
    """Return one row in `stride`, and how many rows stood out and could not be kept as well.

    The last row stays, and so does the first one that is not finite.
    """
    keep = np.zeros(len(block), bool)
    keep[first::stride] = True
    keep[-1] = True
    outliers = np.flatnonzero(_stand_out(block, keep))
    most = max(_FEWEST_OUTLIERS_KEPT, int(keep.sum()) // _LINES_PER_OUTLIER_KEPT)
    keep[outliers[:most]] = True
    not_finite = np.flatnonzero(~np.isfinite(block).all(axis=1))
    keep[not_finite[:1]] = True
    return block[keep], len(outliers[most:])


def _stand_out(block: Floats, keep: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return which rows have a value that is far above all those that are kept around it, or not finite among them."""
    kept = block[keep]
    # The last window takes the rest too, so that none is much shorter than the others.
    starts = np.arange(max(1, len(kept) // _WINDOW)) * _WINDOW
    following = kept[np.minimum(starts + _WINDOW, len(kept) - 1)]
    highest = np.maximum(np.maximum.reduceat(kept, starts), following)
    lowest = np.minimum(np.minimum.reduceat(kept, starts), following)
    limits = highest + np.maximum(highest - lowest, _LEAST_RISE * np.abs(highest))
    windows = np.clip((np.cumsum(keep) - 1) // _WINDOW, 0, len(starts) - 1)
    stands_out = np.zeros(len(block), bool)
    for values, limit in zip(block.T, limits.T, strict=True):
        own_limits = limit[windows]
        stands_out |= np.isfinite(own_limits) & ((values > own_limits) | ~np.isfinite(values))
    return stands_out
