"""The one test of a param against outcomes: whether some of its values go with an outcome more than chance explains.

Scan's overview asks it of failures, and a sweep of the trials that ended near the best.

Fisher's exact test must put it below 5%, corrected for the params and for each split that could have been as clear.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass

FEWEST_RUNS = 3
"""Each side of a split needs this many runs."""
_LEAST_CONTRAST = 0.5
"""The share of runs with the outcome must be this much higher inside the chosen values than outside them."""
_SIGNIFICANCE = 0.05
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Split:
    """The runs that have some values of a param and all the others, with how many of each had the outcome."""

    hits: int
    runs: int
    other_hits: int
    other_runs: int

    @property
    def is_large_enough(self) -> bool:
        return min(self.runs, self.other_runs) >= FEWEST_RUNS

    @property
    def is_stark(self) -> bool:
        """Whether the difference is worth telling, be it chance or not."""
        if not self.is_large_enough or self.hits < FEWEST_RUNS:
            return False
        return self.hits / self.runs - self.other_hits / self.other_runs >= _LEAST_CONTRAST

    @property
    def p_value(self) -> float:
        """The chance of so many hits inside, if the param made no difference. This is Fisher's exact test."""
        if self.hits * self.other_runs <= self.other_hits * self.runs:
            return 1.0
        all_hits = self.hits + self.other_hits
        whole = _log_choose(self.runs + self.other_runs, all_hits)
        chance = 0.0
        for count in range(self.hits, min(self.runs, all_hits) + 1):
            term = math.exp(_log_choose(self.runs, count) + _log_choose(self.other_runs, all_hits - count) - whole)
            chance += term
            if term <= chance * sys.float_info.epsilon:
                break
        return chance

    def clearest_of_size(self, runs: int) -> Split:
        """Return the split of the same runs that has this many inside, and as many hits among them as can be."""
        all_hits = self.hits + self.other_hits
        hits = min(runs, all_hits)
        return Split(hits, runs, all_hits - hits, self.runs + self.other_runs - runs)


def is_telling(split: Split, tried: Mapping[int, float], tests: int) -> bool:
    """Return whether a split is stark, and would rarely arise by chance among all that were tried.

    `tried` counts the param's splits by the number of runs inside. `tests` is how many params were looked at,
    times the outcomes that each was held against.
    """
    if not split.is_stark:
        return False
    # This is Tarone's correction: a split that could never have been as clear as this one was no rival to it.
    p_value = split.p_value
    rivals = 0.0
    for runs, count in tried.items():
        clearest = split.clearest_of_size(runs)
        if clearest.is_large_enough and clearest.p_value <= p_value * (1 + _ROUNDING):
            rivals += count
    return p_value * rivals * tests <= _SIGNIFICANCE


def _log_choose(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)
