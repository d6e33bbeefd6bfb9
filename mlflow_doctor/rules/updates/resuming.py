"""Finds the point at which a run was resumed."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.evidence.state import TrainingStart
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.series import Series, median

_CLOCK_SLACK = 0.001
"""MLflow keeps whole milliseconds."""
_LATE_START = 3
"""A curve that begins more than this many logging intervals from 0 goes on from an earlier one."""
_FIRST_POINTS = 5
"""The logging interval is taken from this many."""


@dataclass(frozen=True)
class Resume:
    """The start of a resumed training, and the losses on each side of it."""

    start: TrainingStart
    before: Series
    """The losses that this run had logged by then. Empty if the earlier part is another run."""
    after: Series


def resume(run: Run) -> Resume | None:
    """Return the latest start, if it has a new model whose logged steps go on from an earlier training."""
    loop = run.evidence[LoopCounts]
    starts = run.evidence.all(TrainingStart)
    if not starts or not starts[-1].is_new_model:
        return None
    start = starts[-1]
    before, after = _split_at(run.series("loss").finite(), start.opened_at - _CLOCK_SLACK)
    if before:
        halfway = (before.steps[0] + before.steps[-1]) / 2
        goes_on = len(after) > 0 and after.steps[0] > halfway
    else:
        goes_on = start.loaded_weights and _begins_late(after, loop)
    if not goes_on:
        return None
    return Resume(start, before, after)


def _split_at(loss: Series, time: float) -> tuple[Series, Series]:
    """Return the losses that were logged before a time, and the others. Without timestamps, none is earlier."""
    if loss.times is None:
        return loss.head(0), loss
    is_earlier = loss.times < time
    return loss[is_earlier], loss[~is_earlier]


def _begins_late(loss: Series, loop: LoopCounts) -> bool:
    """Return whether the logged steps begin far from 0, and are not those that this process has counted."""
    if len(loss) < 2:
        return False
    interval = median(np.diff(loss.steps[:_FIRST_POINTS]).astype(float))
    # Logging may also begin after a warm-up. Its steps are then those that this process has counted.
    own_counts = (loop.steps, loop.backwards, loop.epochs or 0)
    is_own_count = any(count - 2 * interval <= loss.steps[-1] <= count + interval for count in own_counts)
    return 0 < _LATE_START * interval < loss.steps[0] and not is_own_count
