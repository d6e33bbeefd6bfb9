"""What a model that has learned nothing would score, from the best evidence at hand.

The first of these that is known gives the level. With none, a loss that fell and then stopped is not called a guess.

- The objective: ln 2 for DPO, 0.5 for an AUC, 0 for a ranking score, and the first round for boosted trees.
- A calm loss at the logarithm of the batch size, as with in-batch negatives, of the rows in two views of a batch or in
  the batches of 2, 4 or 8 ranks, or of 2, 10, 100 or 1,000.
- The labels' frequencies, from a logged dataset or from the loop.
- The params `num_classes`, `num_labels` or `vocab_size`, or the number of classes that the loss was given.
- An accuracy that never rose, or the first loss of a model that is trained from scratch.
"""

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
from mlflow_doctor.core.scores import ACCURACY, AUC, ERROR, RANKING
from mlflow_doctor.core.text import number

TOLERANCE = 0.03
"""A loss within this share of a guess's is no better than it."""
_NEAR_START = 0.25
"""An untrained model's cross-entropy is within this share of a guess's. Another kind of loss seldom is."""
_OTHER_SCALE = 5
"""A loss that has halved and is still this many times a guess's is no cross-entropy over those classes."""
_CALM = 0.1
"""A guess scores much the same on every batch, so its loss varies by less than this share."""
_COMMONEST_CLASS_COUNTS = (2, 10, 100, 1000)
"""With the number of classes unknown, the logarithm of another count is met too often by coincidence."""
_COMMONEST_RANK_COUNTS = (2, 4, 8)
"""A contrastive loss may gather the batches of this many processes."""
_SAME_DIGITS = 0.004
"""A loss has settled at the logarithm of one of those counts if it is this close to it."""
_SAME_AS_BATCH = 0.015
"""A loss has settled at the logarithm of the batch size if it is within this share of it."""
_GUESS_NOISE = 0.02
"""In both cases it must vary by no more than this share."""
_LATEST_SHARE = 1 / 4
"""The present level is that of this last share of the points."""
_LEAST_MARGIN = 0.01
"""A score must beat chance by a percentage point."""
_MARGIN_PER_SIGMA = 0.06
"""On top of that, it must beat chance by the sampling error of about 300 examples."""
_EVEN = 0.5
"""The AUC of a guess, and its accuracy between two answers."""
_FEWEST_ZEROS = 8
"""A ranking score on few queries may take some evaluations to leave 0."""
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
    """The loss and the accuracy of a guess, and where we have them from."""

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
    return Chance(loss=math.log(count), accuracy=1 / count, what=what, fits_loss=fits_loss)


def _constant_answer(counts: Sequence[float], fits_loss: bool) -> Chance:
    shares = [count / sum(counts) for count in counts if count]
    entropy = -sum(share * math.log(share) for share in shares)
    what = f"{number(entropy)}, which the labels' frequencies alone would score"
    return Chance(loss=entropy, accuracy=max(shares), what=what, fits_loss=fits_loss)


def now(levels: Levels) -> float:
    """Return the present level of a curve, in the user's units."""
    latest_points = math.ceil(len(levels) * _LATEST_SHARE)
    return levels.value(levels.level(len(levels) - latest_points, len(levels)))


def chance(run: Run) -> Chance | None:
    """Return what a guess would score in this run, or None if nothing tells."""
    known = run.derive(setup)
    split = run.derive(training) or run.derive(validation)
    if split is None or known.meaningless_level:
        return None
    if known.is_preference:
        return _blind_guess(2, "answers")
    if known.framework is Framework.BOOSTING:
        return _first_round(run)
    told = _from_task(run.derive(task))
    if told and told.fits_loss:
        return told
    return _settled_at(run, split) or told or _from_start(run)


def _first_round(run: Run) -> Chance | None:
    """Return the loss after a boosted model's first tree, which stands for that of a guess."""
    split = run.derive(validation) or run.derive(training)
    if not split or not split.loss:
        return None
    learning_rate = run.number("learning_rate", "eta") or 0
    if learning_rate > _LARGEST_TREE_STEP:
        return None
    first = float(split.loss.points.values[0])
    if first <= 0:
        return None
    return Chance(loss=first, accuracy=None, what=f"{number(first)}, where the first tree left it", fits_loss=True)


def _settled_at(run: Run, split: Split) -> Chance | None:
    """Return the guess at whose level a calm loss has settled, if there is one.

    A calm loss at the logarithm of the batch size is that of in-batch negatives, whatever the vocabulary is.
    """
    levels = split.loss
    if not levels or levels.scatter_around(len(levels)) > _GUESS_NOISE:
        return None
    level = now(levels)
    batch = run.number("per_device_train_batch_size", "batch_size", "train_batch_size") or 0
    is_at_batch_size = batch > 2 and abs(level / math.log(batch) - 1) < _SAME_AS_BATCH
    if is_at_batch_size and not is_language_model(run):
        return _blind_guess(batch, "rows of a batch", fits_loss=True)
    for count in _candidates_of(batch):
        if abs(level - math.log(count)) < _SAME_DIGITS and not is_language_model(run):
            return _blind_guess(count, "rows that a contrastive loss compares", fits_loss=True)
    for count in _COMMONEST_CLASS_COUNTS:
        if abs(level - math.log(count)) < _SAME_DIGITS:
            return _blind_guess(count, "classes", fits_loss=True)
    return None


def _candidates_of(batch: float) -> list[float]:
    """Return among how many rows a contrastive loss may choose, with two views of each or the batches of all ranks."""
    if batch <= 2:
        return []
    return [2 * batch - 1, *(batch * ranks for ranks in _COMMONEST_RANK_COUNTS)]


