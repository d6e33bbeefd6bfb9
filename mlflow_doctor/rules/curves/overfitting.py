import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.series import Series, median
from mlflow_doctor.core.text import number
from mlflow_doctor.rules.curves.analysis.levels import (
    Levels,
    eval_levels,
    loss_levels,
)
from mlflow_doctor.rules.curves.analysis.setup import setup
from mlflow_doctor.rules.curves.analysis.signs import MARKERS
from mlflow_doctor.rules.curves.analysis.trainings import in_each_training

_SIGMAS = 4.5
_MEMORISED_GAP = 100.0


@dataclass
class Overfitting(Detector):
    """The validation loss has turned upwards while the training loss keeps falling.

    The model is learning its training set by heart, and the last checkpoint is worse than an earlier one. The
    rise must hold for three evaluations (two, at the end of a short run) and stand clear of the validation
    noise, so one bad point, a lucky minimum or a closing test pass does not count. It also fires when the
    training loss sinks to a hundredth of a validation loss that has stopped improving.

    With `load_best_model_at_end` it is info, since only time is lost.
    """

    rule = "overfitting"
    needs = ("loss", "eval_loss")
    uses = ("lr", *MARKERS)
    explains = ("plateau", "gradient-vanishing")
    min_rise: float = 0.1
    """How far the validation loss must be above its best, as a share of it."""

    @in_each_training
    def detect(self, run: Run) -> Iterator[Diagnosis]:
        run.derive(setup).require_meaningful_level()
        train, evals = run.derive(loss_levels), run.derive(eval_levels)
        if len(evals) < 3 or len(train) < 3:
            raise NotChecked("fewer than three evaluations")
        points = evals.points.blocks(60)
        logs = np.log(points.values + evals.offset)
        # The median of three neighbours, so that a lucky minimum is not the yardstick.
        smooth = logs if len(logs) < 8 else np.r_[logs[:2].mean(), np.median([logs[:-2], logs[1:-1], logs[2:]], axis=0)]
        best = int(smooth.argmin())
        held = min(max(3, len(logs) // 6), len(logs) - 1 - best)
        if held < (2 if run.finished and len(logs) < 8 else 3):
            return
        recent = logs[-held:]
        rise = (median(recent) if held > 2 else float(recent.min())) - smooth[best]
        now = train.level(len(train) - max(1, len(train) // 8), len(train))
        fell = _train_level_at(train, points, best) - now
        if self._has_turned(run, logs, best, recent, rise, fell) and fell > (-0.05 if rise > math.log(1.5) else 0.03):
            # Near zero, a rise of a tenth is nothing beside what was gained.
            matters = evals.undone(smooth[best], smooth[best] + rise) >= 0.03
            yield self._found(run, matters, f"has risen {math.expm1(rise):.0%} from its best", recent, now)
        elif self._has_memorised(train, evals, logs, now):
            yield self._found(run, True, "has stopped improving, far above the training loss", recent, now)

    def _has_turned(self, run: Run, logs: np.ndarray, best: int, recent: np.ndarray, rise: float, fell: float) -> bool:
        if rise < math.log1p(self.min_rise) or run.series("eval_loss").steps[-1] <= run.derive(setup).warm_until:
            return False
        floor = median(recent) - rise
        if min(median(recent[-3:]), recent[-1]) < floor + rise / 2:
            return False  # it is back near its best
        if len(logs) < 8:  # too few to know the noise, so ask for a rise at every evaluation
            rises = np.diff(logs[logs.argmin() :])
            return bool((rises > (-rise / 4 if run.finished else rise / 10)).all() and (run.finished or rise > 0.25))
        # A running job is looked at again and again, which gives chance more tries. A training loss that has
        # fallen tenfold since the best evaluation is a second sign, so less is asked of the first.
        return _clearest_rise(logs, best) > _SIGMAS + (0 if run.finished else 1) - (1.5 if fell > math.log(10) else 0)

    def _has_memorised(self, train: Levels, evals: Levels, logs: np.ndarray, now: float) -> bool:
        if train.offset or evals.offset or len(logs) < 6:
            return False
        half = len(logs) // 2
        stalled = median(logs[half:-1]) - logs[-2:].min() < 0.03
        began_together = logs[0] - train.start < math.log(3)  # else the two are simply on different scales
        still_poor = logs[-1] > train.start + math.log(0.03)
        return bool(stalled and began_together and still_poor and logs[-3:].min() - now > math.log(_MEMORISED_GAP))

    def _found(self, run: Run, matters: bool, what: str, recent: np.ndarray, train_now: float) -> Diagnosis:
        train, evals = run.derive(loss_levels), run.derive(eval_levels)
        position = int(evals.points.values.argmin())
        best, step = number(evals.points.values[position]), evals.step(position)
        keeps_best = run.flag("load_best_model_at_end", "restore_best_weights") or "best_iteration" in run.metrics
        tips = [
            f"The best checkpoint, from step {step}, is restored at the end. Early stopping would save the rest."
            if keeps_best
            else f"Use the checkpoint from step {step}, and stop early on {evals.points.name}.",
            "To get further, add data, augmentation, dropout or weight decay.",
        ]
        if run.param("num_boost_round", "n_estimators"):
            tips = [f"Keep the first {step + 1} trees, or stop early.", "To get further, use shallower trees."]
        return self.diagnose(
            Severity.WARNING if matters and not keeps_best else Severity.INFO,
            f"The validation loss {what}",
            step=step,
            last_good_step=step,
            confidence=0.9 if len(evals) >= 8 else 0.7,
            explanation="The model fits its training set ever better, and new data no better or worse.",
            evidence=[
                Evidence(evals.points.name, f"best {best} at step {step}, now {number(evals.value(median(recent)))}"),
                Evidence(train.points.name, f"now {number(train.value(train_now))}"),
            ],
            suggestions=tips,
        )


def _clearest_rise(logs: np.ndarray, best: int) -> float:
    """The largest t statistic between a stretch around the best and all that comes after it."""
    count, sums, squares = len(logs), np.r_[0, np.cumsum(logs)], np.r_[0, np.cumsum(logs**2)]
    first, end = np.ix_(range(max(0, best - 8), best + 1), range(best + 1, count - 2))
    before, after = end - first, count - end
    low, high = (sums[end] - sums[first]) / before, (sums[-1] - sums[end]) / after
    spread = (squares[-1] - squares[first] - before * low**2 - after * high**2) / (before + after - 2)
    # A steady rise is no noise, though it adds to the spread. Second differences do not see it.
    bends = np.diff(logs[max(0, min(best - 1, count - 8)) :], 2)
    variance = np.minimum(spread * (1 + 2 / (before + after)), np.mean(bends**2) / 6 * (1 + 8 / len(bends)))
    statistics = (high - low) / np.sqrt(np.maximum(variance, 1e-18) * (1 / before + 1 / after))
    return float((statistics * (before + after >= min(count, 9))).max(initial=0))


def _train_level_at(train: Levels, evals: Series, position: int) -> float:
    step = float(evals.steps[position])
    if not 0.5 <= (evals.steps[-1] + 1) / (abs(train.step(-1)) + 1) <= 1.5:  # one counts epochs, the other batches
        step = train.step(0) + (train.step(-1) - train.step(0)) * (position + 1) / len(evals)
    middle, reach = min(train.position(step), len(train) - 1), len(train) // 20
    return train.level(middle - reach, middle + reach + 1)
