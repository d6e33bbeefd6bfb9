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

USUAL_CUT, DEEP_CUT = 3, 10
"""The factors by which people lower a learning rate, for a setback and for a wreck."""
_SEVERE_RATIO = 4
"""A loss that has risen to this many times its best is a wreck."""
_EARLY_POINTS = 10
"""Damage within this many points was done by the first steps."""
_WELL_BEFORE = 0.75
"""The rate at the damage is compared with its peak up to this share of the way there."""
_NEW_HIGH = 1.2
"""A rate this many times that peak has really risen."""
_ABOVE_START, _FAR_ABOVE_START = math.log(2), math.log(5)
"""Early damage counts from the first height. From the second, the rate is cut deeply twice over."""
_EXPLODED = math.log(50)
"""A rise this large needs no estimate of the noise, which the first points cannot give."""
_LONG_POINTS, _LONG_RATIO, _SHORT_RATIO = 25, 1.5, 2
"""A climb that has lasted this many points is damage at a lower ratio than a short one."""

# These move each weight by about the rate itself at each step, so the rate has a scale that holds for any model.
_ADAPTIVE = re.compile(r"(?<![a-z])(n?adam|radam|rmsprop|lion)|adam(w|ax)?$")
# These are meant to be used at a rate of 1 or more.
_UNIT_RATE = re.compile(r"adadelta|adafactor|bfgs|prodigy|dadapt|lars|noam")
_EXTREME_IF_ADAPTIVE, _EXTREME = 0.1, 1.0
"""A network seldom survives the first rate with Adam and its kin, or the second with SGD."""
_USUAL_IF_ADAPTIVE, _USUAL = 1e-3, 1e-2
"""Their usual rates."""
_ORDINARY = 0.1
"""Above this rate, a steady climb may be an overshoot after all."""
_CLIMB_BLOCKS, _FEWEST_BLOCKS, _MOSTLY = 12, 8, 0.9
"""A steady climb is this share of rises from one block of points to the next."""
_WOBBLE = 0.05
"""A loss that once fell by more than this share, beyond its noise, was being minimised."""
_STEPS_TO_DOUBLE = 10
"""An overshoot doubles the loss in fewer steps than this, unless the rate is too low for one."""


@dataclass(frozen=True)
class Blame:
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
    """Whether the loss has risen smoothly from its first point, as it does when the update has the wrong sign.

    Too high a rate makes it jump and wander, or grow by a large factor at every step.
    """
    levels, rate = run.derive(loss_levels), run.derive(setup).peak_lr or 0
    if len(levels) < _FEWEST_BLOCKS or rate > _ORDINARY or _is_extreme(run) or not run.derive(current_loss_climb):
        return False
    rises = np.diff(levels.points.blocks(_CLIMB_BLOCKS).values)
    if (rises > 0).mean() < _MOSTLY or levels.stretches.min() < levels.start - levels.scatter_around(0) - _WOBBLE:
        return False
    doubled = int((np.append(levels.logs(), math.inf) > levels.start + _ABOVE_START).argmax())
    is_slow = doubled == len(levels) or levels.step(max(0, doubled - 1)) - levels.step(0) >= _STEPS_TO_DOUBLE
    return is_slow or (_is_adaptive(run) and 0 < rate <= _USUAL)


def too_high(run: Run) -> Blame | None:
    known, levels = run.derive(setup), run.derive(loss_levels)
    if known.meaningless_level or len(levels.points) < 2 or run.derive(climbs_steadily):
        return None
    found = _blame_for_damage(run, levels) if len(run.series("loss")) >= FEWEST_POINTS else None
    if not _is_extreme(run):
        return found
    usual = _USUAL_IF_ADAPTIVE if _is_adaptive(run) else _USUAL
    if found:
        return replace(found, safe=min(found.safe or usual, usual))
    blew_up = levels.logs(0, _EARLY_POINTS).max() > levels.logs(0, 1)[0] + _ABOVE_START and run.series("loss")
    if not (blew_up or learns_nothing(run)) or weights_change(run) is False:
        return None
    for_whom = f" for {known.optimizer}" if known.optimizer else ""
    evidence = [
        Evidence(known.lr.name, f"{number(known.peak_lr or 0)}, where about {number(usual)} is usual{for_whom}"),
        Evidence(levels.points.name, "doubled within the first steps" if blew_up else "shows no learning"),
    ]
    return Blame(levels.step(0), usual, evidence, is_sure=False)


