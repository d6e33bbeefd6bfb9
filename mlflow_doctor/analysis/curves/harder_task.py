"""Where the loss jumped because the task became harder, as with stronger augmentation, and the model is sound."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mlflow_doctor.analysis.curves.climbs import current_loss_climb, is_setback
from mlflow_doctor.analysis.curves.levels import Levels, loss_levels
from mlflow_doctor.analysis.curves.markers import is_on_steps_of
from mlflow_doctor.analysis.curves.spikes import loss_spikes
from mlflow_doctor.analysis.curves.splits import validation
from mlflow_doctor.analysis.curves.stages import clearest_rise
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.series import median

_EVALUATIONS = 3
"""This many evaluations after the jump are read, since averaged weights show harm only slowly."""
_NO_WORSE = math.log(1.05)
"""Evaluations of a sound model differ by this much."""
_STILL_UP = math.log(1.25)
"""A loss that is this far above its old level has not come back."""
_POINTS_AFTER = 8
"""The shape of the jump is read from this many points."""
_ONSET_POINTS = 2
"""A jump is looked for up to this many points after the beginning of a climb."""
_WATCH_SHARE = 1 / 4
"""After those it must not climb on, for this share of the time before the jump."""
_MOST_DRIFT = 1 / 3
"""A loss has merely stepped up if its level then moves by less than this share of the jump."""
_MOST_UNDONE = 3 / 4
"""Broken labels or inputs cost more than this share of the progress."""
_MOST_UNDONE_IN_VALIDATION = 1 / 4
"""Validation keeps the old task, so it may lose only this share of its own progress."""
_MOST_PASSED_ON = 1 / 2
"""Harmed weights raise both losses alike. Validation that rises by less than this share of the jump may lose more."""


class _Rise(NamedTuple):
    position: int
    step: int
    base: float
    back_at: int | None
    """The position at which the loss was back at its base, if it has come back."""


def harder_tasks(run: Run) -> dict[int, bool]:
    """Return the positions of the jumps that lasted with no sign of harm, and whether validation has looked for any."""
    levels = run.derive(loss_levels)
    split = run.derive(validation)
    evaluations = None
    if split is not None and is_on_steps_of(split.levels.points, levels.points):
        evaluations = split.levels
    found = {}
    for rise in _rises(run):
        if evaluations is not None and evaluations.step(0) < rise.step < evaluations.step(-1):
            if _spared_validation(levels, evaluations, rise):
                found[rise.position] = True
        elif _is_a_step(levels, rise) or (not run.finished and _may_become_a_step(levels, rise)):
            found[rise.position] = False
    return found


def _rises(run: Run) -> Iterator[_Rise]:
    for spike in run.derive(loss_spikes):
        back_at = spike.position + spike.length if spike.recovered else None
        yield _Rise(spike.position, spike.step, spike.base, back_at)
    climb = run.derive(current_loss_climb)  # In a noisy loss, no single point of a jump stands out as a spike.
    if climb is not None:
        # The climb may be dated by a point of noise just before the jump.
        levels = run.derive(loss_levels)
        position = clearest_rise(levels, climb.position, min(climb.position + _ONSET_POINTS, len(levels) - 1))
        if position is not None:
            yield _Rise(position, levels.step(position), climb.floor, back_at=None)


def _spared_validation(levels: Levels, evaluations: Levels, rise: _Rise) -> bool:
    before = evaluations.position(rise.step) - 1
    after = evaluations.position(rise.step + 1)
    old = evaluations.level(before, before + 1)
    worst = float(evaluations.logs(after, after + _EVALUATIONS).max())
    if worst - old < _NO_WORSE and _is_up_at(levels, rise, evaluations.step(after)):
        return True
    if not _is_a_step(levels, rise):
        return False
    if evaluations.undone(old, worst) < _MOST_UNDONE_IN_VALIDATION:
        return True
    jump = levels.value(levels.level(rise.position, rise.position + _POINTS_AFTER)) - levels.value(rise.base)
    is_mostly_in_training = evaluations.value(worst) - evaluations.value(old) < _MOST_PASSED_ON * jump
    return is_mostly_in_training and not is_setback(evaluations, old, worst)


def _is_up_at(levels: Levels, rise: _Rise, step: int) -> bool:
    """Return whether the loss had not come back by this step. An evaluation after that says nothing of the jump."""
    position = min(levels.position(step), len(levels) - 1)
    if rise.back_at is not None and position >= rise.back_at:
        return False
    return levels.level(max(rise.position, position - 2), position + 1) > rise.base + _STILL_UP


def _is_a_step(levels: Levels, rise: _Rise) -> bool:
    """Return whether the loss went on calmly at a higher level. Weights that were thrown off heal or get worse."""
    after = levels.logs(rise.position, rise.position + _POINTS_AFTER)
    if rise.back_at is not None or len(after) < 2:
        return False
    first, second = (median(half) for half in np.array_split(after, 2))
    # A few points of a slow climb look calm too, so it is followed for longer. A fall over that time is learning.
    later = levels.level(
        rise.position + len(after) // 2, rise.position + len(after) + int(rise.position * _WATCH_SHARE)
    )
    is_calm = max(abs(second - first), later - first) < _MOST_DRIFT * (first - rise.base)
    return is_calm and levels.undone(rise.base, max(first, second)) < _MOST_UNDONE


def _may_become_a_step(levels: Levels, rise: _Rise) -> bool:
    """Return whether the jump is moderate, and too young for its shape to be told from noise."""
    after = levels.logs(rise.position, rise.position + _POINTS_AFTER)
    is_young = rise.back_at is None and len(after) < _POINTS_AFTER
    return is_young and levels.undone(rise.base, median(after)) < _MOST_UNDONE
