import math
from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.analysis.curves import advice
from mlflow_doctor.analysis.curves.climbs import (
    CLEAR_RATIO,
    FEWEST_POINTS,
    Climb,
    current_loss_climb,
    is_setback,
    is_validation_wrecked,
)
from mlflow_doctor.analysis.curves.levels import loss_levels
from mlflow_doctor.analysis.curves.markers import MARKERS, whole_run
from mlflow_doctor.analysis.curves.quoting import peak
from mlflow_doctor.analysis.curves.rate import climbs_steadily
from mlflow_doctor.analysis.curves.setup import Framework, setup
from mlflow_doctor.analysis.curves.stages import is_due_to_rising_weights
from mlflow_doctor.analysis.curves.trainings import in_each_training
from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import counted, number

_LONG_POINTS = 25
"""A rise is long after this many points."""
_LONG_SHARE = 1 / 3
"""In a finished run it is also long after this share of the points."""
_LONG_STEPS = 100
"""A running job may yet come back, so its rise must also last this many steps."""
_FAR_ABOVE_START = math.log(1.5)
"""That wait is not needed once the loss is this far above its start."""
_STEEP_RATIO = 2
"""A rise that is not long must be this many times the best level."""
_MOST_WANDER = 2 / 3
"""Unshuffled data makes a healthy loss give back up to this share of its progress."""
_RESTART_RATE_SHARE = 1 / 4
"""After a warm restart, the loss is given time until the rate is back under this share of its peak."""
_WORSE_THAN_START = 1.05
"""A model that has lost more than this share of its progress is clearly worse than a new one."""
_ALL_LOST = 0.9
"""A model that has lost this share of its progress is as bad as a new one."""
_WRECKED_RATIO = 10
"""Such a rise is critical, however short it has been, once the loss is this many times its best."""
_SIGN = (
    "Check the sign of the update and of the loss: a steady climb from the first step is gradient ascent.",
    "Look for maximize=True, a likelihood that is not negated, or `params - updates` with optax.",
)


@dataclass
class Divergence(Detector):
    """The loss rose well above its best level, and has stayed there.

    Training is undoing its own work, and every further step is wasted. The rise must be far beyond the noise,
    last for at least six points, and cost a real share of the progress so far: two thirds of it, or less when
    the loss is several times its best. It is critical once the loss is back where it began, or worse.

    A rise that came back is `loss-spike`. The bump after a warm restart is not judged until the learning rate
    has come down again. Adversarial and policy-gradient losses are not judged by their level. Where a watched
    loop raises the weight of a term, as in KL annealing, a rise is only info if it ends with that of the weight, is no
    larger, and stays below the loss of the untrained model.

    A smooth climb from the very first step, at an ordinary rate, suggests that the update has the wrong sign. With
    no training loss, a validation loss counts once it is four times its first value.

    Bad:

        weights = weights + rate * gradient  # climbs the loss

    Mended:

        weights = weights - rate * gradient
    """

    rule = "divergence"
    uses = ("loss", "eval_loss", "grad_norm", "lr", *MARKERS)
    explains = (
        "loss-spike",
        "non-finite",
        "not-learning",
        "plateau",
        "gradient-noise",
        "gradient-vanishing",
    )
    ratio: float = CLEAR_RATIO
    """The loss must be this many times its best level."""

    @in_each_training
    def detect(self, run: Run) -> Iterator[Diagnosis]:
        missing = run.lacks("loss")
        if missing and not is_validation_wrecked(run):
            raise NotChecked(missing)
        run.derive(setup).require_meaningful_level()
        levels = run.derive(loss_levels)
        if len(levels) < FEWEST_POINTS:
            raise NotChecked("too few points")
        climb = run.derive(current_loss_climb)
        if not climb or not is_setback(levels, climb.floor, climb.top):
            return

        least_ratio = self.ratio
        if not _is_steady(run, climb):
            least_ratio = max(self.ratio, _STEEP_RATIO)
        if climb.ratio < least_ratio:
            return
        undone = levels.undone(climb.floor, climb.top)
        if climb.ratio < _STEEP_RATIO and undone < _MOST_WANDER:
            return
        if undone < 1 and _is_bump_of_warm_restart(run, climb):
            return
        yield self._found(run, climb, undone)

    def _found(self, run: Run, climb: Climb, undone: float) -> Diagnosis:
        levels = run.derive(loss_levels)
        is_long = _is_long(run, climb)
        severity = Severity.WARNING
        if undone >= _ALL_LOST and (is_long or climb.ratio >= _WRECKED_RATIO):
            severity = Severity.CRITICAL
        if undone > _WORSE_THAN_START:
            explanation = "The model is now worse than when it began."
        else:
            explanation = f"That undoes {min(undone, 1):.0%} of its fall since the start."
        if is_due_to_rising_weights(run, climb) and _is_below_start(run, climb):
            severity = Severity.INFO
            explanation = "The weight of one of its terms was being raised, which may be all there is to it."
        best = number(levels.value(climb.floor))
        now = number(levels.value(climb.top))
        highest = peak(levels.points.tail(max(1, climb.length)))
        points = counted(climb.length, "point")
        observation = f"above its best level for {points} since step {climb.step}, with a peak of {highest}"
        return self.diagnose(
            severity,
            f"The smoothed loss rose from {best} to {now} and has not come back",
            step=climb.step,
            last_good_step=climb.last_good_step,
            confidence=0.95 if is_long else 0.8,
            explanation=explanation,
            evidence=[Evidence(levels.points.name, observation)],
            suggestions=_advice(run, climb),
        )