def lower_rate(run: Run) -> float | None:
    """The one rate to advise in place of the peak rate, if that is known."""
    peak, blame = run.derive(setup).peak_lr, run.derive(too_high)
    return blame.safe if blame and blame.safe > 0 else peak / cut(run) if peak else None


def cut(run: Run) -> int:
    climb = run.derive(current_loss_climb)
    is_wreck = run.derive(too_high) or (climb and climb.ratio >= _SEVERE_RATIO) or learns_nothing(run)
    return DEEP_CUT if is_wreck else USUAL_CUT


def _blame_for_damage(run: Run, levels: Levels) -> Blame | None:
    known = run.derive(setup)
    for position, floor, top in _damage(run, levels):
        last_good = levels.step(position - 1)
        well_before = levels.step(int(position * _WELL_BEFORE) - 1) if position > 1 else last_good
        earlier = known.lr.between(-math.inf, well_before)
        reached = known.lr.between(last_good, levels.step(min(position + 1, len(levels) - 1)))
        rose = bool(earlier and reached) and reached.values.max() > _NEW_HIGH * earlier.values.max()
        rose = rose and not _ends_on_the_way_up(earlier, well_before)
        if rose:
            safe = min(reached.values.max() / DEEP_CUT, earlier.values.max())
            sign = Evidence(known.lr.name, f"had just risen to a new high of {number(reached.values.max())}")
        elif position <= _EARLY_POINTS and top > levels.start + _ABOVE_START and not run.curves.is_part:
            safe = (known.peak_lr or 0) / DEEP_CUT ** (1 if top < levels.start + _FAR_ABOVE_START else 2)
            rate = f" at a rate of {number(known.peak_lr)}" if known.peak_lr else ""
            sign = Evidence(levels.points.name, f"went above its starting value within the first steps{rate}")
        else:
            continue
        sizes = f"{number(levels.value(floor))} to {number(levels.value(top))}"
        change = f"smoothed, it rose from {sizes} after step {last_good}"
        return Blame(last_good, float(safe), [Evidence(levels.points.name, change), sign], bool(rose))
    return None


def _ends_on_the_way_up(lr: Series, step: int) -> bool:
    """Whether sparse samples of a rising rate stop long before this step, so that its peak by then is unknown."""
    is_rising = len(lr) > 1 and lr.values[-1] == lr.values.max() > lr.values[0]
    return bool(is_rising and lr.steps[-1] - lr.steps[0] < _WELL_BEFORE * (step - lr.steps[0]))


def _damage(run: Run, levels: Levels) -> list[tuple[int, float, float]]:
    """Each lasting setback, earliest first, as its position and the levels before and after."""
    lasting = (spike for spike in run.derive(loss_spikes) if spike.length > BAD_BATCH_POINTS)
    found = [(spike.position, spike.base, spike.peak) for spike in lasting]
    for climb in (run.derive(highest_loss_climb), run.derive(current_loss_climb)):
        if climb and climb.ratio >= (_LONG_RATIO if climb.length >= _LONG_POINTS else _SHORT_RATIO):
            found.append((climb.position, climb.floor, climb.top))
    first = levels.logs(0, _EARLY_POINTS)
    if (exploded := first > first[0] + _EXPLODED).sum() >= 2 and not levels.offset:
        found.append((int(exploded.argmax()), float(first[0]), float(first.max())))
    return sorted(each for each in found if is_setback(levels, *each[1:]))
