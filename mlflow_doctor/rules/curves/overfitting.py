import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mlflow_doctor.analysis.curves.chance import beats_chance, chance
from mlflow_doctor.analysis.curves.climbs import is_setback, is_validation_wrecked
from mlflow_doctor.analysis.curves.guessing import learns_nothing, only_validation_guesses
from mlflow_doctor.analysis.curves.levels import Levels, loss_levels
from mlflow_doctor.analysis.curves.markers import MARKERS, whole_run
from mlflow_doctor.analysis.curves.quoting import median_of
from mlflow_doctor.analysis.curves.setup import Framework, setup
from mlflow_doctor.analysis.curves.splits import SCORES, Split, training, validation
from mlflow_doctor.analysis.curves.trainings import in_each_training_not_outdone, unbroken_validation
from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.process import Ending
from mlflow_doctor.core.evidence.time import TimeBudget
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.series import Floats, Series, median

_FEWEST_POINTS = 3
"""A best evaluation and two worse ones are the least that shows a turn."""
_MOST_POINTS = 60
"""More evaluations than this are reduced to the medians of blocks, which bounds the cost."""
_POINTS_FOR_NOISE = 8
"""With fewer evaluations the noise is unknown, so a rise is asked for at each one instead."""
_HELD_POINTS = 3
"""The rise must hold for this many evaluations."""
_HELD_SHARE = 1 / 6
"""It must also hold for this share of them all."""
_TRAIN_END_SHARE = 1 / 8
"""The present training loss is taken over this last share of its points."""
_TRAIN_REACH = 1 / 20
"""The training loss at the best evaluation is taken over this share of its points on each side."""
_LEAST_FALL = 0.03
"""The training loss must have fallen by this share since the best evaluation."""
_STEEP_RISE = math.log(1.5)
"""Beside a rise of the validation loss that is this steep, the training loss need only have stayed level."""
_TOLERATED_TRAIN_RISE = 0.05
"""It has stayed level if it rose by less than this share."""
_LEAST_UNDONE = 0.03
"""Near zero, a rise of a tenth is nothing. It matters once it costs this share of what was gained."""
_SETTLING_POINTS = 3
"""Validation takes this many evaluations to find its level in a new stage."""
_DIP_IF_FINISHED = 1 / 4
"""A finished run's few evaluations may dip by this share of the rise."""
_STEP_IF_RUNNING = 1 / 10
"""A running job's few evaluations must each add this share of the rise."""
_RISE_IF_RUNNING = 0.25
"""That rise must be this large."""
_SIGMAS = 4.5
"""The best evaluation is picked from many, so the rise must be this many standard errors."""
_EXTRA_SIGMAS_IF_RUNNING = 1
"""A running job is judged again and again, which gives chance more tries."""
_LARGE_FALL = math.log(10)
"""A training loss that has fallen this far since the best evaluation is a second sign, so a lesser rise will do."""
_SIGMAS_SAVED = 1.5
"""The rise may then be this many standard errors less."""
_BEND_VARIANCE = 6
"""The second differences of white noise have this many times its variance."""
_LEAST_VARIANCE = 1e-18
"""This keeps a curve without noise from dividing by zero."""
_MEMORISED_GAP = math.log(100)
"""A training loss this far below the validation loss has been learned by heart."""
_STALLED = 0.03
"""Validation has stalled when the second half of its points gains less than this share."""
_POINTS_TO_STALL = 6
"""It takes at least this many points to tell."""
_SAME_SCALE = math.log(3)
"""Two losses that begin further apart than this are on different scales."""
_STILL_POOR = math.log(0.03)
"""A validation loss below this share of the first loss is good, whatever the training loss is."""
_LEAST_STEP_RATIO = 0.5
"""If validation's last step is below this share of training's, one counts epochs and the other batches."""
_MOST_STEP_RATIO = 1.5
"""The same holds if it is above this many times training's."""
_LONGEST_PATIENCE = 20
"""Early stopping seldom waits for more epochs than this."""
_STOPPING_PARAMS = ("early_stopping_rounds", "early_stopping_round")


@dataclass(frozen=True, eq=False)
class _Turn:
    """How the validation curve has gone since its best. All levels are logarithms."""

    points: Series
    """The evaluations or, if they are many, the medians of blocks of them."""
    logs: Floats
    best: int
    """The position of the best level among `points`."""
    floor: float
    """The best level."""
    recent: Floats
    """The latest levels, over which the rise must hold."""
    rise: float


