import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mlflow_doctor.analysis.curves.chance import beats_chance, chance
from mlflow_doctor.analysis.curves.climbs import is_validation_wrecked
from mlflow_doctor.analysis.curves.guessing import learns_nothing, only_validation_guesses
from mlflow_doctor.analysis.curves.levels import Levels
from mlflow_doctor.analysis.curves.markers import MARKERS
from mlflow_doctor.analysis.curves.setup import Framework, setup
from mlflow_doctor.analysis.curves.splits import SCORES, Split, training, validation
from mlflow_doctor.analysis.curves.trainings import in_each_training
from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.process import Ending
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.series import Series, median

_FEWEST_POINTS = 3
"""A best evaluation and two worse ones are the least that shows a turn."""
_MOST_POINTS = 60
"""More evaluations than this are reduced to the medians of blocks, which bounds the cost."""
_POINTS_FOR_NOISE = 8
"""With fewer evaluations the noise is unknown, so a rise is asked for at each one instead."""
_HELD_POINTS, _HELD_SHARE = 3, 1 / 6
"""The rise must hold for this many evaluations, and for this share of them all."""
_TRAIN_END_SHARE, _TRAIN_REACH = 1 / 8, 1 / 20
"""The training loss is taken over these shares of its points: at the end, and on each side of the best evaluation."""
_LEAST_FALL = 0.03
"""The training loss must have fallen by this share since the best evaluation."""
_STEEP_RISE, _TOLERATED_TRAIN_RISE = math.log(1.5), 0.05
"""Beside a steep rise of the validation loss, it need only have stayed level."""
_LEAST_UNDONE = 0.03
"""Near zero, a rise of a tenth is nothing. It matters once it costs this share of what was gained."""
_DIP_IF_FINISHED, _STEP_IF_RUNNING, _RISE_IF_RUNNING = 1 / 4, 1 / 10, 0.25
"""A finished run's few evaluations may dip by a share of the rise. A running job's must each add to a large one."""
_SIGMAS = 4.5
"""The best evaluation is picked from many, so the rise must be this many standard errors."""
_EXTRA_SIGMAS_IF_RUNNING = 1
"""A running job is judged again and again, which gives chance more tries."""
_LARGE_FALL, _SIGMAS_SAVED = math.log(10), 1.5
"""A training loss that has fallen this far since the best evaluation is a second sign, so a lesser rise will do."""
_BEND_VARIANCE = 6
"""The second differences of white noise have this many times its variance."""
_LEAST_VARIANCE = 1e-18
"""This keeps a curve without noise from dividing by zero."""
_MEMORISED_GAP = math.log(100)
"""A training loss this far below the validation loss has been learned by heart."""
_POINTS_TO_STALL, _STALLED = 6, 0.03
"""Validation has stalled when the second half of at least this many points gains less than this share."""
_SAME_SCALE = math.log(3)
"""Two losses that begin further apart than this are on different scales."""
_STILL_POOR = math.log(0.03)
"""A validation loss below this share of the first loss is good, whatever the training loss is."""
_LEAST_STEP_RATIO, _MOST_STEP_RATIO = 0.5, 1.5
"""If the two curves' last steps are further apart than this, one counts epochs and the other batches."""
_LONGEST_PATIENCE = 20
"""Early stopping seldom waits for more epochs than this."""
_STOPPING_PARAMS = ("early_stopping_rounds", "early_stopping_round")