def _is_below_start(run: Run, climb: Climb) -> bool:
    """Return whether the loss is still better than a new model's.

    A stage may begin where a weight begins to grow, and then only the start of the whole run shows a new model.
    """
    levels = run.derive(loss_levels)
    whole = whole_run(run).derive(loss_levels)
    undone_of_whole = whole.undone(whole.level_of(levels.value(climb.floor)), whole.level_of(levels.value(climb.top)))
    return min(levels.undone(climb.floor, climb.top), undone_of_whole) < _ALL_LOST


def _is_long(run: Run, climb: Climb) -> bool:
    if climb.length >= _LONG_POINTS:
        return True
    return run.finished and climb.length >= len(run.derive(loss_levels)) * _LONG_SHARE


def _is_steady(run: Run, climb: Climb) -> bool:
    """Return whether the climb has lasted so long that it is unlikely to come back by itself."""
    # Batches sorted by length make the loss ramp up and down by itself.
    groups_by_length = run.flag("group_by_length") or run.param("train_sampling_strategy") == "group_by_length"
    if groups_by_length or not _is_long(run, climb):
        return False
    levels = run.derive(loss_levels)
    is_far_above_start = climb.top > levels.start + _FAR_ABOVE_START
    return run.finished or is_far_above_start or levels.step(-1) - climb.step >= _LONG_STEPS


def _is_bump_of_warm_restart(run: Run, climb: Climb) -> bool:
    """Return whether the climb began at a warm restart, after which the rate has yet to come down."""
    known = run.derive(setup)
    is_high = known.lr.between(climb.step).values > (known.peak_lr or 0) * _RESTART_RATE_SHARE
    has_come_down = (is_high[:-1] & ~is_high[1:]).any()
    return bool(is_high.any() and not has_come_down and known.restarted_at(climb.step))


def _advice(run: Run, climb: Climb) -> list[str]:
    if run.derive(climbs_steadily):
        return list(_SIGN)
    tips = [*advice.lower_lr(run), *advice.roll_back(run, climb.last_good_step)]
    if run.derive(setup).framework is not Framework.BOOSTING:
        tips += advice.clip(run, climb.last_good_step)
    return tips