def is_language_model(run: Run) -> bool:
    """Return whether the params are those of a language model."""
    return "LM" in (run.param("architectures") or "") or run.param("block_size") is not None


def _from_task(known: Task) -> Chance | None:
    labels_seen = sum(map(bool, known.label_counts))
    if labels_seen > 1:
        return _constant_answer(known.label_counts, fits_loss=known.is_cross_entropy)
    if known.choices:
        return _blind_guess(known.choices, known.among, fits_loss=known.is_cross_entropy)
    return None


def _from_start(run: Run) -> Chance | None:
    """Return the guess that the run began as, since a model that is trained from scratch begins as one."""
    train = run.derive(training)
    if not train or not train.loss or run.derive(setup).starts_trained:
        return None
    splits = [split for split in (train, run.derive(validation)) if split]
    for split in splits:
        count = _classes_by_accuracy(train.loss, split)
        if not count or _is_another_objective(train.loss, count):
            continue
        is_near = abs(now(train.loss) / math.log(count) - 1) < _CALM
        # Validation may be at its best from the first epoch, so there the loss must be that of the same guess.
        if split is train or is_near:
            return _blind_guess(count, "classes, as the accuracy suggests", fits_loss=split is not train)
    if run.curves.part(run.series("loss")) or " + " in train.name:  # A sum of terms may begin anywhere.
        return None
    is_classifier = any(split.score and split.score.kind is ACCURACY for split in splits)
    return _from_first_loss(train.loss, is_classifier)


def _is_another_objective(loss: Levels, count: int) -> bool:
    """Return whether the model learns something else, as a regression does that logs some accuracy on the side."""
    return _OTHER_SCALE * math.log(count) < now(loss) < loss.value(loss.start) / 2


def _from_first_loss(loss: Levels, is_classifier: bool) -> Chance | None:
    starts = [loss.value(loss.start)]
    # One point is weak evidence, so it counts only for a run whose accuracy shows that it is a classifier.
    if is_classifier:
        starts.append(loss.points.values[0])
    for start in starts:
        for count in _COMMONEST_CLASS_COUNTS:
            if abs(start / math.log(count) - 1) < TOLERANCE:
                guess = _blind_guess(count, "classes, as the first loss suggests")
                return replace(guess, may_be_coincidence=True)
    return None


def _classes_by_accuracy(loss: Levels, split: Split) -> int | None:
    """Return the number of classes among which an accuracy that never rose is a guess."""
    accuracy = split.score
    has_fallen = now(loss) < min(loss.value(loss.start), loss.points.values[0]) * (1 - TOLERANCE)
    # With a loss that has not fallen either, a somewhat larger rise is still put down to luck.
    margins = 1 if has_fallen else 2
    if not accuracy or not never_rose(accuracy, margins) or accuracy.now > 2 * accuracy.first:
        return None
    # The accuracy gives the count only roughly. Among the counts that fit it, the loss may point to one.
    count = math.exp(min(now(split.loss or loss), math.log(1 / _LEAST_MARGIN)))
    fits_accuracy = abs(1 / max(count, 1) - accuracy.now) < margin(accuracy.now)
    if not fits_accuracy:
        count = 1 / max(accuracy.now, _LEAST_MARGIN)
    return max(2, round(count))


def margin(share: float) -> float:
    """Return by how much a score must differ from this share for the difference to be more than luck."""
    return _LEAST_MARGIN + _MARGIN_PER_SIGMA * math.sqrt(max(0.0, share * (1 - share)))


def never_rose(score: Score, margins: int = 1) -> bool:
    """Return whether an accuracy began as low as a guess's may be, and is no higher now."""
    opening = score.points.head(1 + len(score.points) // _OPENING_PARTS)
    first = max(score.first, float(opening.median()) / score.scale)
    return score.kind is ACCURACY and score.best <= _MOST_GUESSED and score.now <= first + margins * margin(first)


def guessed_score(score: Score, known: Chance | None) -> float | None:
    """Return what a guess would score, as a share of 1."""
    if score.kind is AUC:
        return _EVEN
    # A guess scores little among many items, but how little is not known. A score that never left 0 is no better.
    if score.kind is RANKING and len(score.points) >= _FEWEST_ZEROS and not score.points.values.any():
        return 0.0
    if known and score.kind is ACCURACY:
        return known.accuracy
    return None


def beats_chance(split: Split, known: Chance | None, ever: bool = False) -> bool | None:
    """Return whether the model is better than a guess now, or ever was. Return None if nothing tells."""
    by_score = None
    if split.score:
        by_score = _score_beats_chance(split.score, known, ever)
    levels = split.cross_entropy
    if by_score or not levels or not known or levels.offset:
        return by_score
    if ever:
        level = levels.value(float(levels.stretches.min()))
    else:
        level = now(levels)
    if level < known.loss * (1 - TOLERANCE):
        return True
    is_at_chance = level < known.loss * (1 + TOLERANCE) and levels.scatter_around(len(levels)) < _CALM
    began_at_chance = abs(levels.value(levels.start) / known.loss - 1) < _NEAR_START
    if known.fits_loss or is_at_chance or began_at_chance or split.loss is None:
        return False
    return by_score


def _score_beats_chance(score: Score, known: Chance | None, ever: bool) -> bool | None:
    if ever:
        level = score.best
        margins = 2  # The best of many evaluations is a lucky one.
    else:
        level = score.now
        margins = 1
    guess = guessed_score(score, known)
    if guess is not None:
        return level > guess + margin(guess) * margins
    if score.kind.is_share:
        gain = level - score.first
    elif score.kind is ERROR:
        gain = score.first - level
    else:
        return None
    if gain > _CLEAR_RISE:
        return True
    return None
