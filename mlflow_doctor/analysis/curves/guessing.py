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
from mlflow_doctor.analysis.curves.setup import setup
from mlflow_doctor.analysis.curves.splits import Split, training, validation
from mlflow_doctor.core.diagnosis import Evidence
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.scores import ACCURACY
from mlflow_doctor.core.text import number

_FAR_BETTER_LOSS, _FAR_BETTER_SCORE = 0.7, 0.3
"""Training is far better than a guess at this share of its loss, or with a score that is this much higher."""
_MASTERED = 1 / 3
"""Where the level of a guess is in doubt, the training loss must be below this share of it."""
_WRECKED = 2
"""A loss that has risen to this many times its best is left to `divergence`."""
_HALVES_AHEAD = 2
"""A model is improving if it would beat a guess after as long again, at the pace of the run's second half."""
_STILL_EARLY = 0.5
"""An evaluation is too early to show overfitting while the training loss is above this share of a guess's."""


@dataclass(frozen=True)
class Guessing:
    step: int
    split: Split
    """The one that shows it."""
    evidence: list[Evidence]


def no_better_than_guess(run: Run, patience: int = PATIENCE) -> Guessing | None:
    """The model has had its time, is no better than a guess, and is not on its way there."""
    known, train, held_out = run.derive(chance), run.derive(training), run.derive(validation)
    if run.derive(setup).is_preference or run.derive(setup).meaningless_level:  # DPO leaves ln 2 slowly, by design
        return None
    splits = [split for split in (held_out, train) if split and len(split.levels) >= FEWEST_POINTS]
    # A validation set that once did well, beside a training set that still does, has overfitted.
    fits = not train or beats_chance(train, known) is not False
    verdicts = [beats_chance(split, known, ever=split is held_out and fits) for split in splits]
    if not fits and splits[:1] == [held_out] and verdicts[0]:  # A small validation set may be lucky.
        verdicts[0] = beats_chance(splits[0], known, ever=True)
    if False not in verdicts or verdicts[0] or (train and _is_far_better(train, known)):
        return None
    shown = splits[verdicts.index(False)]
    climb = run.derive(current_loss_climb) if train and train.loss else None
    if _is_improving(shown, known) or (climb and climb.ratio >= _WRECKED):
        return None
    if climb and train and beats_chance(train, known, ever=True):
        return None
    try:
        step = evident_at(run, splits[-1].levels, patience)
    except NotChecked:
        return None
    evidence = [each for split in splits for each in _evidence(split, known)]
    return Guessing(max(step, climb.step) if climb else step, shown, evidence)


def learns_nothing(run: Run) -> bool:
    return bool(run.derive(no_better_than_guess) or (run.series("loss") and is_stuck(run)))


def only_validation_guesses(run: Run) -> Guessing | None:
    """Training is far better than a guess, and validation never was any better."""
    train, held_out = run.derive(training), run.derive(validation)
    if not train or not held_out or len(held_out.levels) < FEWEST_POINTS or run.derive(setup).meaningless_level:
        return None
    known = run.derive(chance) or _from_first_scores(run, train, held_out)
    if beats_chance(held_out, known, ever=True) is not False or not _is_far_better(train, known):
        return None
    has_telling_score = held_out.score and guessed_score(held_out.score, known) is not None
    if _is_improving(held_out, known) or not (has_telling_score or _was_evaluated_early(train, held_out, known)):
        return None
    if known and known.may_be_coincidence and not has_telling_score and now(train.levels) > known.loss * _MASTERED:
        return None
    if held_out.levels.step(-1) <= run.derive(setup).warm_until:  # running statistics lag the weights early on
        return None
    return Guessing(held_out.levels.step(0), held_out, [*_evidence(held_out, known), *_evidence(train, None)])


def _from_first_scores(run: Run, train: Split, held_out: Split) -> Chance | None:
    """With the classes unknown, a validation accuracy that is low and never rose stands for a guess's."""
    if run.derive(setup).starts_trained or not (train.loss and train.score and held_out.score):
        return None
    first = float(train.loss.points.values[0])
    # A guess whose cross-entropy is the first loss gives the right answer a probability of exp(-first).
    is_below_guess = held_out.score.kind is ACCURACY and first > 0 and held_out.score.best < math.exp(-first) / 2
    if not (is_below_guess or never_rose(held_out.score)) or train.score.now < held_out.score.best + _FAR_BETTER_SCORE:
        return None
    return Chance(first, held_out.score.best, f"{number(first)}, the first training loss", True) if first > 0 else None


def _is_far_better(train: Split, known: Chance | None) -> bool:
    guess = guessed_score(train.score, known) if train.score else None
    if train.score and guess is not None and train.score.now > guess + _FAR_BETTER_SCORE:
        return True
    return bool(known and train.cross_entropy and now(train.cross_entropy) < known.loss * _FAR_BETTER_LOSS)


def _is_improving(split: Split, known: Chance | None) -> bool:
    levels = split.levels
    later = Levels(levels.points[min(len(levels) // 2, len(levels) - FEWEST_POINTS) :], levels.offset)
    fall = fall_of(later)
    if not fall.is_real or not known or split.cross_entropy is None:
        return fall.is_real and fall.gain > TOLERANCE
    return levels.value(fall.now) * math.exp(-_HALVES_AHEAD * fall.gain) < known.loss * (1 - TOLERANCE)


def _was_evaluated_early(train: Split, held_out: Split, known: Chance | None) -> bool:
    """A model that had overfitted by its first evaluation also has a validation loss above a guess's."""
    if not known or not train.loss:
        return False
    position = min(train.loss.position(held_out.levels.step(0)), len(train.loss) - 1)
    return train.loss.value(train.loss.level(position - 1, position + 2)) > known.loss * _STILL_EARLY


def _evidence(split: Split, known: Chance | None) -> list[Evidence]:
    found = []
    if levels := split.cross_entropy:
        beside = f"; chance is {known.what}" if known and split.loss else ""
        found.append(Evidence(split.name, f"now about {split.shown(now(levels))}{beside}"))
    if (score := split.score) and score.points.name not in (each.metric for each in found):
        guess = guessed_score(score, known) if known or not levels else None
        beside = "" if guess is None else f"; chance is about {number(guess * score.scale)}"
        found.append(Evidence(score.points.name, f"now about {number(score.now * score.scale)}{beside}"))
    return found
