"""What a model that has learned nothing would score, from the best evidence at hand."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from mlflow_doctor.analysis.curves.levels import Levels
from mlflow_doctor.analysis.curves.scores import Score
from mlflow_doctor.analysis.curves.setup import Framework, setup
from mlflow_doctor.analysis.curves.splits import Split, training, validation
from mlflow_doctor.analysis.curves.task import Task, task
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.scores import ACCURACY, AUC, ERROR
from mlflow_doctor.core.text import number

TOLERANCE = 0.03
"""A loss within this share of a guess's is no better than it."""
_NEAR_START = 0.25
"""An untrained model's cross-entropy is within this share of a guess's. Another kind of loss seldom is."""
_CALM = 0.1
"""A guess scores much the same on every batch, so its loss varies by less than this share."""
_COMMONEST_CLASS_COUNTS = (2, 10, 100, 1000)
"""With the number of classes unknown, the logarithm of another count is met too often by coincidence."""
_SAME_DIGITS, _SAME_AS_BATCH, _GUESS_NOISE = 0.004, 0.015, 0.02
"""A loss has settled at the logarithm of one of those, or of the batch size, if it is this close and this calm."""
_LATEST_SHARE = 1 / 4
"""The present level is that of this last share of the points."""
_LEAST_MARGIN, _MARGIN_PER_SIGMA = 0.01, 0.06
"""A score must beat chance by a point, and by the sampling error of about 300 examples."""
_EVEN = 0.5
"""The AUC of a guess, and its accuracy between two answers."""
_MOST_GUESSED = 0.55
"""No guess among balanced classes is more accurate than this."""
_OPENING_PARTS = 50
"""A noisy accuracy's first level is that of the first of this many parts."""
_CLEAR_RISE = 0.1
"""A score with no known chance level shows learning when it rises by this much."""
_LARGEST_TREE_STEP = 0.5
"""Up to this learning rate, the first tree of a boosted model has learned only a part of what there is."""


@dataclass(frozen=True)
class Chance:
    loss: float
    accuracy: float | None
    what: str
    """As in "ln(10), a blind guess among 10 classes"."""
    fits_loss: bool = False
    """The run's loss is known to be on the same scale. A param alone does not say that it is a cross-entropy."""
    may_be_coincidence: bool = False
    """Nothing but the first loss suggests it."""


def _blind_guess(count: float, among: str, fits_loss: bool = False) -> Chance:
    what = f"ln({count:.0f}), a blind guess among {count:,.0f} {among}"
    return Chance(math.log(count), 1 / count, what, fits_loss)


def _constant_answer(counts: Sequence[float], fits_loss: bool) -> Chance:
    shares = [count / sum(counts) for count in counts if count]
    entropy = -sum(share * math.log(share) for share in shares)
    return Chance(
        entropy, max(shares), f"{number(entropy)}, which the labels' frequencies alone would score", fits_loss
    )


def now(levels: Levels) -> float:
    return levels.value(levels.level(len(levels) - math.ceil(len(levels) * _LATEST_SHARE), len(levels)))


def chance(run: Run) -> Chance | None:
    known, split = run.derive(setup), run.derive(training) or run.derive(validation)
    if split is None or known.meaningless_level:
        return None
    if known.is_preference:
        return _blind_guess(2, "answers")
    if known.framework is Framework.BOOSTING:
        return _first_round(run)
    told = _from_task(run.derive(task))
    return told if told and told.fits_loss else _settled_at(run, split) or told or _from_start(run)


def _first_round(run: Run) -> Chance | None:
    split = run.derive(validation) or run.derive(training)
    if not split or not split.loss or (run.number("learning_rate", "eta") or 0) > _LARGEST_TREE_STEP:
        return None
    first = float(split.loss.points.values[0])
    return Chance(first, None, f"{number(first)}, where the first tree left it", fits_loss=True) if first > 0 else None


def _settled_at(run: Run, split: Split) -> Chance | None:
    """A calm loss at the logarithm of the batch size is that of in-batch negatives, whatever the vocabulary is."""
    levels = split.loss
    if not levels or levels.scatter_around(len(levels)) > _GUESS_NOISE:
        return None
    level, batch = now(levels), run.number("per_device_train_batch_size", "batch_size", "train_batch_size") or 0
    if batch > 2 and abs(level / math.log(batch) - 1) < _SAME_AS_BATCH and not is_language_model(run):
        return _blind_guess(batch, "rows of a batch", fits_loss=True)
    count = next((each for each in _COMMONEST_CLASS_COUNTS if abs(level - math.log(each)) < _SAME_DIGITS), None)
    return _blind_guess(count, "classes", fits_loss=True) if count else None


