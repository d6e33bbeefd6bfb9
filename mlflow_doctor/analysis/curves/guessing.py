"""Runs that are no better than a guess: on every split, or on the validation set alone."""

from __future__ import annotations

import math
from dataclasses import dataclass

from mlflow_doctor.analysis.curves.chance import (
    TOLERANCE,
    Chance,
    beats_chance,
    chance,
    guessed_score,
    never_rose,
    now,
)
from mlflow_doctor.analysis.curves.climbs import current_loss_climb
from mlflow_doctor.analysis.curves.levels import Levels
from mlflow_doctor.analysis.curves.progress import FEWEST_POINTS, PATIENCE, evident_at, fall_of, is_stuck
from mlflow_doctor.analysis.curves.quoting import median_of
from mlflow_doctor.analysis.curves.setup import setup
from mlflow_doctor.analysis.curves.splits import Split, training, validation
from mlflow_doctor.core.diagnosis import Evidence
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.scores import ACCURACY
from mlflow_doctor.core.text import number

_FAR_BETTER_LOSS = 0.7
"""Training is far better than a guess at this share of its loss."""
_FAR_BETTER_SCORE = 0.3
"""So it is with a score that is this much higher."""
_MASTERED = 1 / 3
"""Where the level of a guess is in doubt, the training loss must be below this share of it."""
_WRECKED = 2
"""A loss that has risen to this many times its best is left to `divergence`."""
_HALVES_AHEAD = 2
"""A model is improving if it would beat a guess after as long again, at the pace of the run's second half."""
_CREEPING_PAST = 0.005
"""A running job need only be heading this share below a guess, since a weak signal is learned slowly."""
_STILL_EARLY = 0.5
"""An evaluation is too early to show overfitting while the training loss is above this share of a guess's."""


@dataclass(frozen=True)
class Guessing:
    """The sign that a model is no better than a guess, and the step from which that was plain."""

    step: int
    split: Split
    """The split that shows it."""
    evidence: list[Evidence]


def no_better_than_guess(run: Run, patience: int = PATIENCE) -> Guessing | None:
    """Return the sign that the model has had its time, is no better than a guess, and is not on its way there."""
    known = run.derive(chance)
    train = run.derive(training)
    held_out = run.derive(validation)
    # DPO leaves ln 2 slowly, by design.
    if run.derive(setup).is_preference or run.derive(setup).meaningless_level:
        return None
    splits = [split for split in (held_out, train) if split and len(split.levels) >= FEWEST_POINTS]
    shown = _split_that_guesses(splits, train=train, held_out=held_out, known=known)
    if shown is None:
        return None

    climb = None
    if train and train.loss:
        climb = run.derive(current_loss_climb)
    if _is_improving(shown, known, run.finished):
        return None
    if climb and climb.ratio >= _WRECKED:
        return None
    if climb and train and beats_chance(train, known, ever=True):
        return None

    try:
        step = evident_at(run, splits[-1].levels, patience)
    except NotChecked:
        return None
    if climb:
        step = max(step, climb.step)
    evidence = [each for split in splits for each in _evidence(split, known)]
    return Guessing(step, shown, evidence)


def _split_that_guesses(
    splits: list[Split], train: Split | None, held_out: Split | None, known: Chance | None
) -> Split | None:
    """Return the first split that is no better than a guess, unless the first beats one or training far does."""
    # A validation set that once did well, beside a training set that still does, has overfitted.
    fits_training = not train or beats_chance(train, known) is not False
    verdicts = [beats_chance(split, known, ever=split is held_out and fits_training) for split in splits]
    # A small validation set may be lucky.
    if not fits_training and splits[:1] == [held_out] and verdicts[0]:
        verdicts[0] = beats_chance(splits[0], known, ever=True)
    if False not in verdicts or verdicts[0]:
        return None
    if train and _is_far_better(train, known):
        return None
    return splits[verdicts.index(False)]


def learns_nothing(run: Run) -> bool:
    """Return whether the model is no better than a guess, or its training loss is stuck."""
    if run.derive(no_better_than_guess):
        return True
    return bool(run.series("loss")) and is_stuck(run)


