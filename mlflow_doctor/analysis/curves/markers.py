"""What, besides the shape of the loss, says that a new training begins. Each gives positions in the loss."""

from __future__ import annotations

import numpy as np

from mlflow_doctor.analysis.curves.levels import Levels, loss_levels
from mlflow_doctor.analysis.curves.setup import setup
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.evidence.updates import OptimizerSteps
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.series import Ints, Series

_COUNTERS = ("fold", "member", "stage", "phase", "round", "task", "trial")
MARKERS = ("epoch", *_COUNTERS)
"""The metrics that can declare a new training. A rule names them, so that their points are kept."""
_MOST_CHANGES = 60
"""A marker that changes more often than this does not count trainings."""
_POINTS_PER_TRAINING = 5
"""Nor does one that changes within this many points of the loss."""
_HANDOVER_REACH = 1 / 40
"""The loop counts optimizer steps, so a handover is looked for within this share of the curve."""
_STEP_SLACK = 10
"""A short series may run this many steps past twice the loss's last step, and still count the same steps."""


def declared(run: Run) -> set[int]:
    """The epoch begins again, or a counter such as `fold` takes a new value."""
    levels, epoch = run.derive(loss_levels), run.series("epoch")
    fell = np.flatnonzero(epoch.values[1:] < epoch.values[:-1]) + 1
    found = _jumps(levels, epoch, fell[epoch.values[fell] <= epoch.values[:1] + 1]) if len(fell) else set()
    for counter in (each for each in run.curves if each.name.lower().removeprefix("train/") in _COUNTERS):
        changes = np.flatnonzero(counter.values[1:] != counter.values[:-1]) + 1
        if _POINTS_PER_TRAINING * len(changes) <= len(levels):
            found |= _jumps(levels, counter, changes)
    return found


def hinted(run: Run) -> set[int]:
    """A new term of the loss is logged, a steady rate is cut, or one optimizer takes over from another."""
    levels, lr = run.derive(loss_levels), run.derive(setup).lr
    found = _handovers(run, levels)
    for term in run.all_series("loss"):
        if run.curves.part(term) and len(term) > len(levels.points.between(term.steps[0])) / 2:
            found |= {levels.position(term.steps[0])} - {len(levels)}
    # A cut cannot have thrown the loss up. In a sparse log it may be a scheduler's answer to the jump instead.
    if len(lr) >= len(levels) - 1 and levels.step(-1) - levels.step(0) < 2 * len(levels):
        older, old, new = lr.values[:-2], lr.values[1:-1], lr.values[2:]
        found |= _jumps(levels, lr, np.flatnonzero((older == old) & (new > 0) & (new <= old / 2)) + 2)
    return found


def _handovers(run: Run, levels: Levels) -> set[int]:
    """Where one optimizer takes over from another."""
    optimizers = run.evidence.all(OptimizerSteps)
    latest_began = max((each.last_step - each.steps + 1 for each in optimizers if each.steps), default=0)
    ends = [each.last_step + 1 for each in optimizers if each.steps and each.last_step < latest_began]
    middles = [end * len(levels) // max(1, run.evidence[LoopCounts].steps) for end in ends]
    reach = 2 + int(len(levels) * _HANDOVER_REACH)
    return _largest_rises(levels, [(middle - reach, middle + reach) for middle in middles])


def _jumps(levels: Levels, marker: Series, changes: Ints) -> set[int]:
    """A marker may be logged less often than the loss, so the jump may lie anywhere since its point before."""
    if not 0 < len(changes) <= _MOST_CHANGES or not is_on_steps_of(marker, levels.points):
        return set()
    spans = [(levels.position(marker.steps[at - 1] + 1), levels.position(marker.steps[at])) for at in changes]
    return _largest_rises(levels, [(min(first, last), last) for first, last in spans])


def _largest_rises(levels: Levels, spans: list[tuple[int, int]]) -> set[int]:
    rises = [(max(1, first), np.diff(levels.logs(first - 1, last + 1))) for first, last in spans]
    return {first + int(each.argmax()) for first, each in rises if len(each)}


def is_on_steps_of(series: Series, loss: Series) -> bool:
    """False where one counts epochs and the other batches."""
    gap = int(series.steps[-1] - series.steps[-2]) if len(series) > 1 else int(series.steps[-1])
    if series.steps[-1] > 2 * abs(loss.steps[-1]) + _STEP_SLACK:
        return False
    return bool(gap != 1 or series.steps[-1] >= loss.steps[-1] / 2 or series.role == "loss")
