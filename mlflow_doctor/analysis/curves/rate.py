"""Whether the learning rate is to blame. It is worked out once, so that a report advises one rate."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace

import numpy as np

from mlflow_doctor.analysis.curves.climbs import FEWEST_POINTS, current_loss_climb, highest_loss_climb, is_setback
from mlflow_doctor.analysis.curves.guessing import learns_nothing
from mlflow_doctor.analysis.curves.levels import Levels, loss_levels
from mlflow_doctor.analysis.curves.setup import Framework, setup, weights_change
from mlflow_doctor.analysis.curves.spikes import BAD_BATCH_POINTS, loss_spikes
from mlflow_doctor.core.diagnosis import Evidence
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.series import Series
from mlflow_doctor.core.text import number

USUAL_CUT = 3
"""The factor by which people lower a learning rate after a setback."""
DEEP_CUT = 10
"""The factor by which they lower it after a wreck."""
_SEVERE_RATIO = 4
"""A loss that has risen to this many times its best is a wreck."""
_EARLY_POINTS = 10
"""Damage within this many points was done by the first steps."""
_WELL_BEFORE = 0.75
"""The rate at the damage is compared with its peak up to this share of the way there."""
_NEW_HIGH = 1.2
"""A rate this many times that peak has really risen."""
_ABOVE_START = math.log(2)
"""Early damage counts from this height above the start."""
_FAR_ABOVE_START = math.log(5)
"""From this height, the rate is cut deeply twice over."""
_EXPLODED = math.log(50)
"""A rise this large needs no estimate of the noise, which the first points cannot give."""
_SHORT_RATIO = 2
"""A short climb is damage at this ratio."""
_LONG_RATIO = 1.5
"""A long one is damage at this lower ratio."""
_LONG_POINTS = 25
"""A climb is long when it has lasted this many points."""

# These move each weight by about the rate itself at each step, so the rate has a scale that holds for any model.
_ADAPTIVE = re.compile(r"(?<![a-z])(n?adam|radam|rmsprop|lion)|adam(w|ax)?$")
# These are meant to be used at a rate of 1 or more.
_UNIT_RATE = re.compile(r"adadelta|adafactor|bfgs|prodigy|dadapt|lars|noam")
_EXTREME_IF_ADAPTIVE = 0.1
"""A network seldom survives this rate with Adam and its kin."""
_EXTREME = 1.0
"""It seldom survives this rate with SGD."""
_USUAL_IF_ADAPTIVE = 1e-3
"""The usual rate of Adam and its kin."""
_USUAL = 1e-2
"""The usual rate of SGD."""
_ORDINARY = 0.1
"""Above this rate, a steady climb may be an overshoot after all."""
_CLIMB_BLOCKS = 12
"""A steady climb is looked for among about this many blocks of points."""
_FEWEST_BLOCKS = 8
"""Fewer blocks than this cannot show one."""
_MOSTLY = 0.9
"""In a steady climb, this share of the blocks is higher than the block before."""
_WOBBLE = 0.05
"""A loss that once fell by more than this share, beyond its noise, was being minimised."""
_STEPS_TO_DOUBLE = 10
"""An overshoot doubles the loss in fewer steps than this, unless the rate is too low for one."""


@dataclass(frozen=True)
class Blame:
    """The case against the learning rate."""

    last_good_step: int
    safe: float
    """The rate to try, or 0 if the present one is unknown."""
    evidence: list[Evidence]
    is_sure: bool


def _is_adaptive(run: Run) -> bool:
    optimizer = run.derive(setup).optimizer
    return bool(_ADAPTIVE.search(optimizer)) and not _UNIT_RATE.search(optimizer)


def _is_extreme(run: Run) -> bool:
    known = run.derive(setup)
    if not known.peak_lr or known.framework is Framework.BOOSTING or _UNIT_RATE.search(known.optimizer):
        return False
    if _is_adaptive(run):
        return known.peak_lr >= _EXTREME_IF_ADAPTIVE
    return known.peak_lr > _EXTREME or (known.peak_lr == _EXTREME and bool(known.optimizer))


def climbs_steadily(run: Run) -> bool:
    """Return whether the loss has risen smoothly from its first point, as it does when the update has the wrong sign.

    Too high a rate makes it jump and wander, or grow by a large factor at every step.
    """
    levels = run.derive(loss_levels)
    rate = run.derive(setup).peak_lr or 0
    if len(levels) < _FEWEST_BLOCKS or rate > _ORDINARY or _is_extreme(run) or not run.derive(current_loss_climb):
        return False
    rises = np.diff(levels.points.blocks(_CLIMB_BLOCKS).values)
    if (rises > 0).mean() < _MOSTLY:
        return False
    once_fell = levels.stretches.min() < levels.start - levels.scatter_around(0) - _WOBBLE
    if once_fell:
        return False
    if _doubles_slowly(levels):
        return True
    return _is_adaptive(run) and 0 < rate <= _USUAL


def _doubles_slowly(levels: Levels) -> bool:
    """Return whether the loss took longer to double than an overshoot does, or never doubled."""
    has_doubled = levels.logs() > levels.start + _ABOVE_START
    if not has_doubled.any():
        return True
    last_below = max(0, int(has_doubled.argmax()) - 1)
    return levels.step(last_below) - levels.step(0) >= _STEPS_TO_DOUBLE


def too_high(run: Run) -> Blame | None:
    """Return the case that the learning rate is too high, or None if there is none."""
    known = run.derive(setup)
    levels = run.derive(loss_levels)
    if known.meaningless_level or len(levels.points) < 2 or run.derive(climbs_steadily):
        return None
    found = None
    if len(run.series("loss")) >= FEWEST_POINTS:
        found = _blame_for_damage(run, levels)
    if not _is_extreme(run):
        return found
    usual = _USUAL_IF_ADAPTIVE if _is_adaptive(run) else _USUAL
    if found:
        return replace(found, safe=min(found.safe or usual, usual))
    return _blame_for_extreme_rate(run, levels, usual)


def _blame_for_extreme_rate(run: Run, levels: Levels, usual: float) -> Blame | None:
    """Return the case against a rate far above the usual one, if the loss blew up or shows no learning."""
    doubled_early = levels.logs(0, _EARLY_POINTS).max() > levels.logs(0, 1)[0] + _ABOVE_START
    if doubled_early and run.series("loss"):
        symptom = "doubled within the first steps"
    elif learns_nothing(run):
        symptom = "shows no learning"
    else:
        return None
    if weights_change(run) is False:
        return None
    known = run.derive(setup)
    comparison = f"{number(known.peak_lr or 0)}, where about {number(usual)} is usual"
    if known.optimizer:
        comparison += f" for {known.optimizer}"
    evidence = [Evidence(known.lr.name, comparison), Evidence(levels.points.name, symptom)]
    return Blame(last_good_step=levels.step(0), safe=usual, evidence=evidence, is_sure=False)


def lower_rate(run: Run) -> float | None:
    """Return the one rate to advise in place of the peak rate, if that is known."""
    blame = run.derive(too_high)
    if blame and blame.safe > 0:
        return blame.safe
    peak = run.derive(setup).peak_lr
    if peak:
        return peak / cut(run)
    return None


def cut(run: Run) -> int:
    """Return the factor by which to lower the learning rate."""
    climb = run.derive(current_loss_climb)
    is_wreck = run.derive(too_high) or (climb and climb.ratio >= _SEVERE_RATIO) or learns_nothing(run)
    if is_wreck:
        return DEEP_CUT
    return USUAL_CUT


def _blame_for_damage(run: Run, levels: Levels) -> Blame | None:
    """Return the case against the rate for the first setback that followed a new high, or came in the first steps."""
    known = run.derive(setup)
    for position, floor, top in _damage(run, levels):
        last_good = levels.step(position - 1)
        new_high = _new_high_at(known.lr, levels, position)
        if new_high:
            earlier_peak, reached = new_high
            safe = min(reached / DEEP_CUT, earlier_peak)
            sign = Evidence(known.lr.name, f"had just risen to a new high of {number(reached)}")
        elif position <= _EARLY_POINTS and top > levels.start + _ABOVE_START and not run.curves.is_part:
            cuts = 1 if top < levels.start + _FAR_ABOVE_START else 2
            safe = (known.peak_lr or 0) / DEEP_CUT**cuts
            observation = "went above its starting value within the first steps"
            if known.peak_lr:
                observation += f" at a rate of {number(known.peak_lr)}"
            sign = Evidence(levels.points.name, observation)
        else:
            continue
        sizes = f"{number(levels.value(floor))} to {number(levels.value(top))}"
        change = Evidence(levels.points.name, f"its smoothed level rose from {sizes} after step {last_good}")
        return Blame(last_good_step=last_good, safe=float(safe), evidence=[change, sign], is_sure=bool(new_high))
    return None


def _new_high_at(lr: Series, levels: Levels, position: int) -> tuple[float, float] | None:
    """Return the rate's earlier peak and the new high that it had reached at a position of the loss, if it had."""
    last_good = levels.step(position - 1)
    well_before = last_good
    if position > 1:
        well_before = levels.step(int(position * _WELL_BEFORE) - 1)
    earlier = lr.between(-math.inf, well_before)
    around = lr.between(last_good, levels.step(min(position + 1, len(levels) - 1)))
    if not earlier or not around:
        return None
    earlier_peak = earlier.values.max()
    reached = around.values.max()
    if reached > _NEW_HIGH * earlier_peak and not _ends_on_the_way_up(earlier, well_before):
        return earlier_peak, reached
    return None


