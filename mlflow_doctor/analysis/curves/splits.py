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
    loss: Levels | None
    score: Score | None

    @property
    def levels(self) -> Levels:
        """Of the loss or, failing that, of the score's shortfall."""
        return self.score.levels if self.loss is None and self.score else self.loss  # type: ignore[return-value]

    @property
    def cross_entropy(self) -> Levels | None:
        """What may be compared with the loss of a guess."""
        return self.levels if self.loss or (self.score and self.score.kind is PERPLEXITY) else None

    @property
    def name(self) -> str:
        return self.levels.points.name

    def shown(self, value: float) -> str:
        """A value of `levels`, as the user logged it."""
        return number(self.score.from_shortfall(value) if self.loss is None and self.score else value)


def _split(loss: Levels | None, score: Score | None) -> Split | None:
    # A reward has rules of its own, and a plain `score` may be better either way.
    score = score if score and score.kind not in (REWARD, OTHER) and len(score.levels) else None
    return Split(loss or None, score) if loss or score else None


def training(run: Run) -> Split | None:
    return _split(run.derive(loss_levels) if run.series("loss") else None, run.derive(train_score))


def validation(run: Run) -> Split | None:
    return _split(run.derive(eval_levels), run.derive(eval_score))
