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
    start: TrainingStart
    before: Series
    """The losses that this run had logged by then. Empty if the earlier part is another run."""
    after: Series


def resume(run: Run) -> Resume | None:
    """The latest start with a new model whose logged steps go on from an earlier training."""
    loop, loss = run.evidence[LoopCounts], run.series("loss").finite()
    starts = run.evidence.all(TrainingStart)
    if not starts or not starts[-1].is_new_model:
        return None
    start = starts[-1]
    is_earlier = np.zeros(len(loss), bool) if loss.times is None else loss.times < start.opened_at - _CLOCK_SLACK
    before, after = loss[is_earlier], loss[~is_earlier]
    if len(before):
        goes_on = len(after) and after.steps[0] > (before.steps[0] + before.steps[-1]) / 2
    else:
        goes_on = start.loaded_weights and _begins_late(after, loop)
    return Resume(start, before, after) if goes_on else None


def _begins_late(loss: Series, loop: LoopCounts) -> bool:
    interval = median(np.diff(loss.steps[:_FIRST_POINTS]).astype(float))
    # Logging may also begin after a warm-up. Its steps are then those that this process has counted.
    last = loss.steps[-1] if len(loss) else 0
    is_own_count = any(
        count - 2 * interval <= last <= count + interval for count in (loop.steps, loop.backwards, loop.epochs or 0)
    )
    return len(loss) > 1 and 0 < _LATE_START * interval < loss.steps[0] and not is_own_count
