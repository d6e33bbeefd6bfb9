"""Counts the answers to questions that are asked again and again, in space that does not grow with the run."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mlflow_doctor.collect.loop.sampler import OPENING_STEPS
from mlflow_doctor.collect.loop.values import rounded
from mlflow_doctor.core.evidence.facts import A, Fact, Question, Tally

MOST_NAMES = 4
"""How many parameters or modules a record names."""
_MOST_SUBJECTS = 120
_MOST_ANSWERS = 6


@dataclass(slots=True)
class _Streak:
    """A fact, and the answer that it has had most lately."""

    fact: Fact
    answer: str | None = None
    length: int = 0
    since: int = 0

    def add(self, answer: str, step: int) -> Tally:
        answers = self.fact.answers
        if answer not in answers and len(answers) >= _MOST_ANSWERS:
            answer = "something else"
        if answer not in answers:
            answers[answer] = Tally(count=0, first=step, streak=0, since=step)
        if answer != self.answer:
            self.answer = answer
            self.length = 0
            self.since = step
        self.length += 1

        tally = answers[answer]
        tally.count += 1
        if self.length > tally.streak:
            tally.streak = self.length
            tally.since = self.since
        return tally


class FactCounter:
    """Counts answers, and keeps the particulars of the latest time that each was given."""

    def __init__(self) -> None:
        self._by_question: dict[str, dict[tuple[str, int], _Streak]] = {}

    def count(
        self,
        question: Question[A],
        answer: A,
        subject: str,
        *,
        step: int,
        among: int = 0,
        names: Sequence[str] = (),
        location: str = "",
        measure: float | None = None,
        details: Mapping[str, object] | None = None,
    ) -> bool:
        """Count one answer. Return whether it is new since the opening steps, and too young for a rule to judge."""
        streaks = self._by_question.setdefault(question.kind, {})
        if (subject, among) not in streaks:
            if len(streaks) >= _MOST_SUBJECTS:
                return False
            streaks[subject, among] = _Streak(Fact(question.kind, subject, {}, among))
        streak = streaks[subject, among]

        tally = streak.add(str(answer), step)
        if names:
            tally.names = list(names[:MOST_NAMES])
            tally.more_names = max(0, len(names) - MOST_NAMES)
        if location:
            tally.location = location
        if details:
            tally.details = dict(details)
        if measure is not None and math.isfinite(measure):
            _widen(tally, rounded(measure))

        has_always_held = tally.count == streak.length
        return tally.first > OPENING_STEPS and has_always_held and streak.length < OPENING_STEPS

    def facts(self) -> list[Fact]:
        return [streak.fact for streaks in self._by_question.values() for streak in streaks.values()]


def _widen(tally: Tally, measure: float) -> None:
    if tally.low is None or measure < tally.low:
        tally.low = measure
    if tally.high is None or measure > tally.high:
        tally.high = measure
