import math
from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import counted, number
from mlflow_doctor.rules.curves.analysis import advice
from mlflow_doctor.rules.curves.analysis.climbs import current_loss_climb, is_setback
from mlflow_doctor.rules.curves.analysis.levels import loss_levels
from mlflow_doctor.rules.curves.analysis.setup import setup
from mlflow_doctor.rules.curves.analysis.signs import MARKERS
from mlflow_doctor.rules.curves.analysis.trainings import in_each_training

_LONG, _LONG_STEPS = 25, 100
"""Points, and steps of a running job. A rise that has lasted less must be at least twofold."""


@dataclass
class Divergence(Detector):
    """The loss rose well above its best level, and has stayed there.

    Training is undoing its own work, and every further step is wasted. The rise must be far beyond the noise,
    last for at least six points, and cost a real share of the progress so far: two thirds of it, or less when
    the loss is several times its best. It is critical once the loss is back where it began, or worse.

    A rise that came back is `loss-spike`. The bump after a warm restart is not judged until the learning rate
    has come down again. Adversarial and policy-gradient losses are not judged by their level.
    """

    rule = "divergence"
    needs = ("loss",)
    uses = ("grad_norm", "lr", *MARKERS)
    explains = ("loss-spike", "non-finite", "not-learning", "plateau", "gradient-noise", "gradient-vanishing")
    ratio: float = 1.3
    """The loss must be this many times its best level."""

    @in_each_training
    def detect(self, run: Run) -> Iterator[Diagnosis]:
        known, levels = run.derive(setup), run.derive(loss_levels)
        known.require_meaningful_level()
        if len(levels) < 4:
            raise NotChecked("too few points")
        climb = run.derive(current_loss_climb)
        if not climb or not is_setback(levels, climb.floor, climb.top):
            return
        is_long = climb.length >= _LONG or (run.finished and climb.length >= len(levels) / 3)
        # Batches sorted by length make the loss ramp up and down by itself.
        groups_by_length = run.flag("group_by_length") or run.param("train_sampling_strategy") == "group_by_length"
        steady = is_long and not groups_by_length
        undone = levels.undone(climb.floor, climb.top)
        far_above_start = climb.top > levels.start + math.log(1.5)
        steady = steady and (run.finished or far_above_start or levels.step(-1) - climb.step >= _LONG_STEPS)
        if climb.ratio < (self.ratio if steady else max(self.ratio, 2)):
            return
        if climb.ratio < 2 and undone < 2 / 3:  # unshuffled data makes a healthy loss wander this far
            return
        if undone < 1 and known.restarted_at(climb.step) and known.lr.values[-1] > (known.peak_lr or 0) / 4:
            return
        best, now = number(levels.value(climb.floor)), number(levels.value(climb.top))
        yield self.diagnose(
            Severity.CRITICAL if undone >= 0.9 and (is_long or climb.ratio >= 10) else Severity.WARNING,
            f"The loss rose from {best} to {now} and has not come back",
            step=climb.step,
            last_good_step=climb.last_good_step,
            confidence=0.95 if is_long else 0.8,
            explanation="The model is now worse than when it began."
            if undone > 1.05
            else f"The model has lost {min(undone, 1):.0%} of what it had learned.",
            evidence=[
                Evidence(
                    levels.points.name,
                    f"best level {best}; above it for {counted(climb.length, 'point')} since step {climb.step}",
                )
            ],
            suggestions=[
                *advice.roll_back(climb.last_good_step),
                advice.lower_lr(run, climb.step, 10 if climb.ratio >= 4 else 3),
                advice.clip(run, climb.last_good_step),
            ],
        )