@dataclass
class Overfitting(Detector):
    """The validation loss has turned upwards while the training loss keeps falling.

    The model is learning its training set by heart, and the last checkpoint is worse than an earlier one. The
    rise must hold for three evaluations (two, at the end of a short run) and stand clear of the validation
    noise, so one bad point, a lucky minimum or a closing test pass does not count. It also fires when the
    training loss sinks to a hundredth of a validation loss that has stopped improving.

    With no validation loss, a validation score is judged in its place. A run with only a validation curve is judged
    too. It is info for a run that stopped early, or saves or restores its best weights, since only time is lost. So it
    is for a rise that costs under 3% of what validation has gained, for a moderate one that is over by the third
    evaluation of a harder stage, and in a stage after which the same model went on to do better than ever. Validation
    that was never better than a guess is `split-mismatch` or `not-learning` instead.

    Bad:

        for epoch in range(200):
            train_one_epoch()
            validate()

    Mended:

        losses = []
        for epoch in range(200):
            train_one_epoch()
            losses.append(validate())
            if min(losses[-3:]) > min(losses):  # three epochs with no new best
                break
    """

    rule = "overfitting"
    uses = ("loss", "eval_loss", *SCORES, "lr", TimeBudget, *MARKERS)
    explains = ("plateau", "gradient-vanishing")
    min_rise: float = 0.1
    """How far the validation loss must be above its best, as a share of it."""

    @in_each_training_not_outdone
    def detect(self, run: Run) -> Iterator[Diagnosis]:
        run.derive(setup).require_meaningful_level()
        held_out = run.derive(validation)
        if not held_out:
            raise NotChecked(run.lacks("eval_loss") or "fewer than three evaluations")
        evals = held_out.levels
        train = _training_levels(run)
        if train and len(evals) < _FEWEST_POINTS:
            raise NotChecked("fewer than three evaluations")
        if not train and len(evals) < _POINTS_FOR_NOISE:
            raise NotChecked("too few evaluations with no training curve")
        if learns_nothing(run) or run.derive(only_validation_guesses) or is_validation_wrecked(run):
            return
        turn = _turn_of(evals, run.finished)
        if turn is None:
            return

        train_now = 0.0
        train_fall = 0.0
        if train:
            end_points = max(1, int(len(train) * _TRAIN_END_SHARE))
            train_now = train.level(len(train) - end_points, len(train))
            train_fall = _train_level_at(train, turn.points, turn.best) - train_now
        if _training_kept_improving(run, turn, train_fall) and self._has_turned(run, turn, train_fall):
            matters = unbroken_validation(run, evals).undone(turn.floor, turn.floor + turn.rise) >= _LEAST_UNDONE
            matters = matters and not self._came_with_stage(run, turn, train_now)
            yield self._found(run, held_out, _rise_in_words(held_out), matters=matters, train_now=train_now)
        elif held_out.loss and _has_memorised(run, evals, turn.logs, train_now):
            what = "has stopped improving, far above the training loss"
            yield self._found(run, held_out, what, matters=True, train_now=train_now)

    def _has_turned(self, run: Run, turn: _Turn, train_fall: float) -> bool:
        """Return whether the rise is large enough, still holds and stands clear of the noise."""
        last_step = (run.series("eval_loss") or run.series("eval_score")).steps[-1]
        if turn.rise < math.log1p(self.min_rise) or last_step <= run.derive(setup).warm_until:
            return False
        floor = median(turn.recent) - turn.rise
        latest = min(median(turn.recent[-_HELD_POINTS:]), turn.recent[-1])
        is_back_near_best = latest < floor + turn.rise / 2
        if is_back_near_best:
            return False
        if len(turn.logs) < _POINTS_FOR_NOISE:
            return _rises_throughout(turn, run.finished)
        needed = _SIGMAS
        if not run.finished:
            needed += _EXTRA_SIGMAS_IF_RUNNING
        if train_fall > _LARGE_FALL:
            needed -= _SIGMAS_SAVED
        return _clearest_rise(turn.logs, turn.best) > needed

    def _came_with_stage(self, run: Run, turn: _Turn, train_now: float) -> bool:
        """Return whether validation only moved to a somewhat worse level as a harder stage began.

        A model that overfits fits its training set better than before, and its validation goes on rising.
        """
        settled = turn.logs[_SETTLING_POINTS:][-len(turn.recent) :]
        if not run.curves.is_part or not len(settled):
            return False
        whole = whole_run(run)
        train = run.derive(loss_levels)
        before = whole.derive(loss_levels).points.between(-math.inf, train.step(0) - 1).tail(_SETTLING_POINTS)
        if not before or train.value(train_now) <= median(before.values):
            return False
        has_levelled_off = median(settled) - turn.logs[_SETTLING_POINTS - 1] < math.log1p(self.min_rise)
        evals = whole.derive(validation)
        if evals is None or evals.levels.offset:
            return False
        return has_levelled_off and not is_setback(evals.levels, turn.floor, turn.floor + turn.rise)

    def _found(self, run: Run, held_out: Split, what: str, matters: bool, train_now: float) -> Diagnosis:
        fitted = run.derive(training)
        evals = held_out.levels
        position = int(evals.points.values.argmin())
        step = evals.step(position)
        best = held_out.shown(evals.points.values[position])
        now = held_out.shown(evals.points.values[-1])
        evidence = [Evidence(held_out.name, f"best {best} at step {step}, last {now} at step {evals.step(-1)}")]
        if fitted and len(fitted.levels) >= _FEWEST_POINTS:
            evidence.append(Evidence(fitted.name, f"now at {median_of(fitted.shown(fitted.levels.value(train_now)))}"))

        is_handled = _keeps_best(run) or _saves_only_its_best(run) or _may_stop_early(run, evals, position)
        severity = Severity.INFO
        if matters and not is_handled:
            severity = Severity.WARNING
        if fitted or run.derive(setup).framework is Framework.BOOSTING:
            explanation = "The model fits its training set ever better, and new data no better or worse."
        else:
            explanation = "This is usually overfitting. A training loss would tell it from an unstable run."
        curve = "loss" if held_out.loss else "score"
        is_sure = fitted is not None and len(evals) >= _POINTS_FOR_NOISE
        return self.diagnose(
            severity,
            f"The validation {curve} {what}",
            step=step,
            last_good_step=step,
            confidence=0.9 if is_sure else 0.7,
            explanation=explanation,
            evidence=evidence,
            suggestions=_advice(run, held_out, position),
        )


