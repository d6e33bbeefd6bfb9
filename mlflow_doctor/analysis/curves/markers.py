"""What, besides the shape of the loss, says that a new training begins. Each gives positions in the loss."""

from __future__ import annotations

from dataclasses import replace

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
_LOOP_STEP_REACH = 1 / 40
"""The loop counts optimizer steps, so one of its steps is looked for within this share of the curve."""
_STEP_SLACK = 10
"""A short series may run this many steps past twice the loss's last step, and still count the same steps."""


def declared(run: Run) -> set[int]:
    """Return where the epoch begins again, or a counter such as `fold` takes a new value."""
    levels = run.derive(loss_levels)
    found = _first_epochs(levels, run.series("epoch"))
    for series in run.curves:
        if series.name.lower().removeprefix("train/") not in _COUNTERS:
            continue
        changes = np.flatnonzero(series.values[1:] != series.values[:-1]) + 1
        if _POINTS_PER_TRAINING * len(changes) <= len(levels):
            found |= _jumps(levels, series, changes)
    return found


def hinted(run: Run) -> set[int]:
    """Return where one optimizer takes over from another, a new term of the loss is logged, or a steady rate is cut."""
    levels = run.derive(loss_levels)
    lr = run.derive(setup).lr
    return _handovers(run, levels) | _new_terms(run, levels) | _rate_cuts(levels, lr)


def _first_epochs(levels: Levels, epoch: Series) -> set[int]:
    falls = np.flatnonzero(epoch.values[1:] < epoch.values[:-1]) + 1
    if not len(falls):
        return set()
    is_back_at_start = epoch.values[falls] <= epoch.values[:1] + 1
    return _jumps(levels, epoch, falls[is_back_at_start])


def _handovers(run: Run, levels: Levels) -> set[int]:
    """Return where one optimizer takes over from another."""
    optimizers = [each for each in run.evidence.all(OptimizerSteps) if each.steps]
    latest_began = max((each.last_step - each.steps + 1 for each in optimizers), default=0)
    ends = [each.last_step + 1 for each in optimizers if each.last_step < latest_began]
    return _largest_rises(levels, [span_of_loop_steps(run, end, end) for end in ends])


def whole_run(run: Run) -> Run:
    """Return the run of which this is one training, or else this one. The loop's steps are those of the whole."""
    if run.curves.whole is None:
        return run
    return replace(run, curves=run.curves.whole)


def span_of_loop_steps(run: Run, first: int, last: int) -> tuple[int, int]:
    """Return the first and the last position of the loss that may have been logged during these optimizer steps."""
    points = len(run.derive(loss_levels))
    steps = max(1, run.evidence[LoopCounts].steps)
    reach = 2 + int(points * _LOOP_STEP_REACH)
    return first * points // steps - reach, last * points // steps + reach


def _new_terms(run: Run, levels: Levels) -> set[int]:
    """Return where a term of the loss begins that is logged beside most points from then on."""
    found = set()
    for term in run.all_series("loss"):
        if run.curves.part(term) and len(term) > len(levels.points.between(term.steps[0])) / 2:
            found.add(levels.position(term.steps[0]))
    return found - {len(levels)}


def _rate_cuts(levels: Levels, lr: Series) -> set[int]:
    """Return where a steady rate is at least halved.

    A cut cannot have thrown the loss up. In a sparse log it may be a scheduler's answer to the jump instead.
    """
    is_dense = len(lr) >= len(levels) - 1 and levels.step(-1) - levels.step(0) < 2 * len(levels)
    if not is_dense:
        return set()
    older = lr.values[:-2]
    old = lr.values[1:-1]
    new = lr.values[2:]
    is_cut = (older == old) & (new > 0) & (new <= old / 2)
    return _jumps(levels, lr, np.flatnonzero(is_cut) + 2)


def _jumps(levels: Levels, marker: Series, changes: Ints) -> set[int]:
    """Return where the loss jumps at each change of a marker.

    A marker may be logged less often than the loss, so the jump may lie anywhere since its point before.
    """
    if not 0 < len(changes) <= _MOST_CHANGES or not is_on_steps_of(marker, levels.points):
        return set()
    spans = []
    for at in changes:
        first = levels.position(marker.steps[at - 1] + 1)
        last = levels.position(marker.steps[at])
        spans.append((min(first, last), last))
    return _largest_rises(levels, spans)


def _largest_rises(levels: Levels, spans: list[tuple[int, int]]) -> set[int]:
    """Return the position in each span at which the loss rises most."""
    found = set()
    for first, last in spans:
        rises = np.diff(levels.logs(first - 1, last + 1))
        if len(rises):
            found.add(max(1, first) + int(rises.argmax()))
    return found


def is_on_steps_of(series: Series, loss: Series) -> bool:
    """Return whether a series counts the same steps as the loss, and not epochs where the other counts batches."""
    if len(series) > 1:
        gap = int(series.steps[-1] - series.steps[-2])
    else:
        gap = int(series.steps[-1])
    if series.steps[-1] > 2 * abs(loss.steps[-1]) + _STEP_SLACK:
        return False
    counts_epochs = gap == 1 and series.steps[-1] < loss.steps[-1] / 2
    return not counts_epochs or series.role == "loss"
