"""The step at which the curves of two runs part.

It is the one from which they stay apart. That is exact for two runs with one seed, and otherwise good to about a
fiftieth of the run.
"""

from __future__ import annotations

import math
from itertools import pairwise

import numpy as np

from mlflow_doctor.analysis.compare.results import LEVEL_SHARE, SIGMAS
from mlflow_doctor.core.comparison import Measure
from mlflow_doctor.core.series import Series

_MOST_BINS = 50
"""The step is looked for among this many bins."""
_POINTS_PER_BIN = 4
"""Where the curves are dense, a bin has at least this many points."""
_APART_SHARE = 0.8
"""From that step on, the curves must be apart in this share of the bins."""
_IDENTICAL = 0.01
"""Curves that are this close at every point come from one seed, so the exact step can be named."""


def on_shared_steps(ours: Series, theirs: Series) -> tuple[Series, Series]:
    """Return the parts of two curves that lie within the steps that both cover."""
    if not ours or not theirs:
        return ours.head(0), theirs.head(0)
    first = max(ours.steps[0], theirs.steps[0])
    last = min(ours.steps[-1], theirs.steps[-1])
    return ours.between(first, last), theirs.between(first, last)


def parting_step(measure: Measure) -> int | None:
    """Return the step from which the curves stay apart, or None if they agree for as long as both last."""
    if not measure.has_curves:
        return None
    ours, theirs = on_shared_steps(*measure.curves)
    points = min(len(ours), len(theirs))
    if not points:
        return None
    bins = points
    if points >= _MOST_BINS:
        bins = min(_MOST_BINS, points // _POINTS_PER_BIN)
    first = min(ours.steps[0], theirs.steps[0])
    last = max(ours.steps[-1], theirs.steps[-1])

    starts = []
    apart = []
    for begin, end in pairwise(np.linspace(first, last + 1, bins + 1)):
        here, there = (each.between(begin, math.ceil(end) - 1) for each in (ours, theirs))
        if here and there:
            starts.append(int(max(here.steps[0], there.steps[0])))
            apart.append(_are_apart(here, there, measure))
    at = next((at for at in range(len(apart)) if apart[at] and np.mean(apart[at:]) >= _APART_SHARE), None)
    may_be_chance = at == len(apart) - 1 and points >= _MOST_BINS and math.isfinite(measure.value + measure.baseline)
    if at is None or may_be_chance:
        return None
    if np.array_equal(ours.steps, theirs.steps):
        differ = ours.steps[~np.isclose(ours.values, theirs.values, rtol=_IDENTICAL, atol=0)]
        if len(differ) and differ[0] > first and differ[0] >= starts[max(0, at - 2)]:
            return int(differ[0])
    return starts[at]


def _are_apart(here: Series, there: Series, measure: Measure) -> bool:
    """Return whether the curves are apart in one bin, and on the side on which they end."""
    our_level = float(here.values.mean())
    their_level = float(there.values.mean())
    if math.isfinite(our_level) != math.isfinite(their_level):
        return True
    error = min(here.noise(), there.noise()) * math.sqrt(2 / min(len(here), len(there)))
    margin = min(measure.tolerance, LEVEL_SHARE * min(abs(our_level), abs(their_level)))
    gap = our_level - their_level
    if measure.value < measure.baseline:
        gap = -gap
    return gap > max(SIGMAS * error, margin)
