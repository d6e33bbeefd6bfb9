"""A score, such as an accuracy, turned round so that it can be read as a loss is."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mlflow_doctor.analysis.curves.levels import Levels, as_trained, levels_of
from mlflow_doctor.core.roles import words_of
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.scores import PERPLEXITY, ScoreKind, kind_of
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
    points: Series
    """The finite points, in the user's units."""
    kind: ScoreKind

    @cached_property
    def scale(self) -> float:
        return _PERCENT if self.kind.is_share and self.points.values.max(initial=0) > 1 else 1

    @property
    def first(self) -> float:
        """This and the next two are shares of 1, if the score is a share."""
        return float(self.points.values[0]) / self.scale

    @property
    def now(self) -> float:
        return median(self.points.tail(math.ceil(len(self.points) * _END_SHARE)).values) / self.scale

    @property
    def best(self) -> float:
        blocks = self.points.blocks(_BLOCKS).values
        return float(blocks.max() if self.kind.higher_is_better else blocks.min()) / self.scale

    def shortfall(self, values: Floats) -> Floats:
        """How far values in the user's units are from perfect. That of a perplexity is the cross-entropy."""
        if self.kind is PERPLEXITY:
            return np.log(np.maximum(values, 1))
        return 1 - values / self.scale if self.kind.is_share else -values if self.kind.higher_is_better else values

    def from_shortfall(self, value: float) -> float:
        if self.kind is PERPLEXITY:
            return float(np.exp(value))
        return (1 - value) * self.scale if self.kind.is_share else -value if self.kind.higher_is_better else value

    @cached_property
    def levels(self) -> Levels:
        shortfall = replace(self.points, values=self.shortfall(self.points.values))
        is_bounded = self.kind.is_share and shortfall.values.min(initial=0) >= 0
        return Levels(shortfall, _CUSHION) if is_bounded else levels_of(shortfall)


def score_of(series: Series) -> Score:
    return Score(series.finite(), kind_of(words_of(series.name)))


def _main(run: Run, role: str) -> Score | None:
    score = score_of(as_trained(run, run.series(role)))
    return score if len(score.points) > 1 else None


def train_score(run: Run) -> Score | None:
    return _main(run, "train_score")


def eval_score(run: Run) -> Score | None:
    return _main(run, "eval_score")