def _training_levels(run: Run) -> Levels | None:
    fitted = run.derive(training)
    if fitted and len(fitted.levels) >= _FEWEST_POINTS:
        return fitted.levels
    return None


def _turn_of(evals: Levels, is_finished: bool) -> _Turn | None:
    """Return how validation has gone since its best, or None if too few evaluations have followed that."""
    points = evals.points.blocks(_MOST_POINTS)
    logs = np.log(points.values + evals.offset)
    is_short = len(logs) < _POINTS_FOR_NOISE
    smooth = logs
    if not is_short:
        # The best level is the median of three neighbours, so that a lucky minimum does not count.
        smooth = np.r_[logs[:2].mean(), np.median([logs[:-2], logs[1:-1], logs[2:]], axis=0)]
    best = int(smooth.argmin())

    held = min(max(_HELD_POINTS, int(len(logs) * _HELD_SHARE)), len(logs) - 1 - best)
    fewest_held = _HELD_POINTS
    if is_finished and is_short:
        fewest_held -= 1
    if held < fewest_held:
        return None
    recent = logs[-held:]
    if held > 2:
        level = median(recent)
    else:
        level = float(recent.min())
    return _Turn(points=points, logs=logs, best=best, floor=smooth[best], recent=recent, rise=level - smooth[best])


def _training_kept_improving(run: Run, turn: _Turn, train_fall: float) -> bool:
    fitted = run.derive(training)
    # A training score stops at perfect, where a loss goes on falling.
    may_be_level = turn.rise > _STEEP_RISE or not (fitted and fitted.loss)
    if may_be_level:
        return train_fall > -_TOLERATED_TRAIN_RISE
    return train_fall > _LEAST_FALL


def _rises_throughout(turn: _Turn, is_finished: bool) -> bool:
    """Return whether evaluations that are too few to show their noise have kept rising since the lowest."""
    rises = np.diff(turn.logs[turn.logs.argmin() :])
    if is_finished:
        return bool((rises > -turn.rise * _DIP_IF_FINISHED).all())
    return bool((rises > turn.rise * _STEP_IF_RUNNING).all() and turn.rise > _RISE_IF_RUNNING)


def _rise_in_words(held_out: Split) -> str:
    if not held_out.loss:
        return "has worsened since its best"
    values = held_out.levels.points.values
    lowest = values.min()
    if lowest > 0:
        return f"has risen {values[-1] / lowest - 1:.0%} from its best"
    return "has risen from its best"


