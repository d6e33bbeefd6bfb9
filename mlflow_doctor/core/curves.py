"""The series of a run, in order and findable by role or name."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from mlflow_doctor.core import timeline
from mlflow_doctor.core.roles import ROLES, Guess, matches, recognise, words_of
from mlflow_doctor.core.scores import REWARD, kind_of
from mlflow_doctor.core.series import Series

# A generator's and a discriminator's loss pull against each other, so their sum means nothing.
ADVERSARIES = frozenset(
    {"g", "d", "gen", "generator", "disc", "dis", "discriminator", "critic", "adv", "adversarial", "gan", "actor"}
)
_SCORES = ("train_score", "eval_score")
# A reward whose step begins again more often than this counts the steps of each episode, not of each seed.
_MOST_SEEDS = 10
_EVALUATED_SCORES = frozenset({"accuracy_score", "f1_score", "roc_auc", "precision_recall_auc", "r2_score"})


class Curves:
    """The series of a run. `logged` are the user's, as they arrived. `measured` are ours, and fill the empty roles."""

    whole: Curves | None = None
    """The curves of the whole run, where these are those of one of its several trainings."""

    def __init__(
        self,
        logged: Iterable[Series] = (),
        roles: Mapping[str, Sequence[str]] | None = None,
        measured: Iterable[Series] = (),
    ) -> None:
        logged = [series for series in logged if len(series)]
        self._guesses = {series.name: recognise(series.name, roles or {}) for series in logged}
        self._find_training_sets(logged, held_out_role="eval_loss", fitted_role="loss")
        self._find_training_sets(logged, held_out_role="eval_score", fitted_role="train_score")
        self._find_evaluated_scores(logged)
        self._find_rewards_of_steps(logged)
        logged.sort(key=self._rank)

        self.raw_loss = next((series for series in logged if self._guesses[series.name].role == "loss"), None)
        """The main loss, as its points arrived."""
        scores = [series for series in logged if self._guesses[series.name].role in _SCORES]
        self.raw_lead = self.raw_loss or max(scores, key=len, default=None)
        """That or, failing it, the longest score. Its step tells where each training begins."""
        self.counts_per_epoch = self._counts_per_epoch(logged, scores)
        loss = None
        if self.raw_loss is not None:
            loss = timeline.in_order(self.raw_loss, self.counts_per_epoch)

        self.without_steps = {series.name for series in logged if timeline.has_no_steps(series)}
        """The names of the metrics whose steps are ours, since they were logged with none."""
        self._series = [self._in_order(series, loss) for series in logged]
        self._add_measured(measured, loss)
        self._main: dict[str, Series | None] = {}
        self.earlier: Mapping[int, Curves] = {}
        """If the step began again, the curves of each training before this one, by its number from 1."""

    def _find_training_sets(self, logged: list[Series], held_out_role: str, fitted_role: str) -> None:
        """Give the fitted role to a set that only looks held out, if nothing else has that role.

        XGBoost numbers its evaluation sets `validation_N`, and LightGBM `valid_N`. The first is often for training.
        Boosting lowers the loss of its training set with every round, so one that has turned up is held out.
        """
        if any(guess.role == fitted_role for guess in self._guesses.values()):
            return
        by_name = {series.name: series for series in logged}
        for name, first in by_name.items():
            guess = self._guesses[name]
            if not name.startswith(("validation_0", "valid_0")) or guess.role != held_out_role or guess.is_assigned:
                continue
            second = by_name.get(name.replace("_0", "_1", 1))
            higher_is_better = held_out_role == "eval_score" and kind_of(words_of(name)).higher_is_better
            if second is not None and _is_fitted(first, second, higher_is_better):
                self._guesses[name] = guess._replace(role=fitted_role)

    def _find_evaluated_scores(self, logged: list[Series]) -> None:
        """Give the held-out role to the scores of `mlflow.models.evaluate`, which name no split and have no step."""
        for name in _EVALUATED_SCORES & {series.name for series in logged if not series.steps.any()}:
            guess = self._guesses[name]
            if guess.role == "train_score" and not guess.is_assigned:
                self._guesses[name] = guess._replace(role="eval_score")

    def _find_rewards_of_steps(self, logged: list[Series]) -> None:
        """Take the role from a reward whose step begins again with each episode. It is no return."""
        for series in logged:
            guess = self._guesses[series.name]
            if guess.is_assigned or not _is_reward(series, guess):
                continue
            if len(timeline.beginnings(series)) > _MOST_SEEDS:
                self._guesses[series.name] = Guess(None)

    def _counts_per_epoch(self, logged: list[Series], scores: list[Series]) -> bool:
        if self.raw_lead is None or not len(timeline.steps_back(self.raw_lead)):
            return False
        # A policy's loss says nothing of what it has learned. Its return does, and is its evaluation too.
        returns = [
            each for each in scores if _is_reward(each, self._guesses[each.name]) and len(timeline.beginnings(each))
        ]
        if returns:
            return timeline.counts_per_epoch(max(returns, key=len), returns)
        held_out = (series for series in logged if self._guesses[series.name].role in ("eval_loss", "eval_score"))
        return timeline.counts_per_epoch(self.raw_lead, held_out)

    def _rank(self, series: Series) -> tuple[object, ...]:
        """Return the key that sorts the main series of each role first."""
        guess = self._guesses[series.name]
        # A single point is a closing average, such as the Trainer's `train_loss`, and not a curve.
        is_one_point = len(series) < 2
        # Keras logs `val_loss` by the epoch, and `validation_loss` with no step for any evaluation, also the test.
        has_no_steps = timeline.has_no_steps(series)
        return not guess.is_assigned, is_one_point, guess.rank, has_no_steps, -len(series), series.name

    def _in_order(self, raw: Series, loss: Series | None) -> Series:
        """Return a logged series with its role, and with steps that never go back."""
        if loss is not None and raw is self.raw_loss:
            series = loss
        else:
            series = timeline.in_order(raw, self.counts_per_epoch)
        if loss is not None and len(raw) != len(loss) and timeline.has_no_steps(raw):
            series = timeline.on_steps_of(series, loss)
        return Series(raw.name, series.steps, series.values, series.times, self._guesses[raw.name].role)

    def _add_measured(self, measured: Iterable[Series], loss: Series | None) -> None:
        taken = {series.role for series in self._series} - {None}
        for series in sorted(measured, key=lambda each: (each.times is not None, recognise(each.name, {}).rank)):
            if not len(series) or series.role in taken:
                continue
            if loss is not None and series.role and not timeline.agrees_on_steps(series, loss):
                # Rules set it beside the loss, so they need the two on one count.
                series = replace(timeline.on_steps_of(series, loss), own_steps=series.steps)
            self._series.append(series)

    @property
    def is_part(self) -> bool:
        return self.whole is not None

    def __iter__(self) -> Iterator[Series]:
        return iter(self._series)

    def narrowed(self, cut: Callable[[Series], Series]) -> Curves:
        """Return the same series in the same roles, each reduced to the points that `cut` leaves."""
        part = copy.copy(self)
        part.whole = self
        part._series = [cut(series) for series in self._series]
        part._main = dict.fromkeys(ROLES)
        for role in ROLES:
            main = self.main(role)
            if main:
                part._main[role] = cut(main)
        return part

    def all(self, key: str) -> list[Series]:
        """Return each series of that role, name or `*` pattern, the main one first."""
        if key in ROLES:
            return [series for series in self._series if series.role == key]
        return sorted((series for series in self._series if matches(series.name, key)), key=lambda s: s.name != key)

    def main(self, key: str) -> Series | None:
        """Return the main series of that role or name. For losses that were logged only in parts, it is their sum."""
        if key not in self._main:
            found = self.all(key)
            total = None
            if key in ("loss", "eval_loss") and len(found) > 1:
                total = self._total(found)
            self._main[key] = total or next(iter(found), None)
        return self._main[key]

    def part(self, series: Series) -> frozenset[str]:
        """Return the words that make a loss one component of a total."""
        return self._guesses.get(series.name, Guess(None)).part

    def _total(self, losses: list[Series]) -> Series | None:
        """Return the sum of component losses that were logged with no total."""
        first = losses[0]
        if not self.part(first) or any(self.part(series) & ADVERSARIES for series in losses):
            return None
        parts = {self.part(first): first}
        for series in losses[1:]:
            shared = min(len(first), len(series))  # A live run may be halfway through a row.
            in_step = abs(len(first) - len(series)) <= 1 and np.array_equal(first.steps[:shared], series.steps[:shared])
            if in_step and self.part(series):
                parts.setdefault(self.part(series), series)
        if len(parts) < 2:
            return None
        length = min(map(len, parts.values()))
        with np.errstate(all="ignore"):
            values = np.sum([series.values[:length] for series in parts.values()], axis=0)
        return replace(first[:length], name=" + ".join(series.name for series in parts.values()), values=values)

    def notes(self) -> list[str]:
        """Return what the user should know of how the loss was put in order."""
        notes = [self._describe_earlier()]
        if self.raw_loss is not None:
            notes.append(timeline.describe_restarts(self.raw_loss, self.counts_per_epoch))
        return list(filter(None, notes))

    def _describe_earlier(self) -> str | None:
        if not self.earlier:
            return None
        judged = "Each was judged"
        if 1 not in self.earlier:
            judged = f"Each of the last {len(self.earlier) + 1} was judged"
        trainings = max(self.earlier) + 1
        return f"The step begins again, so this looks like {trainings} trainings. {judged}, and the last is shown."


def _is_fitted(first: Series, second: Series, higher_is_better: bool) -> bool:
    # After early stopping, autologging adds the best round's scores as a last point.
    ours = first.values[:-1]
    theirs = second.values[:-1]
    if higher_is_better:
        ours = -ours
        theirs = -theirs
    if not len(ours) or not len(theirs):
        return False
    return bool(ours[-1] < theirs[-1] and ours[-1] <= ours.min() + 0.01 * np.ptp(ours))


def _is_reward(series: Series, guess: Guess) -> bool:
    return guess.role in _SCORES and kind_of(words_of(series.name)) is REWARD
