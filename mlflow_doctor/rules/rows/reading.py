"""What the rules of rows and fits share: which evaluations count, and which of them are sound."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto

from mlflow_doctor.core.diagnosis import Diagnosis
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.rows import Copies, Evaluation, Fit, FitProgress
from mlflow_doctor.core.roles import is_of_validation, words_of
from mlflow_doctor.core.run import Run

_SAME_LABEL = 0.9
"""Copies have the same label too. Different examples that look the same often do not."""
_UNLIKELY = 0.5
"""At least this share of the equal rows must be too rare to be equal by chance."""
_ALL = 0.98
"""From this share upwards, the rows are taken to be all the same ones."""
_DEVIATIONS = 4
"""A count in a sample lies within this many standard deviations of what is expected."""
_FEWEST_COPIES = 10
"""Most real tables have a few equal rows."""
_FEWEST_SEEN = 5
"""In a sample of the training rows, each equal row stands for many. Fewer than this give no estimate."""
_LEAST_SHARE_OF_COPIES = 0.02
"""A smaller share moves a score by less than its noise."""
_SAME_SCORE = 1e-9
"""A logged metric this close to a score is that score."""


class Overlap(Enum):
    """How evaluated rows stand to the training rows."""

    HELD_OUT = auto()
    TRAINING_SET = auto()
    PART_OF_TRAINING = auto()
    INCLUDES_TRAINING = auto()
    SOME_COPIES = auto()


@dataclass(frozen=True)
class Use:
    """An evaluation or a prediction, with its fit."""

    fit: Fit
    evaluation: Evaluation
    overlap: Overlap

    @property
    def is_held_out(self) -> bool:
        return self.overlap is Overlap.HELD_OUT


def uses(run: Run) -> list[Use]:
    fits = {fit.number: fit for fit in run.evidence.all(Fit)}
    known = [each for each in run.evidence.all(Evaluation) if each.fit in fits]
    return [Use(fits[each.fit], each, _overlap(each, fits[each.fit])) for each in known]


def scored(run: Run) -> list[Use]:
    """Return the evaluations. In a run that logs a score which no metric function gave, any prediction may be one."""
    labelled = [use for use in run.derive(uses) if use.evaluation.has_labels]
    logs_a_score = any(summary.role and "training" not in words_of(name) for name, summary in run.metrics.items())
    if labelled or not logs_a_score:
        return labelled
    return [use for use in run.derive(uses) if use.overlap in (Overlap.HELD_OUT, Overlap.SOME_COPIES)]


def share_of_copies(copies: Copies) -> float:
    """Return the share of the evaluated rows that are training rows. It is an estimate if those were sampled."""
    return min(1.0, copies.equal / (copies.compared * copies.coverage))


def are_copies(copies: Copies) -> bool:
    """Return whether enough rows are equal, and not by chance."""
    has_other_labels = copies.same_label is not None and copies.same_label < _SAME_LABEL
    are_many = copies.equal >= max(_FEWEST_SEEN, _FEWEST_COPIES * copies.coverage)
    are_many = are_many and share_of_copies(copies) >= _LEAST_SHARE_OF_COPIES
    return are_many and copies.unlikely >= _UNLIKELY and not has_other_labels


def _overlap(evaluation: Evaluation, fit: Fit) -> Overlap:
    copies = evaluation.copies
    if copies is not None and copies.is_training_set:
        return Overlap.TRAINING_SET
    if copies is None or not are_copies(copies):
        return Overlap.HELD_OUT
    if evaluation.source == "folds":
        return Overlap.SOME_COPIES
    if may_be_share(copies, 1.0):
        if evaluation.rows >= fit.rows:
            return Overlap.TRAINING_SET
        return Overlap.PART_OF_TRAINING
    if evaluation.rows > fit.rows and may_be_share(copies, fit.rows / evaluation.rows):
        return Overlap.INCLUDES_TRAINING
    return Overlap.SOME_COPIES


def may_be_share(copies: Copies, share: float) -> bool:
    """Return whether the count is as high as if that share of the evaluated rows were training rows."""
    chance = share * copies.coverage
    expected = copies.compared * chance
    return copies.equal >= _ALL * expected - _DEVIATIONS * math.sqrt(expected * (1 - chance))


def is_over(run: Run) -> bool:
    """Return whether no more evaluations are to be expected, so that the lack of a sound one means something."""
    return run.finished or any(progress.is_registering for progress in run.evidence.all(FitProgress))


def logs_validation(run: Run) -> bool:
    return bool(run.series("eval_loss") or run.series("eval_score"))


def was_cut_short(run: Run) -> bool:
    """Return whether some calls went unexamined."""
    return any(progress.passed_over for progress in run.evidence.all(FitProgress))


def logged_as(run: Run, evaluation: Evaluation) -> list[str]:
    """Return the metrics that hold one of the evaluation's scores, those named as of held-out rows first."""
    names = [
        name
        for name, summary in run.metrics.items()
        if any(math.isclose(summary.last, score, rel_tol=_SAME_SCORE) for score in evaluation.scores)
    ]
    return sorted(names, key=lambda name: not is_of_validation(name))


def unless_unchecked(findings: Iterable[Diagnosis], is_checked_by_fits: bool) -> Iterator[Diagnosis]:
    """Yield what a rule finds in its other evidence. The lack of that skips the rule only if no fit let it judge."""
    try:
        yield from findings
    except NotChecked:
        if not is_checked_by_fits:
            raise


def whose(use: Use) -> str:
    """Return the fit as in "Ridge, fitted at train.py:12"."""
    return f"{use.fit.model}, fitted{at(use.fit.location)}"


def at(location: str) -> str:
    if not location:
        return ""
    return f" at {location}"
