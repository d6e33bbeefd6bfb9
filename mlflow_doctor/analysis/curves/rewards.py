"""How the return of a reinforcement-learning run has gone."""

from __future__ import annotations

import math
from dataclasses import dataclass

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


def course(run: Run) -> Course | None:
    """Return how the return has gone, or None if none was logged, or too little of one."""
    logged = (score_of(series) for role in SCORES for series in run.all_series(role))
    points = max((each.points for each in logged if each.kind is REWARD), key=len, default=None)
    if points is None or len(points) < _FEWEST_POINTS:
        return None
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
    )