@dataclass
class Overfitting(Detector):
    """The validation loss has turned upwards while the training loss keeps falling.

    The model is learning its training set by heart, and the last checkpoint is worse than an earlier one. The
    rise must hold for three evaluations (two, at the end of a short run) and stand clear of the validation
    noise, so one bad point, a lucky minimum or a closing test pass does not count. It also fires when the
    training loss sinks to a hundredth of a validation loss that has stopped improving.

    With no validation loss, a validation score is judged in its place. A run with only a validation curve is judged
    too. It is info for a run that stopped early or restores its best weights, since only time is lost. Validation that
    was never better than a guess is `split-mismatch` or `not-learning` instead.

    Bad:

        model.fit(x, y, validation_data=held_out, epochs=200)

    Mended:

        stop = keras.callbacks.EarlyStopping(patience=10, restore_best_weights=True)
        model.fit(x, y, validation_data=held_out, epochs=200, callbacks=[stop])
    """

    rule = "overfitting"
    uses = ("loss", "eval_loss", *SCORES, "lr", *MARKERS)
    explains = ("plateau", "gradient-vanishing")
    min_rise: float = 0.1
    """How far the validation loss must be above its best, as a share of it."""

    @in_each_training
    def detect(self, run: Run) -> Iterator[Diagnosis]:
        run.derive(setup).require_meaningful_level()
        fitted, held_out = run.derive(training), run.derive(validation)
        if not held_out:
            raise NotChecked(run.lacks("eval_loss") or "fewer than three evaluations")
        evals, train = held_out.levels, fitted.levels if fitted and len(fitted.levels) >= _FEWEST_POINTS else None
        if len(evals) < (_FEWEST_POINTS if train else _POINTS_FOR_NOISE):
            raise NotChecked("fewer than three evaluations" if train else "too few evaluations with no training curve")
        if learns_nothing(run) or run.derive(only_validation_guesses) or is_validation_wrecked(run):
            return
        points = evals.points.blocks(_MOST_POINTS)
        logs = np.log(points.values + evals.offset)
        is_short = len(logs) < _POINTS_FOR_NOISE
        # The best level is the median of three neighbours, so that a lucky minimum does not count.
        smooth = logs if is_short else np.r_[logs[:2].mean(), np.median([logs[:-2], logs[1:-1], logs[2:]], axis=0)]
        best = int(smooth.argmin())
        held = min(max(_HELD_POINTS, int(len(logs) * _HELD_SHARE)), len(logs) - 1 - best)
        if held < _HELD_POINTS - (run.finished and is_short):
            return
        recent = logs[-held:]
        rise = (median(recent) if held > 2 else float(recent.min())) - smooth[best]
        now = train.level(len(train) - max(1, int(len(train) * _TRAIN_END_SHARE)), len(train)) if train else 0
        fell = _train_level_at(train, points, best) - now if train else 0
        # A training score stops at perfect, where a loss goes on falling.
        may_be_level = rise > _STEEP_RISE or not (fitted and fitted.loss)
        if fell > (-_TOLERATED_TRAIN_RISE if may_be_level else _LEAST_FALL) and self._has_turned(
            run, logs, best, recent, rise, fell
        ):
            matters = evals.undone(smooth[best], smooth[best] + rise) >= _LEAST_UNDONE
            lowest, last = evals.points.values.min(), evals.points.values[-1]
            change = f"{last / lowest - 1:.0%} from its best" if lowest > 0 else "from its best"
            what = f"has risen {change}" if held_out.loss else "has worsened since its best"
            yield self._found(run, held_out, matters, what, now)
        elif fitted and fitted.loss and held_out.loss and self._has_memorised(fitted.loss, evals, logs, now):
            yield self._found(run, held_out, True, "has stopped improving, far above the training loss", now)

    def _has_turned(self, run: Run, logs: np.ndarray, best: int, recent: np.ndarray, rise: float, fell: float) -> bool:
        last_step = (run.series("eval_loss") or run.series("eval_score")).steps[-1]
        if rise < math.log1p(self.min_rise) or last_step <= run.derive(setup).warm_until:
            return False
        floor = median(recent) - rise
        if min(median(recent[-_HELD_POINTS:]), recent[-1]) < floor + rise / 2:
            return False  # it is back near its best
        if len(logs) < _POINTS_FOR_NOISE:
            rises = np.diff(logs[logs.argmin() :])
            if run.finished:
                return bool((rises > -rise * _DIP_IF_FINISHED).all())
            return bool((rises > rise * _STEP_IF_RUNNING).all() and rise > _RISE_IF_RUNNING)
        needed = _SIGMAS + _EXTRA_SIGMAS_IF_RUNNING * (not run.finished) - _SIGMAS_SAVED * (fell > _LARGE_FALL)
        return _clearest_rise(logs, best) > needed

    def _has_memorised(self, train: Levels, evals: Levels, logs: np.ndarray, now: float) -> bool:
        if train.offset or evals.offset or len(logs) < _POINTS_TO_STALL:
            return False
        half = len(logs) // 2
        stalled = median(logs[half:-1]) - logs[-2:].min() < _STALLED
        began_together = logs[0] - train.start < _SAME_SCALE
        still_poor = logs[-1] > train.start + _STILL_POOR
        return bool(stalled and began_together and still_poor and logs[-_HELD_POINTS:].min() - now > _MEMORISED_GAP)

    def _found(self, run: Run, held_out: Split, matters: bool, what: str, train_now: float) -> Diagnosis:
        fitted, evals = run.derive(training), held_out.levels
        position = int(evals.points.values.argmin())
        best, step = held_out.shown(evals.points.values[position]), evals.step(position)
        now = held_out.shown(evals.points.values[-1])
        evidence = [Evidence(held_out.name, f"best {best} at step {step}, now {now}")]
        if fitted and len(fitted.levels) >= _FEWEST_POINTS:
            evidence.append(Evidence(fitted.name, f"now at a median of {fitted.shown(fitted.levels.value(train_now))}"))
        is_handled = _keeps_best(run) or _may_stop_early(run, evals, position)
        return self.diagnose(
            Severity.WARNING if matters and not is_handled else Severity.INFO,
            f"The validation {'loss' if held_out.loss else 'score'} {what}",
            step=step,
            last_good_step=step,
            confidence=0.9 if len(evals) >= _POINTS_FOR_NOISE and fitted else 0.7,
            explanation="The model fits its training set ever better, and new data no better or worse."
            if fitted or run.derive(setup).framework is Framework.BOOSTING
            else "This is usually overfitting. A training loss would tell it from an unstable run.",
            evidence=evidence,
            suggestions=_advice(run, held_out, position),
        )