def is_language_model(run: Run) -> bool:
    return "LM" in (run.param("architectures") or "") or run.param("block_size") is not None


def _from_task(known: Task) -> Chance | None:
    if sum(map(bool, known.label_counts)) > 1:
        return _constant_answer(known.label_counts, known.is_cross_entropy)
    return _blind_guess(known.choices, known.among, known.is_cross_entropy) if known.choices else None


def _from_start(run: Run) -> Chance | None:
    """A model that is trained from scratch begins as a guess."""
    train = run.derive(training)
    if not train or not train.loss or run.derive(setup).starts_trained:
        return None
    for split in filter(None, (train, run.derive(validation))):
        count = _classes_by_accuracy(train.loss, split)
        is_near = count and abs(now(train.loss) / math.log(count) - 1) < _CALM
        # Validation may be at its best from the first epoch, so there the loss must be that of the same guess.
        if count and (split is train or is_near):
            return _blind_guess(count, "classes, as the accuracy suggests", fits_loss=split is not train)
    if run.curves.part(run.series("loss")) or " + " in train.name:  # A sum of terms may begin anywhere.
        return None
    # One point is weak evidence, so it counts only for a run whose accuracy shows that it is a classifier.
    is_classifier = any(each and each.score and each.score.kind is ACCURACY for each in (train, run.derive(validation)))
    starts = [train.loss.value(train.loss.start), *train.loss.points.values[:is_classifier]]
    near = (each for start in starts for each in _COMMONEST_CLASS_COUNTS if abs(start / math.log(each) - 1) < TOLERANCE)
    count = next(near, None)
    guess = _blind_guess(count, "classes, as the first loss suggests") if count else None
    return guess and replace(guess, may_be_coincidence=True)


def _classes_by_accuracy(loss: Levels, split: Split) -> int | None:
    """An accuracy that never rose is one in so many classes."""
    accuracy = split.score
    # With a loss that has not fallen either, a somewhat larger rise is still put down to luck.
    has_fallen = now(loss) < min(loss.value(loss.start), loss.points.values[0]) * (1 - TOLERANCE)
    if not accuracy or not never_rose(accuracy, 1 if has_fallen else 2) or accuracy.now > 2 * accuracy.first:
        return None
    # The accuracy gives the count only roughly. Among the counts that fit it, the loss may point to one.
    by_loss = math.exp(min(now(split.loss or loss), math.log(1 / _LEAST_MARGIN)))
    fits = abs(1 / max(by_loss, 1) - accuracy.now) < margin(accuracy.now)
    return max(2, round(by_loss if fits else 1 / max(accuracy.now, _LEAST_MARGIN)))


def margin(share: float) -> float:
    return _LEAST_MARGIN + _MARGIN_PER_SIGMA * math.sqrt(max(0.0, share * (1 - share)))


def never_rose(score: Score, margins: int = 1) -> bool:
    """Whether an accuracy began as low as a guess's may be, and is no higher now."""
    first = max(score.first, float(score.points.head(1 + len(score.points) // _OPENING_PARTS).median()) / score.scale)
    return score.kind is ACCURACY and score.best <= _MOST_GUESSED and score.now <= first + margins * margin(first)


def guessed_score(score: Score, known: Chance | None) -> float | None:
    """What a guess would score, as a share of 1."""
    if score.kind is AUC:
        return _EVEN
    return known.accuracy if known and score.kind is ACCURACY else None


def beats_chance(split: Split, known: Chance | None, ever: bool = False) -> bool | None:
    """Whether the model is better than a guess now, or ever was. None if nothing tells."""
    by_score = _score_beats_chance(split.score, known, ever) if split.score else None
    levels = split.cross_entropy
    if by_score or not levels or not known or levels.offset:
        return by_score
    level = levels.value(float(levels.stretches.min())) if ever else now(levels)
    if level < known.loss * (1 - TOLERANCE):
        return True
    is_at_it = level < known.loss * (1 + TOLERANCE) and levels.scatter_around(len(levels)) < _CALM
    began_at_it = abs(levels.value(levels.start) / known.loss - 1) < _NEAR_START
    return False if known.fits_loss or is_at_it or began_at_it or split.loss is None else by_score


def _score_beats_chance(score: Score, known: Chance | None, ever: bool) -> bool | None:
    level, guess = score.best if ever else score.now, guessed_score(score, known)
    if guess is not None:
        # The best of many evaluations is a lucky one.
        return level > guess + margin(guess) * (2 if ever else 1)
    gain = level - score.first if score.kind.is_share else score.first - level if score.kind is ERROR else 0
    return True if gain > _CLEAR_RISE else None
