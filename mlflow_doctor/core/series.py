"""One metric over time, with the robust window statistics that rules are made of."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

# Turns the median distance between neighbours into the standard deviation of Gaussian noise.
_NEIGHBOUR_TO_SIGMA = 1.048


def median(values: Floats) -> float:
    """`np.median` of finite values, several times quicker on short arrays, and NaN without a warning when empty."""
    count = len(values)
    if count == 0:
        return math.nan
    ordered = np.sort(values)
    return float(ordered[(count - 1) // 2] / 2 + ordered[count // 2] / 2)


def noise(values: Floats) -> float:
    """The standard deviation of the point-to-point scatter. Trends and rare spikes do not move it."""
    return _NEIGHBOUR_TO_SIGMA * median(np.abs(values[1:] - values[:-1])) if len(values) > 1 else 0.0


def trailing(mask: NDArray[np.bool_]) -> int:
    """How many points at the end satisfy the mask."""
    if not len(mask) or not mask[-1]:
        return 0
    return len(mask) if mask.all() else int(mask[::-1].argmin())


@dataclass(frozen=True, eq=False)
class Series:
    """The points of one metric. In a Run, steps never decrease, though they may repeat."""

    name: str
    steps: Ints
    values: Floats
    times: Floats | None = None
    """Seconds, where the source has them: since the epoch or, in some logs, since the run began."""
    role: str | None = None

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, which: Any) -> Series:
        """The points picked by a slice, a mask or an array of positions."""
        times = None if self.times is None else self.times[which]
        return Series(self.name, self.steps[which], self.values[which], times, self.role)

    @cached_property
    def _finite(self) -> Series | None:
        mask = np.isfinite(self.values)
        return None if mask.all() else self[mask]

    def finite(self) -> Series:
        """Without NaN and infinity."""
        return self if self._finite is None else self._finite

    def head(self, count: int) -> Series:
        return self[:count]

    def tail(self, count: int) -> Series:
        return self[max(0, len(self) - count) :]

    def between(self, first: float, last: float = math.inf) -> Series:
        """The points from step `first` to step `last`, both included."""
        return self[self._position(first, "left") : self._position(last, "right")]

    def at(self, step: float) -> float:
        """The last value logged at or before `step`, or NaN."""
        position = self._position(step, "right")
        return float(self.values[position - 1]) if position else math.nan

    def _position(self, step: float, side: Any) -> int:
        if math.isinf(step):
            return len(self) if step > 0 else 0
        # A float would make NumPy convert every step before searching.
        return int(self.steps.searchsorted(math.ceil(step) if side == "left" else math.floor(step), side))

    def median(self) -> float:
        """The median of the finite values, or NaN."""
        return median(self.finite().values)

    def noise(self) -> float:
        """The standard deviation of the point-to-point scatter. Trends and rare spikes do not move it."""
        return noise(self.finite().values)

    def blocks(self, count: int) -> Series:
        """The medians of about `count` equal blocks of finite points, each at the step where it ends.

        Blocks are counted from the end, so the newest point is always in one.
        """
        finite = self.finite()
        size = len(finite) // count
        if size < 2:
            return finite
        whole = finite[len(finite) % size :]
        ordered = np.sort(whole.values.reshape(-1, size), axis=1)
        medians = ordered[:, (size - 1) // 2] / 2 + ordered[:, size // 2] / 2
        return Series(self.name, whole.steps[size - 1 :: size], medians, role=self.role)


def empty(name: str) -> Series:
    return Series(name, np.empty(0, np.int64), np.empty(0, np.float64))