def only_validation_guesses(run: Run) -> Guessing | None:
    """Return the sign that training is far better than a guess, while validation never was any better."""
    train = run.derive(training)
    held_out = run.derive(validation)
    if not train or not held_out or len(held_out.levels) < FEWEST_POINTS or run.derive(setup).meaningless_level:
        return None
    known = run.derive(chance) or _from_first_scores(run, train, held_out)
    if beats_chance(held_out, known, ever=True) is not False or not _is_far_better(train, known):
        return None
    if _is_improving(held_out, known, run.finished):
        return None
    has_telling_score = held_out.score and guessed_score(held_out.score, known) is not None
    if not has_telling_score:
        if not _was_evaluated_early(train, held_out, known):
            return None
        if known and known.may_be_coincidence and now(train.levels) > known.loss * _MASTERED:
            return None
    # Running statistics lag the weights early on.
    if held_out.levels.step(-1) <= run.derive(setup).warm_until:
        return None
    evidence = [*_evidence(held_out, known), *_evidence(train, None)]
    return Guessing(held_out.levels.step(0), held_out, evidence)


def _from_first_scores(run: Run, train: Split, held_out: Split) -> Chance | None:
    """Return a guess for unknown classes, for which a validation accuracy that is low and never rose stands in."""
    if run.derive(setup).starts_trained or not (train.loss and train.score and held_out.score):
        return None
    first = float(train.loss.points.values[0])
    if first <= 0:
        return None
    score = held_out.score
    # A guess whose cross-entropy is the first loss gives the right answer a probability of exp(-first).
    is_below_guess = score.kind is ACCURACY and score.best < math.exp(-first) / 2
    if not (is_below_guess or never_rose(score)):
        return None
    if train.score.now < score.best + _FAR_BETTER_SCORE:
        return None
    return Chance(loss=first, accuracy=score.best, what=f"{number(first)}, the first training loss", fits_loss=True)


def _is_far_better(train: Split, known: Chance | None) -> bool:
    if train.score:
        guess = guessed_score(train.score, known)
        if guess is not None and train.score.now > guess + _FAR_BETTER_SCORE:
            return True
    if not known or not train.cross_entropy:
        return False
    return now(train.cross_entropy) < known.loss * _FAR_BETTER_LOSS


def _is_improving(split: Split, known: Chance | None, is_over: bool) -> bool:
    levels = split.levels
    halfway = min(len(levels) // 2, len(levels) - FEWEST_POINTS)
    fall = fall_of(Levels(levels.points[halfway:], levels.offset))
    if not fall.is_real:
        return False
    if not known or split.cross_entropy is None:
        return fall.gain > TOLERANCE
    projected = levels.value(fall.now) * math.exp(-_HALVES_AHEAD * fall.gain)
    if is_over:
        return projected < known.loss * (1 - TOLERANCE)
    return projected < known.loss * (1 - _CREEPING_PAST)


def _was_evaluated_early(train: Split, held_out: Split, known: Chance | None) -> bool:
    """Return whether the first evaluation came before the model could overfit.

    A model that had overfitted by its first evaluation also has a validation loss above a guess's.
    """
    if not known or not train.loss:
        return False
    position = min(train.loss.position(held_out.levels.step(0)), len(train.loss) - 1)
    loss_then = train.loss.value(train.loss.level(position - 1, position + 2))
    return loss_then > known.loss * _STILL_EARLY


def _evidence(split: Split, known: Chance | None) -> list[Evidence]:
    found: list[Evidence] = []
    levels = split.cross_entropy
    if levels:
        observation = f"now at {median_of(split.shown(now(levels)))}"
        if known and split.loss:
            observation += f"; chance is {known.what}"
        found.append(Evidence(split.name, observation))
    score = split.score
    if score and score.points.name not in (each.metric for each in found):
        observation = f"now at {median_of(score.now * score.scale)}"
        guess = guessed_score(score, known)
        if guess is not None and (known or not levels):
            observation += f"; chance is taken to be {number(guess * score.scale)}"
        found.append(Evidence(score.points.name, observation))
    return found
