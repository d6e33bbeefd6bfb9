"""From the facts of good runs to what held in all of them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from mlflow_doctor.analysis.invariants.kinds import ANY, KINDS, clause
from mlflow_doctor.core.evidence.facts import Fact, Tally
from mlflow_doctor.core.evidence.questions import precondition
from mlflow_doctor.core.evidence.references import Invariant
from mlflow_doctor.core.text import number


@dataclass(frozen=True)
class ReferenceFacts:
    """The facts of one reference."""

    names: Sequence[str]
    facts: Sequence[Fact]


_Sighting = tuple[ReferenceFacts, Tally]
_Asked = tuple[str, str, str]
"""A question, its subject and its precondition."""


def infer(observations: Iterable[ReferenceFacts]) -> list[Invariant]:
    """Return an invariant for each question that only ever had one answer. A reference not asked has no say."""
    invariants = []
    for (question, subject, when), answers in sorted(_answers(observations).items()):
        if len(answers) != 1:
            continue
        ((value, sightings),) = answers.items()
        kind = KINDS[question]
        observed = sum(tally.count for _, tally in sightings)
        if observed < kind.support or not (value in kind.held or ANY in kind.held):
            continue
        invariant = Invariant(
            says=clause(kind.held, subject, value),
            kind=question,
            subject=subject,
            when=when,
            value=value,
            observed=observed,
            references=sorted({name for source, _ in sightings for name in source.names}),
        )
        if kind.slack:
            invariant.low = min(tally.low or 0 for _, tally in sightings)
            invariant.high = max(tally.high or 0 for _, tally in sightings)
            invariant.says = clause(kind.held, subject, span(invariant.low, invariant.high), key=value)
        invariants.append(invariant)
    return invariants


def _answers(observations: Iterable[ReferenceFacts]) -> dict[_Asked, dict[str, list[_Sighting]]]:
    """Return for each question the answers that count, each with the references that gave it."""
    answers: dict[_Asked, dict[str, list[_Sighting]]] = {}
    for source in observations:
        for fact in source.facts:
            if fact.question not in KINDS:
                continue
            found = answers.setdefault((fact.question, fact.subject, precondition(fact.question, fact.among)), {})
            for value in fact.answers.keys() - KINDS[fact.question].neutral:
                found.setdefault(value, []).append((source, fact.answers[value]))
    return answers


def as_facts(invariant: Invariant) -> ReferenceFacts:
    """Return an invariant as the facts behind it, so that it can be weighed together with further references."""
    tally = Tally(
        count=invariant.observed, first=0, streak=invariant.observed, since=0, low=invariant.low, high=invariant.high
    )
    among = next((int(word) for word in invariant.when.split() if word.isdigit()), 0)
    fact = Fact(invariant.kind, invariant.subject, {invariant.value: tally}, among)
    return ReferenceFacts(invariant.references, [fact])


def span(low: float, high: float) -> str:
    if number(low) == number(high):
        return number(low)
    return f"{number(low)} to {number(high)}"
