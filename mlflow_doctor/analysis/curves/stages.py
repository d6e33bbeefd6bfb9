"""Where the loss rose because the watched loop began to minimise something else."""

from __future__ import annotations

import math

import numpy as np

from mlflow_doctor.analysis.curves.climbs import Climb
from mlflow_doctor.analysis.curves.levels import Levels, loss_levels, scatter
from mlflow_doctor.analysis.curves.markers import span_of_loop_steps, whole_run
from mlflow_doctor.core.evidence.stages import ObjectiveChange, RisingWeights
from mlflow_doctor.core.run import Run

SHORTEST_STAGE = 2
"""A warm-up stage may be over within this many logged points."""
_WIDTH = 4
"""The levels before and after a change are each taken from this many points."""
_SMALLEST_RISE = math.log(1.25)
"""Across a smaller rise the loss is still one curve, and is better judged whole."""
_RISE_SIGMAS = 2
"""The loop has shown the change, so the rise need only be this many times the noise."""
_NOISE_POINTS = 30
"""That noise is measured over this many points before it."""
_FEW_CHANGES = 3
"""A loop with more routine changes may just read a new shard, or raise a weight a little, each epoch."""
_SHARE_OF_TASKS = 3 / 4
"""They are folds or tasks instead, if the loss rises at this share of them."""


def stages(run: Run) -> dict[int, ObjectiveChange]:
    """Return the changes of the objective at which the loss rose and stayed up, by their position in the loss."""
    levels = run.derive(loss_levels)
    changes = run.evidence.all(ObjectiveChange)
    routine = [change for change in changes if may_be_routine(change)]
    routine_rises = _rises(run, levels, routine)
    if len(routine) > _FEW_CHANGES and len(routine_rises) < _SHARE_OF_TASKS * len(routine):
        routine_rises = {}
    return routine_rises | _rises(run, levels, [change for change in changes if not may_be_routine(change)])


def may_be_routine(change: ObjectiveChange) -> bool:
    """Return whether only the dataset or the weights of the terms changed, as they also do within one training."""
    return set(change.parts) <= {"data", "weights"}


def _rises(run: Run, levels: Levels, changes: list[ObjectiveChange]) -> dict[int, ObjectiveChange]:
    found = {}
    for change in changes:
        first, last = span_of_loop_steps(run, change.after_step + 1, change.step)
        position = clearest_rise(levels, max(first, SHORTEST_STAGE), min(last, len(levels) - 1))
        if position is not None and _is_explained_rise(levels, position, change):
            found[position] = change
    return found


def clearest_rise(levels: Levels, first: int, last: int) -> int | None:
    """Return the position, from `first` to `last`, at which both the point and the level rise most."""
    if first > last:
        return None
    start = max(0, first - _WIDTH)
    logs = levels.logs(start, last + _WIDTH)
    sums = np.r_[0, np.cumsum(logs)]
    at = np.arange(first, last + 1) - start
    begin = np.maximum(at - _WIDTH, 0)
    end = np.minimum(at + _WIDTH, len(logs))
    rise_of_level = (sums[end] - sums[at]) / (end - at) - (sums[at] - sums[begin]) / (at - begin)
    rise_of_point = logs[at] - logs[at - 1]
    return first + int((rise_of_level + rise_of_point).argmax())


def _is_explained_rise(levels: Levels, position: int, change: ObjectiveChange) -> bool:
    """Return whether the loss rose here and stayed up, but by no more than the change can account for."""
    rise = levels.level(position, position + _WIDTH) - levels.level(position - SHORTEST_STAGE, position)
    margin = _margin(levels, position)
    return margin <= rise <= _most_rise(levels, change.growth) + margin


def _margin(levels: Levels, position: int) -> float:
    """Return the smallest rise that counts at this position."""
    if position < 2 * _WIDTH:  # In fewer points, a steep fall would pass for noise.
        return _SMALLEST_RISE
    return max(_SMALLEST_RISE, _RISE_SIGMAS * scatter(levels.logs(position - _NOISE_POINTS, position)))


def _most_rise(levels: Levels, growth: float | None) -> float:
    """Return how far the weights can raise the loss. A sum of positive terms grows by no more than they do."""
    if growth is None or levels.offset:
        return math.inf
    return math.log(growth)


def is_due_to_rising_weights(run: Run, climb: Climb) -> bool:
    """Return whether the loss climbed only while the weights of its terms grew, and no further than they did."""
    levels = run.derive(loss_levels)
    whole = whole_run(run)
    whole_levels = whole.derive(loss_levels)
    earlier_points = whole_levels.position(levels.step(0))
    for rising in run.evidence.all(RisingWeights):
        first, last = (at - earlier_points for at in span_of_loop_steps(whole, rising.first_step, rising.last_step))
        if not rising.is_over:
            last = len(levels)
        if not first <= climb.position <= last:
            continue
        highest = climb.floor + _most_rise(levels, rising.growth)
        if last < len(levels):
            highest = min(highest, levels.level(last - _WIDTH // 2, last + _WIDTH // 2 + 1))
        if climb.top <= highest + _margin(levels, min(last, len(levels))):
            return True
    return False
