"""How the return of a reinforcement-learning run has gone."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from mlflow_doctor.analysis.curves.levels import MEDIAN_ERROR
from mlflow_doctor.analysis.curves.scores import score_of
from mlflow_doctor.analysis.curves.splits import SCORES
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.scores import REWARD
from mlflow_doctor.core.series import Series, median, noise

_BLOCKS = 24
"""The return is read as the medians of about this many blocks, since single episodes vary widely."""
_NEIGHBOURS = 3
"""The first and the best level are each the median of this many blocks."""
_END_SHARE = 1 / 3
"""The present level is that of this last share of the blocks, so that a dip which heals does not count."""
_FEWEST_POINTS = 12
"""Fewer points leave too few for a start, a best and an end."""
_CLEAR_GAIN_SIGMAS = 5
"""An early peak counts if it is this many standard errors above the start."""


@dataclass(frozen=True)
class Course:
    """The first, the best and the present level of the return."""

    blocks: Series
    first: float
    best: float
    best_step: int
    now: float
    latest: float
    """The highest of the last few blocks."""
    error: float
    """The standard error of a difference between two of these levels."""
    luck: float
    """How much single points varied at the start."""


def course(run: Run) -> Course | None:
    """Return how the return has gone, or None if none was logged, or too little of one."""
    logged = (score_of(series) for role in SCORES for series in run.all_series(role))
    points = max((each.points for each in logged if each.kind is REWARD), key=len, default=None)
    if points is None or len(points) < _FEWEST_POINTS:
        return None
    whole = _course_of(points)
    early = max(_with_early_peaks(points, whole), key=lambda each: each.best - each.first, default=whole)
    if early.best - whole.best > _CLEAR_GAIN_SIGMAS * early.error:
        return early
    return replace(whole, first=min(whole.first, early.first))  # Large blocks blur a quick start, too.


def _course_of(points: Series) -> Course:
    blocks = points.blocks(_BLOCKS)
    values = blocks.values
    end = int(len(blocks) * _END_SHARE)
    levels = [median(values[at : at + _NEIGHBOURS]) for at in range(len(values) - end - _NEIGHBOURS + 1)]
    best = levels.index(max(levels))
    return Course(
        blocks=blocks,
        first=levels[0],
        best=levels[best],
        best_step=int(blocks.steps[best + 1]),
        now=median(values[-end:]),
        latest=float(values[-_NEIGHBOURS:].max()),
        error=MEDIAN_ERROR * noise(values) * math.sqrt(1 / _NEIGHBOURS + 1 / end),
        luck=points.between(-math.inf, blocks.steps[_NEIGHBOURS - 1]).noise(),
    )


def _with_early_peaks(points: Series, whole: Course) -> Iterator[Course]:
    """Yield the course with the start and the peak of its first half, its first quarter, and so on.

    Blocks grow with the run, and would in the end average away a peak that was plain while it was recent.
    """
    count = len(points) // 2
    while count >= 2 * _BLOCKS:
        head = points.head(count)
        early = _course_of(head)
        # Rare successes make the medians of small blocks jump between 0 and 1, so the peak must show in means too.
        spread = float(np.diff(head.values).std()) / math.sqrt(2)
        middle = int(early.blocks.steps.searchsorted(early.best_step))
        peak = head.between(early.blocks.steps[max(0, middle - 2)], early.blocks.steps[middle + 1]).values
        error = max(early.error, MEDIAN_ERROR * spread / math.sqrt(max(1, len(peak))))
        least_gain = _CLEAR_GAIN_SIGMAS * error
        if early.best - early.first > least_gain and peak.mean() - points.values[count:].mean() > least_gain:
            yield replace(early, now=whole.now, latest=whole.latest, error=error)
        count //= 2