def _ends_on_the_way_up(lr: Series, step: int) -> bool:
    """Return whether sparse samples of a rising rate stop long before this step, so its peak by then is unknown."""
    is_rising = len(lr) > 1 and lr.values[-1] == lr.values.max() > lr.values[0]
    return bool(is_rising and lr.steps[-1] - lr.steps[0] < _WELL_BEFORE * (step - lr.steps[0]))


def _damage(run: Run, levels: Levels) -> list[tuple[int, float, float]]:
    """Return each lasting setback, earliest first, as its position and the levels before and after."""
    lasting = (spike for spike in run.derive(loss_spikes) if spike.length > BAD_BATCH_POINTS)
    found = [(spike.position, spike.base, spike.peak) for spike in lasting]
    for climb in (run.derive(highest_loss_climb), run.derive(current_loss_climb)):
        if not climb:
            continue
        least_ratio = _LONG_RATIO if climb.length >= _LONG_POINTS else _SHORT_RATIO
        if climb.ratio >= least_ratio:
            found.append((climb.position, climb.floor, climb.top))
    opening = levels.logs(0, _EARLY_POINTS)
    exploded = opening > opening[0] + _EXPLODED
    if exploded.sum() >= 2 and not levels.offset:
        found.append((int(exploded.argmax()), float(opening[0]), float(opening.max())))
    return sorted((position, floor, top) for position, floor, top in found if is_setback(levels, floor, top))
