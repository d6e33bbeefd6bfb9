"""A score, such as an accuracy, turned round so that it can be read as a loss is."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mlflow_doctor.analysis.curves.levels import Levels, as_trained, levels_of
from mlflow_doctor.core.roles import words_of
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.scores import PERPLEXITY, RANKING, ScoreKind, kind_of
from mlflow_doctor.core.series import Floats, Series, median

_PERCENT = 100
"""A share that goes above 1 is logged out of this."""
_CUSHION = 0.05
"""This is added to a shortfall. Near a perfect score, one more wrong answer would otherwise double it."""
_END_SHARE = 1 / 4
"""The present level is that of this last share of the points."""
_BLOCKS = 20
"""The best level is that of the best of about this many blocks, so that one lucky batch does not count."""


@dataclass(frozen=True, eq=False)
class Score:
    """A logged score and its kind. If it is a share, `first`, `now` and `best` are shares of 1."""

    points: Series
    """The finite points, in the user's units."""
    kind: ScoreKind

    @cached_property
    def scale(self) -> float:
        """What the logged values are divided by: 100 for a percentage, and otherwise 1."""
        if self.kind.is_share and self.points.values.max(initial=0) > 1:
            return _PERCENT
        return 1

    @property
    def first(self) -> float:
        return float(self.points.values[0]) / self.scale

    @property
    def now(self) -> float:
        latest = self.points.tail(math.ceil(len(self.points) * _END_SHARE))
        return median(latest.values) / self.scale

    @property
    def best(self) -> float:
        blocks = self.points.blocks(_BLOCKS).values
        if self.kind.higher_is_better:
            return float(blocks.max()) / self.scale
        return float(blocks.min()) / self.scale

    def shortfall(self, values: Floats) -> Floats:
        """Return how far values in the user's units are from perfect. For a perplexity, that is the cross-entropy."""
        if self.kind is PERPLEXITY:
            return np.log(np.maximum(values, 1))
        if self.kind.is_share:
            return 1 - values / self.scale
        if self.kind.higher_is_better:
            return -values
        return values

    def from_shortfall(self, value: float) -> float:
        """Return the score, in the user's units, that has this shortfall."""
        if self.kind is PERPLEXITY:
            return float(np.exp(value))
        if self.kind.is_share:
            return (1 - value) * self.scale
        if self.kind.higher_is_better:
            return -value
        return value

    @cached_property
    def levels(self) -> Levels:
        """The levels of the shortfall, which falls as a loss does."""
        shortfall = replace(self.points, values=self.shortfall(self.points.values))
        is_bounded = self.kind.is_share and shortfall.values.min(initial=0) >= 0
        if is_bounded:
            return Levels(shortfall, _CUSHION)
        levels = levels_of(shortfall)
        if self.kind is RANKING:  # A loss of 0 is left out, but a score of 0 is the worst that there is.
            return Levels(shortfall, levels.offset or 1.0)
        return levels


def score_of(series: Series) -> Score:
    """Return a series as a score of the kind that its name tells."""
    return Score(series.finite(), kind_of(words_of(series.name)))


def _main(run: Run, role: str) -> Score | None:
    score = score_of(as_trained(run, run.series(role)))
    if len(score.points) > 1:
        return score
    return None


def train_score(run: Run) -> Score | None:
    """Return the main score on the training set, if it has more than one point."""
    return _main(run, "train_score")


def eval_score(run: Run) -> Score | None:
    """Return the main score on the validation set, if it has more than one point."""
    return _main(run, "eval_score")
