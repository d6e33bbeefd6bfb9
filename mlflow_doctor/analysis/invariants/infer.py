"""From the facts of good runs to what held in all of them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from mlflow_doctor.analysis.invariants.kinds import ANY, KINDS, Kind, clause
from mlflow_doctor.core.evidence.facts import Fact, Tally
from mlflow_doctor.core.evidence.questions import precondition
from mlflow_doctor.core.evidence.references import Invariant
from mlflow_doctor.core.text import number


@dataclass(frozen=True)
class ReferenceFacts:
    """The facts of one reference."""

    names: Sequence[str]
    facts: Sequence[Fact]


def infer(observations: Iterable[ReferenceFacts]) -> list[Invariant]:
    """An invariant for each question that only ever had one answer. A reference that was not asked has no say."""
    answers: dict[tuple[str, str, str], dict[str, list[tuple[ReferenceFacts, Tally]]]] = {}
    for source in observations:
        for fact in source.facts:
            if (kind := KINDS.get(fact.question)) is not None:
                found = answers.setdefault((fact.question, fact.subject, precondition(fact.question, fact.among)), {})
                for value in fact.answers.keys() - kind.neutral:
                    found.setdefault(value, []).append((source, fact.answers[value]))
    invariants = []
    for (name, subject, when), found in sorted(answers.items()):
        if len(found) == 1:
            ((value, sightings),) = found.items()
            kind, observed = KINDS[name], sum(tally.count for _, tally in sightings)
            if observed >= kind.support and (value in kind.held or ANY in kind.held):
                sources = sorted({each for source, _ in sightings for each in source.names})
                invariant = Invariant(
                    says="", kind=name, subject=subject, when=when, value=value, observed=observed, references=sources
                )
                if kind.slack:
                    invariant.low = min(tally.low or 0 for _, tally in sightings)
                    invariant.high = max(tally.high or 0 for _, tally in sightings)
                invariant.says = _says(kind, invariant)
                invariants.append(invariant)
    return invariants


def as_facts(invariant: Invariant) -> ReferenceFacts:
    """What was inferred earlier, so that it can be weighed together with further references."""
    tally = Tally(count=invariant.observed, first=0, streak=invariant.observed, since=0)
    tally.low = invariant.low
    tally.high = invariant.high
    among = next((int(word) for word in invariant.when.split() if word.isdigit()), 0)
    fact = Fact(invariant.kind, invariant.subject, {invariant.value: tally}, among)
    return ReferenceFacts(invariant.references, [fact])


def span(low: float, high: float) -> str:
    return number(low) if number(low) == number(high) else f"{number(low)} to {number(high)}"


def _says(kind: Kind, invariant: Invariant) -> str:
    shown = span(invariant.low or 0, invariant.high or 0) if kind.slack else invariant.value
    return clause(kind.held, invariant.subject, shown, invariant.value)
