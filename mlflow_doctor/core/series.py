"""One metric over time, with the robust window statistics that rules are made of."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

# Turns the median distance between neighbours into the standard deviation of Gaussian noise.
_NEIGHBOUR_TO_SIGMA = 1.048


def median(values: Floats) -> float:
    """Return the median of finite values, or NaN for none. On short arrays it is much quicker than `np.median`."""
    count = len(values)
    if count == 0:
        return math.nan
    ordered = np.sort(values)
    return float(ordered[(count - 1) // 2] / 2 + ordered[count // 2] / 2)


def noise(values: Floats) -> float:
    """Return the standard deviation of the point-to-point scatter. Trends and rare spikes do not move it."""
    if len(values) < 2:
        return 0.0
    return _NEIGHBOUR_TO_SIGMA * median(np.abs(values[1:] - values[:-1]))


def trailing(mask: NDArray[np.bool_]) -> int:
    """Return how many points at the end satisfy the mask."""
    if not len(mask) or not mask[-1]:
        return 0
    if mask.all():
        return len(mask)
    return int(mask[::-1].argmin())


@dataclass(frozen=True, eq=False)
class Series:
    """The points of one metric. In a Run, steps never decrease, though they may repeat."""

    name: str
    steps: Ints
    values: Floats
    times: Floats | None = None
    """Seconds, where the source has them: since the epoch or, in some logs, since the run began."""
    role: str | None = None
    own_steps: Ints | None = None
    """The steps at which the points were measured, if `steps` holds those of a loss that counts something else."""

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, which: slice | NDArray[np.bool_] | NDArray[np.integer[Any]]) -> Series:
        """Return the points picked by a slice, a mask or an array of positions."""
        times = None
        if self.times is not None:
            times = self.times[which]
        own_steps = None
        if self.own_steps is not None:
            own_steps = self.own_steps[which]
        return Series(self.name, self.steps[which], self.values[which], times, self.role, own_steps)

    @cached_property
    def _finite(self) -> Series | None:
        """The finite points, or None if all are. A series that kept itself here would be a reference cycle."""
        mask = np.isfinite(self.values)
        if mask.all():
            return None
        return self[mask]

    def finite(self) -> Series:
        """Return the series without NaN and infinity."""
        if self._finite is None:
            return self
        return self._finite

    def head(self, count: int) -> Series:
        return self[:count]

    def tail(self, count: int) -> Series:
        return self[max(0, len(self) - count) :]

    def between(self, first: float, last: float = math.inf) -> Series:
        """Return the points from step `first` to step `last`, both included."""
        return self[self._position(first, "left") : self._position(last, "right")]

    def at(self, step: float) -> float:
        """Return the last value logged at or before `step`, or NaN."""
        position = self._position(step, "right")
        if not position:
            return math.nan
        return float(self.values[position - 1])

    def _position(self, step: float, side: Literal["left", "right"]) -> int:
        if step == math.inf:
            return len(self)
        if step == -math.inf:
            return 0
        # A float would make NumPy convert every step before searching.
        if side == "left":
            return int(self.steps.searchsorted(math.ceil(step), side))
        return int(self.steps.searchsorted(math.floor(step), side))

    def median(self) -> float:
        """Return the median of the finite values, or NaN."""
        return median(self.finite().values)

    def noise(self) -> float:
        """Return the standard deviation of the point-to-point scatter. Trends and rare spikes do not move it."""
        return noise(self.finite().values)

    def blocks(self, count: int) -> Series:
        """Return the medians of about `count` equal blocks of finite points, each at the step where it ends.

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
