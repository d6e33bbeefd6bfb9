import math
from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.analysis.curves import advice
from mlflow_doctor.analysis.curves.climbs import (
    CLEAR_RATIO,
    FEWEST_POINTS,
    current_loss_climb,
    is_setback,
    is_validation_wrecked,
)
from mlflow_doctor.analysis.curves.levels import loss_levels
from mlflow_doctor.analysis.curves.markers import MARKERS
from mlflow_doctor.analysis.curves.rate import climbs_steadily
from mlflow_doctor.analysis.curves.setup import Framework, setup
from mlflow_doctor.analysis.curves.trainings import in_each_training
from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import counted, number

_LONG_POINTS, _LONG_SHARE = 25, 1 / 3
"""A rise is long after this many points, or this share of a finished run."""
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
_ALL_LOST, _WORSE_THAN_START = 0.9, 1.05
"""The shares of progress lost at which a model is as bad as new, and clearly worse."""
_WRECKED_RATIO = 10
"""Such a rise is critical however short it has been."""
_SIGN = (
    "Check the sign of the update and of the loss: a steady climb from the first step is gradient ascent. Look for "
    "maximize=True, a likelihood that is not negated, or `params - updates` with optax."
)


@dataclass
class Divergence(Detector):
    """The loss rose well above its best level, and has stayed there.

    Training is undoing its own work, and every further step is wasted. The rise must be far beyond the noise,
    last for at least six points, and cost a real share of the progress so far: two thirds of it, or less when
    the loss is several times its best. It is critical once the loss is back where it began, or worse.

    A rise that came back is `loss-spike`. The bump after a warm restart is not judged until the learning rate
    has come down again. Adversarial and policy-gradient losses are not judged by their level.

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
        known, levels = run.derive(setup), run.derive(loss_levels)
        if (missing := run.lacks("loss")) and not is_validation_wrecked(run):
            raise NotChecked(missing)
        known.require_meaningful_level()
        if len(levels) < FEWEST_POINTS:
            raise NotChecked("too few points")
        climb = run.derive(current_loss_climb)
        if not climb or not is_setback(levels, climb.floor, climb.top):
            return
        is_long = climb.length >= _LONG_POINTS or (run.finished and climb.length >= len(levels) * _LONG_SHARE)
        # Batches sorted by length make the loss ramp up and down by itself.
        groups_by_length = run.flag("group_by_length") or run.param("train_sampling_strategy") == "group_by_length"
        steady = is_long and not groups_by_length
        undone = levels.undone(climb.floor, climb.top)
        far_above_start = climb.top > levels.start + _FAR_ABOVE_START
        steady = steady and (run.finished or far_above_start or levels.step(-1) - climb.step >= _LONG_STEPS)
        if climb.ratio < (self.ratio if steady else max(self.ratio, _STEEP_RATIO)):
            return
        if climb.ratio < _STEEP_RATIO and undone < _MOST_WANDER:
            return
        is_rate_high = known.lr.at(math.inf) > (known.peak_lr or 0) * _RESTART_RATE_SHARE
        if undone < 1 and is_rate_high and known.restarted_at(climb.step):
            return
        best, now = number(levels.value(climb.floor)), number(levels.value(climb.top))
        yield self.diagnose(
            Severity.CRITICAL
            if undone >= _ALL_LOST and (is_long or climb.ratio >= _WRECKED_RATIO)
            else Severity.WARNING,
            f"The smoothed loss rose from {best} to {now} and has not come back",
            step=climb.step,
            last_good_step=climb.last_good_step,
            confidence=0.95 if is_long else 0.8,
            explanation="The model is now worse than when it began."
            if undone > _WORSE_THAN_START
            else f"The model has lost {min(undone, 1):.0%} of what it had learned.",
            evidence=[
                Evidence(
                    levels.points.name,
                    f"above its best level for {counted(climb.length, 'point')} since step {climb.step}, "
                    f"with a peak of {number(levels.points.values[-max(1, climb.length) :].max())}",
                )
            ],
            suggestions=[_SIGN]
            if run.derive(climbs_steadily)
            else [
                *advice.roll_back(run, climb.last_good_step),
                *advice.lower_lr(run),
                *[advice.clip(run, climb.last_good_step)] * (known.framework is not Framework.BOOSTING),
            ],
        )
