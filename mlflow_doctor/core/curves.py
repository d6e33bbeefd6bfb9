"""The series of a run, in order and findable by role or name."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mlflow_doctor.core import timeline
from mlflow_doctor.core.roles import ROLES, Guess, matches, recognise, words_of
from mlflow_doctor.core.scores import kind_of
from mlflow_doctor.core.series import Series

# A generator's and a discriminator's loss pull against each other, so their sum means nothing.
ADVERSARIES = frozenset(
    {"g", "d", "gen", "generator", "disc", "dis", "discriminator", "critic", "adv", "adversarial", "gan", "actor"}
)


class Curves:
    """`logged` are the user's series as they arrived. `measured` are ours, and fill the roles left empty."""

    is_part = False
    """These are the curves of one of a run's several trainings."""

    def __init__(
        self,
        logged: Iterable[Series] = (),
        roles: Mapping[str, Sequence[str]] | None = None,
        measured: Iterable[Series] = (),
    ) -> None:
        logged = [series for series in logged if len(series)]
        self._guesses = {series.name: recognise(series.name, roles or {}) for series in logged}
        for fitted_role, held_out in (("loss", "eval_loss"), ("train_score", "eval_score")):
            if not any(guess.role == fitted_role for guess in self._guesses.values()):
                fitted = self._training_sets(logged, held_out)
                self._guesses |= {name: self._guesses[name]._replace(role=fitted_role) for name in fitted}
        logged.sort(key=self._rank)
        self._raw_loss = next((series for series in logged if self._guesses[series.name].role == "loss"), None)
        self._per_epoch = self._raw_loss is not None and timeline.counts_per_epoch(self._raw_loss)
        loss = None if self._raw_loss is None else timeline.in_order(self._raw_loss, self._per_epoch)

        self._series: list[Series] = []
        for raw in logged:
            series = loss if loss is not None and raw is self._raw_loss else timeline.in_order(raw, self._per_epoch)
            if loss is not None and len(raw) != len(loss) and timeline.has_no_steps(raw):
                series = timeline.on_steps_of(series, loss)
            role = self._guesses[raw.name].role
            self._series.append(Series(raw.name, series.steps, series.values, series.times, role))
        taken = {series.role for series in self._series} - {None}
        for series in sorted(measured, key=lambda each: (each.times is not None, recognise(each.name, {}).rank)):
            if len(series) and series.role not in taken:
                self._series.append(timeline.on_steps_of(series, loss) if loss is not None and series.role else series)
        self._main: dict[str, Series | None] = {}

    def _training_sets(self, logged: list[Series], role: str) -> list[str]:
        """XGBoost numbers its evaluation sets `validation_N`, and LightGBM `valid_N`. The first is often for training.

        Boosting lowers the loss of its training set with every round, so one that has turned up is held out.
        """
        by_name = {series.name: series for series in logged}
        return [
            name
            for name, first in by_name.items()
            if name.startswith(("validation_0", "valid_0"))
            and self._guesses[name].role == role
            and self._guesses[name].rank[:1] != (-1,)
            and (second := by_name.get(name.replace("_0", "_1", 1))) is not None
            and _is_fitted(first, second, role == "eval_score" and kind_of(words_of(name)).higher_is_better)
        ]

    def _rank(self, series: Series) -> tuple[Any, ...]:
        rank = self._guesses[series.name].rank
        assigned = rank[:1] == (-1,)
        # A single point is a closing average, such as the Trainer's `train_loss`, and not a curve.
        # Keras logs `val_loss` by the epoch, and `validation_loss` with no step for any evaluation, also the test.
        return not assigned, len(series) < 2, rank, timeline.has_no_steps(series), -len(series), series.name

    def __iter__(self) -> Iterator[Series]:
        return iter(self._series)

    def narrowed(self, cut: Callable[[Series], Series]) -> Curves:
        """The same series in the same roles, each reduced to the points that `cut` leaves."""
        part = copy.copy(self)
        part.is_part = True
        part._series = [cut(series) for series in self._series]
        part._main = {role: cut(main) if (main := self.main(role)) else None for role in ROLES}
        return part

    def all(self, key: str) -> list[Series]:
        if key in ROLES:
            return [series for series in self._series if series.role == key]
        return sorted((series for series in self._series if matches(series.name, key)), key=lambda s: s.name != key)

    def main(self, key: str) -> Series | None:
        if key not in self._main:
            found = self.all(key)
            total = self._total(found) if key in ("loss", "eval_loss") and len(found) > 1 else None
            self._main[key] = total or next(iter(found), None)
        return self._main[key]

    def part(self, series: Series) -> frozenset[str]:
        """The words that make a loss one component of a total."""
        return self._guesses.get(series.name, Guess(None)).part

    def _total(self, losses: list[Series]) -> Series | None:
        """The sum of component losses that were logged with no total."""
        first = losses[0]
        if not self.part(first) or any(self.part(series) & ADVERSARIES for series in losses):
            return None
        parts = {self.part(first): first}
        for series in losses[1:]:
            shared = min(len(first), len(series))  # a live run may be halfway through a row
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
        note = None if self._raw_loss is None else timeline.describe_restarts(self._raw_loss, self._per_epoch)
        return [note] if note else []


def _is_fitted(first: Series, second: Series, higher_is_better: bool) -> bool:
    # After early stopping, autologging adds the best round's scores as a last point.
    sign = -1 if higher_is_better else 1
    ours, theirs = sign * first.values[:-1], sign * second.values[:-1]
    if not len(ours) or not len(theirs):
        return False
    return bool(ours[-1] < theirs[-1] and ours[-1] <= ours.min() + 0.01 * np.ptp(ours))


def measured_series(evidence: Mapping[str, Any]) -> Iterator[Series]:
    """The series that collectors measured themselves.

    Any kind of evidence may hold `"series": {name: {"role", "steps", "values", "times"}}`; role and times are optional.
    """
    for found in evidence.values():
        if isinstance(found, Mapping):
            for name, points in found.get("series", {}).items():
                times = np.asarray(points["times"], np.float64) if points.get("times") is not None else None
                values = np.asarray(points["values"], np.float64)  # also reads "nan" and "inf"
                yield Series(name, np.asarray(points["steps"], np.int64), values, times, points.get("role"))
