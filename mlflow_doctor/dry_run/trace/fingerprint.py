"""A few numbers that stand for a tensor. The distance between two of them estimates that between their tensors."""

from __future__ import annotations

import functools
import math
import random
from dataclasses import dataclass

WIDTH = 8
"""How many numbers a fingerprint has. With fewer, the estimate would too often be several times off."""
PERIOD = 8191
"""A longer tensor is folded into rows of this length. It is a prime, so that the rows line up with no dimension."""


@dataclass(frozen=True)
class Fingerprint:
    """Random projections of a tensor's values, in their order."""

    shape: tuple[int, ...]
    """The tensor's shape, without its dimensions of size 1."""
    projections: tuple[float, ...]
    has_nan: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def norm(self) -> float:
        """An estimate of the tensor's norm."""
        return math.hypot(*self.projections) / math.sqrt(WIDTH)

    def scaled(self, factor: float) -> Fingerprint:
        return Fingerprint(self.shape, tuple(factor * each for each in self.projections), self.has_nan)

    def __add__(self, other: Fingerprint) -> Fingerprint:
        """Return the fingerprint of the sum of the two tensors."""
        sums = tuple(ours + theirs for ours, theirs in zip(self.projections, other.projections, strict=True))
        return Fingerprint(self.shape, sums, self.has_nan or other.has_nan)


def distance(first: Fingerprint | None, second: Fingerprint | None) -> float:
    """Return the norm of the tensors' difference, as a share of the larger one's. A missing tensor counts as zeros."""
    if first is None or second is None:
        present = first or second
        return float(present is not None and present.norm > 0)
    if first.size != second.size or first.has_nan != second.has_nan:
        return math.inf
    difference = math.dist(first.projections, second.projections)
    if not difference:
        return 0.0
    return difference / max(math.hypot(*first.projections), math.hypot(*second.projections))


@functools.cache
def directions() -> list[float]:
    """Return PERIOD rows of WIDTH numbers with a variance of 1. They are the same in every Python and every torch."""
    generator = random.Random(0)
    return [(generator.random() - 0.5) * math.sqrt(12) for _ in range(PERIOD * WIDTH)]
