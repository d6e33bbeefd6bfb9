"""What was logged of the training set and of the validation set: a loss, a score, both or neither."""

from __future__ import annotations

from dataclasses import dataclass

from mlflow_doctor.analysis.curves.levels import Levels, eval_levels, loss_levels
from mlflow_doctor.analysis.curves.scores import Score, eval_score, train_score
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.scores import OTHER, PERPLEXITY, REWARD
from mlflow_doctor.core.text import number

SCORES = ("train_score", "eval_score")


@dataclass(frozen=True)
class Split:
    """The loss and the score of one set of data. It has at least one of them."""

    loss: Levels | None
    score: Score | None

    @property
    def levels(self) -> Levels:
        """The levels of the loss or, failing that, of the score's shortfall."""
        if self.loss is None and self.score:
            return self.score.levels
        return self.loss  # type: ignore[return-value]

    @property
    def cross_entropy(self) -> Levels | None:
        """The levels that may be compared with the loss of a guess, if there are any."""
        if self.loss or (self.score and self.score.kind is PERPLEXITY):
            return self.levels
        return None

    @property
    def name(self) -> str:
        return self.levels.points.name

    def shown(self, value: float) -> str:
        """Return a value of `levels` as text, in the units in which the user logged it."""
        if self.loss is None and self.score:
            return number(self.score.from_shortfall(value))
        return number(value)


def _split(loss: Levels | None, score: Score | None) -> Split | None:
    # A reward has rules of its own, and a plain `score` may be better either way.
    if score and (score.kind in (REWARD, OTHER) or not len(score.levels)):
        score = None
    if not loss and not score:
        return None
    return Split(loss or None, score)


def training(run: Run) -> Split | None:
    """Return what was logged of the training set, or None if nothing was."""
    loss = None
    if run.series("loss"):
        loss = run.derive(loss_levels)
    return _split(loss, run.derive(train_score))


def validation(run: Run) -> Split | None:
    """Return what was logged of the validation set, or None if nothing was."""
    return _split(run.derive(eval_levels), run.derive(eval_score))
