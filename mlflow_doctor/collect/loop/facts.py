"""Counts the answers to questions that are asked again and again, in space that does not grow with the run."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from mlflow_doctor.collect.loop.observer import LoopObserver
from mlflow_doctor.collect.loop.sampler import OPENING_STEPS
from mlflow_doctor.collect.loop.values import rounded
from mlflow_doctor.core.evidence.facts import A, Fact, Question, Tally
from mlflow_doctor.core.evidence.measurement import Measurement

MOST_NAMES = 4
_MOST_SUBJECTS = 120
_MOST_ANSWERS = 6


@dataclass(slots=True)
class _Counter:
    fact: Fact
    latest: str | None = None
    streak: int = 0
    since: int = 0


class CountingObserver(LoopObserver):
    """An observer whose measurements include facts."""

    def __init__(self) -> None:
        self._counters: dict[str, dict[tuple[str, int], _Counter]] = {}

    def count(
        self,
        question: Question[A],
        answer: A,
        subject: str = "",
        *,
        among: int = 0,
        names: Sequence[str] = (),
        location: str = "",
        measure: float | None = None,
        step: int | None = None,
        **details: Any,
    ) -> None:
        counters = self._counters.setdefault(question.kind, {})
        counter = counters.get((subject, among))
        if counter is None:
            if len(counters) >= _MOST_SUBJECTS:
                return
            counter = counters[subject, among] = _Counter(Fact(question.kind, subject, {}, among))
        step = self.loop.step if step is None else step
        answers, value = counter.fact.answers, str(answer)
        if value not in answers:
            value = value if len(answers) < _MOST_ANSWERS else "something else"
            answers.setdefault(value, Tally(count=0, first=step, streak=0, since=step))
        if value != counter.latest:
            counter.latest, counter.streak, counter.since = value, 0, step
        counter.streak += 1
        tally = answers[value]
        tally.count += 1
        if tally.first > OPENING_STEPS and tally.count == counter.streak < OPENING_STEPS:
            self.loop.keep_sampling()  # The answer is new and has held so far, so a rule will want more of it.
        if counter.streak > tally.streak:
            tally.streak, tally.since = counter.streak, counter.since
        if names:
            tally.names, tally.more_names = list(names[:MOST_NAMES]), max(0, len(names) - MOST_NAMES)
        tally.location, tally.details = location or tally.location, details or tally.details
        if measure is not None and math.isfinite(measure):
            measure = rounded(measure)
            tally.low = measure if tally.low is None else min(tally.low, measure)
            tally.high = measure if tally.high is None else max(tally.high, measure)

    def measurements(self) -> Iterable[Measurement]:
        return [counter.fact for counters in self._counters.values() for counter in counters.values()]
