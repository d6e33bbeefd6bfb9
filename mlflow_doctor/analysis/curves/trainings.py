"""Judges each training of a run by itself, so that the start of one is no fault of the one before."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

import numpy as np

from mlflow_doctor.analysis.curves.levels import Levels, loss_levels
from mlflow_doctor.analysis.curves.markers import is_on_steps_of, whole_run
from mlflow_doctor.analysis.curves.restarts import restarts
from mlflow_doctor.analysis.curves.splits import validation
from mlflow_doctor.core import timeline
from mlflow_doctor.core.diagnosis import Diagnosis, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.updates import OptimizerSteps
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.series import Series

Rule = TypeVar("Rule")

_UNBROKEN = math.log(1.5)
"""Validation that moves by less than this into a new stage is taken to measure the same thing as before."""


def trainings(run: Run) -> list[Run]:
    """Return each training as a Run of its own, or nothing if there is only one."""
    found = run.derive(restarts)
    if not found:
        return []
    loss = run.derive(loss_levels).points
    firsts = [-math.inf, *(each.step for each in found)]
    lasts = [*(each.ended_at for each in found), math.inf]
    cuts = (functools.partial(_cut, loss, first, last) for first, last in zip(firsts, lasts, strict=True))
    return [replace(run, curves=run.curves.narrowed(cut)) for cut in cuts]


def _cut(loss: Series, first: float, last: float, series: Series) -> Series:
    """Return the part of a series that lies between two steps of the loss."""
    # An evaluation at the very step at which a training begins may be the closing one of the training before.
    if series.role == "eval_loss" and len(series) < len(loss) - 1:
        first += 1
    if is_on_steps_of(series, loss):
        return series.between(first, last)
    steps = timeline.on_steps_of(series, loss).steps
    if steps is series.steps:  # There is no clock to go by, so the points are taken to be evenly spread.
        steps = (series.steps - series.steps[0] + 1) * loss.steps[-1] // (series.steps[-1] - series.steps[0] + 1)
    return series[(steps > first) & (steps <= last)]


def in_each_training(
    detect: Callable[[Rule, Run], Iterator[Diagnosis]],
) -> Callable[[Rule, Run], Iterator[Diagnosis]]:
    """Make a rule's `detect` judge each training by itself. The first with the worst finding is reported."""

    @functools.wraps(detect)
    def detect_in_each(rule: Rule, run: Run) -> Iterator[Diagnosis]:
        parts = run.derive(trainings) or [run]
        outcomes = []
        reasons = []
        for part in parts:
            try:
                outcomes.append(list(detect(rule, part)))
            except NotChecked as reason:
                reasons.append(str(reason))
        if not outcomes:
            raise NotChecked(reasons[0])
        yield from max(outcomes, key=_worst_rank)

    return detect_in_each


def _worst_rank(found: list[Diagnosis]) -> int:
    return max((each.severity.rank for each in found), default=-1)


def in_each_training_not_outdone(
    detect: Callable[[Rule, Run], Iterator[Diagnosis]],
) -> Callable[[Rule, Run], Iterator[Diagnosis]]:
    """Do as `in_each_training`, but lower a finding about validation to info once a later stage has done better."""

    @functools.wraps(detect)
    def detect_in_each(rule: Rule, run: Run) -> Iterator[Diagnosis]:
        def in_one(rule: Rule, part: Run) -> Iterator[Diagnosis]:
            for found in detect(rule, part):
                if _was_outdone(run, found.step):
                    yield replace(found, severity=Severity.INFO)
                else:
                    yield found

        return in_each_training(in_one)(rule, run)

    return detect_in_each


def _was_outdone(run: Run, step: int | None) -> bool:
    """Return whether the step lies before the last training, whose validation ends better than any before it."""
    if sum(bool(each.steps) for each in run.evidence.all(OptimizerSteps)) != 1:
        return False  # Folds have a model and a validation set each, so one does not make up for another.
    parts = run.derive(trainings)
    whole = run.derive(validation)
    last = parts[-1].derive(validation) if parts else None
    if step is None or whole is None or last is None:
        return False
    began = last.levels.step(0)
    earlier = whole.levels.points.between(-math.inf, began - 1).values
    return bool(step < began and len(earlier) and last.levels.points.values[-1] < earlier.min())


def unbroken_validation(run: Run, evals: Levels) -> Levels:
    """Return a training's evaluations, after those of the earlier stages that they go on from.

    A stage that begins with a trained model gains little itself, so what it may lose is what all of them gained.
    """
    first_step = evals.step(0)
    for part in reversed(trainings(whole_run(run))):
        split = part.derive(validation)
        if split is None or split.levels.step(0) >= first_step:
            continue
        earlier = split.levels
        if earlier.offset or evals.offset or abs(earlier.logs(len(earlier) - 1)[0] - evals.logs(0, 1)[0]) > _UNBROKEN:
            break
        steps = np.r_[earlier.points.steps, evals.points.steps]
        values = np.r_[earlier.points.values, evals.points.values]
        evals = Levels(Series(evals.points.name, steps, values), offset=0.0)
    return evals