def _has_memorised(run: Run, evals: Levels, logs: Floats, train_now: float) -> bool:
    """Return whether the validation loss has stalled at a poor level, far above the training loss."""
    fitted = run.derive(training)
    if not fitted or not fitted.loss:
        return False
    train = fitted.loss
    if train.offset or evals.offset or len(logs) < _POINTS_TO_STALL:
        return False
    has_stalled = median(logs[len(logs) // 2 : -1]) - logs[-2:].min() < _STALLED
    began_together = logs[0] - train.start < _SAME_SCALE
    is_still_poor = logs[-1] > train.start + _STILL_POOR
    is_far_above = logs[-_HELD_POINTS:].min() - train_now > _MEMORISED_GAP
    return bool(has_stalled and began_together and is_still_poor and is_far_above)


def _keeps_best(run: Run) -> bool:
    restored = "best_iteration" in run.metrics or "restored_epoch" in run.metrics
    return restored or run.flag("load_best_model_at_end", "restore_best_weights") or bool(run.param(*_STOPPING_PARAMS))


def _saves_only_its_best(run: Run) -> bool:
    """Return whether the script saved at its best validation loss or score, and not again until its end."""
    budget = run.evidence.get(TimeBudget)
    held_out = run.derive(validation)
    if budget is None or held_out is None:
        return False
    curves = [held_out.levels.points]
    if held_out.score:
        curves.append(held_out.score.levels.points)
    return any(_was_last_saved_at_best(points, budget.saved_at) for points in curves)


def _was_last_saved_at_best(points: Series, saved_at: list[float]) -> bool:
    if points.times is None:
        return False
    # A save belongs to the nearest evaluation. The newest is left out, since the last weights are often saved too.
    newest = len(points) - 1
    saved = {int(np.abs(points.times - time).argmin()) for time in saved_at} - {newest}
    best = int(points.values.argmin())
    return best < newest - 1 and max(saved, default=None) == best


def _may_stop_early(run: Run, evals: Levels, best: int) -> bool:
    """Return whether the run stopped early, or still may.

    MLflow does not log the callbacks of Keras, so early stopping shows only in the number of epochs.
    """
    if not run.finished:
        return run.derive(setup).framework is Framework.KERAS and len(evals) - 1 - best <= _LONGEST_PATIENCE
    ending = run.evidence.get(Ending)
    ended_itself = ending is not None and ending.status == "FINISHED" and ending.how in ("ended", "unobserved")
    is_per_epoch = evals.step(-1) - evals.step(0) == len(evals) - 1
    has_epochs_left = evals.step(-1) + 1 < (run.number("epochs", "max_epochs") or 0)
    return ended_itself and is_per_epoch and has_epochs_left


def _advice(run: Run, held_out: Split, best: int) -> list[str]:
    step = held_out.levels.step(best)
    if run.derive(setup).framework is Framework.BOOSTING:
        further = "To get further, use shallower trees or a lower learning rate."
        if _keeps_best(run):
            return [further]
        return [f"Keep the first {step + 1} trees, or stop early.", further]
    if beats_chance(held_out, run.derive(chance), ever=True) is False:
        keep = "Evaluate earlier and more often: even the best evaluation so far is no better than a guess."
    elif _keeps_best(run):
        keep = f"The best checkpoint, from step {step}, is restored at the end."
    elif run.finished and _may_stop_early(run, held_out.levels, best):
        keep = f"The run stopped early. Its best weights are those of step {step}, which restore_best_weights keeps."
    else:
        keep = f"Use the checkpoint from step {step}, and stop early on {held_out.name}."
    return [keep, "To get further, add data, augmentation, dropout or weight decay."]


def _clearest_rise(logs: Floats, best: int) -> float:
    """Return the largest t statistic between a stretch around the best and all that comes after it."""
    count = len(logs)
    sums = np.r_[0, np.cumsum(logs)]
    squares = np.r_[0, np.cumsum(logs**2)]
    # Each first position of the stretch is a row, and each end is a column.
    first, end = np.ix_(range(max(0, best - _POINTS_FOR_NOISE), best + 1), range(best + 1, count - 2))
    before = end - first
    after = count - end
    low = (sums[end] - sums[first]) / before
    high = (sums[-1] - sums[end]) / after
    spread = (squares[-1] - squares[first] - before * low**2 - after * high**2) / (before + after - 2)

    # A steady rise is no noise, though it adds to the spread. Second differences do not see it.
    bends = np.diff(logs[max(0, min(best - 1, count - _POINTS_FOR_NOISE)) :], 2)
    # Each estimate of the variance is raised where it rests on few points.
    of_bends = np.mean(bends**2) / _BEND_VARIANCE * (1 + _POINTS_FOR_NOISE / len(bends))
    variance = np.minimum(spread * (1 + 2 / (before + after)), of_bends)

    statistics = (high - low) / np.sqrt(np.maximum(variance, _LEAST_VARIANCE) * (1 / before + 1 / after))
    has_enough_points = before + after >= min(count, _POINTS_FOR_NOISE + 1)
    return float((statistics * has_enough_points).max(initial=0))


def _train_level_at(train: Levels, evals: Series, position: int) -> float:
    """Return the level of the training curve at the time of the evaluation at this position."""
    step_ratio = (evals.steps[-1] + 1) / (abs(train.step(-1)) + 1)
    if _LEAST_STEP_RATIO <= step_ratio <= _MOST_STEP_RATIO:
        step = float(evals.steps[position])
    else:
        step = train.step(0) + (train.step(-1) - train.step(0)) * (position + 1) / len(evals)
    middle = min(train.position(step), len(train) - 1)
    reach = int(len(train) * _TRAIN_REACH)
    return train.level(middle - reach, middle + reach + 1)