def _keeps_best(run: Run) -> bool:
    restored = "best_iteration" in run.metrics or "restored_epoch" in run.metrics
    return restored or run.flag("load_best_model_at_end", "restore_best_weights") or bool(run.param(*_STOPPING_PARAMS))


def _may_stop_early(run: Run, evals: Levels, best: int) -> bool:
    """MLflow does not log the callbacks of Keras, so early stopping shows only in the number of epochs."""
    if not run.finished:
        return run.derive(setup).framework is Framework.KERAS and len(evals) - 1 - best <= _LONGEST_PATIENCE
    ending = run.evidence.get(Ending)
    ended_itself = ending is not None and ending.status == "FINISHED" and ending.how in ("ended", "unobserved")
    is_per_epoch = evals.step(-1) - evals.step(0) == len(evals) - 1
    return ended_itself and is_per_epoch and evals.step(-1) + 1 < (run.number("epochs", "max_epochs") or 0)


def _advice(run: Run, held_out: Split, best: int) -> list[str]:
    step = held_out.levels.step(best)
    if run.derive(setup).framework is Framework.BOOSTING:
        keep = f"Keep the first {step + 1} trees, or stop early."
        return [*[keep] * (not _keeps_best(run)), "To get further, use shallower trees or a lower learning rate."]
    if beats_chance(held_out, run.derive(chance), ever=True) is False:
        keep = "Evaluate earlier and more often: even the best evaluation so far is no better than a guess."
    elif _keeps_best(run):
        keep = f"The best checkpoint, from step {step}, is restored at the end."
    elif run.finished and _may_stop_early(run, held_out.levels, best):
        keep = f"The run stopped early. Its best weights are those of step {step}, which restore_best_weights keeps."
    else:
        keep = f"Use the checkpoint from step {step}, and stop early on {held_out.name}."
    return [keep, "To get further, add data, augmentation, dropout or weight decay."]


def _clearest_rise(logs: np.ndarray, best: int) -> float:
    """The largest t statistic between a stretch around the best and all that comes after it."""
    count, sums, squares = len(logs), np.r_[0, np.cumsum(logs)], np.r_[0, np.cumsum(logs**2)]
    first, end = np.ix_(range(max(0, best - _POINTS_FOR_NOISE), best + 1), range(best + 1, count - 2))
    before, after = end - first, count - end
    low, high = (sums[end] - sums[first]) / before, (sums[-1] - sums[end]) / after
    spread = (squares[-1] - squares[first] - before * low**2 - after * high**2) / (before + after - 2)
    # A steady rise is no noise, though it adds to the spread. Second differences do not see it.
    bends = np.diff(logs[max(0, min(best - 1, count - _POINTS_FOR_NOISE)) :], 2)
    # Each estimate of the variance is raised where it rests on few points.
    of_bends = np.mean(bends**2) / _BEND_VARIANCE * (1 + _POINTS_FOR_NOISE / len(bends))
    variance = np.minimum(spread * (1 + 2 / (before + after)), of_bends)
    statistics = (high - low) / np.sqrt(np.maximum(variance, _LEAST_VARIANCE) * (1 / before + 1 / after))
    return float((statistics * (before + after >= min(count, _POINTS_FOR_NOISE + 1))).max(initial=0))


def _train_level_at(train: Levels, evals: Series, position: int) -> float:
    step = float(evals.steps[position])
    if not _LEAST_STEP_RATIO <= (evals.steps[-1] + 1) / (abs(train.step(-1)) + 1) <= _MOST_STEP_RATIO:
        step = train.step(0) + (train.step(-1) - train.step(0)) * (position + 1) / len(evals)
    middle, reach = min(train.position(step), len(train) - 1), int(len(train) * _TRAIN_REACH)
    return train.level(middle - reach, middle + reach + 1)
