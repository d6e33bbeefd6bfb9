"""Holds the facts of a run to invariants."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from mlflow_doctor.analysis.invariants.infer import span
from mlflow_doctor.analysis.invariants.kinds import KINDS, Kind, clause
from mlflow_doctor.core.evidence.facts import Fact, Tally
from mlflow_doctor.core.evidence.questions import detail, precondition
from mlflow_doctor.core.evidence.references import Invariant
from mlflow_doctor.core.text import listed


@dataclass(frozen=True)
class Violation:
    """An invariant, and what was seen in its place."""

    invariant: Invariant
    seen: str
    tally: Tally
    always: bool
    """The invariant never held here."""

    @property
    def cause(self) -> str:
        return KINDS[self.invariant.kind].cause or self.invariant.subject.partition(": ")[0]

    @property
    def step(self) -> int:
        if self.always:
            return self.tally.first
        return self.tally.since

    @property
    def sentence(self) -> str:
        """What held, in which references, and what happens here."""
        invariant = self.invariant
        kind = KINDS[invariant.kind]
        then = f"{invariant.says} on {_occasions(invariant.observed, kind.unit)} in {listed(invariant.references)}"
        if invariant.when:
            then += f", when {invariant.when}"
        here = clause(kind.broken, invariant.subject, self.seen)
        if self.tally.details:
            here += f" ({detail(invariant.kind, self.tally)})"
        if self.always and self.step <= 1:
            return f"{then}; here {here}, from the start"
        return f"{then}; here {here}, from step {self.step}"


def _occasions(count: int, unit: str) -> str:
    if count == 1:
        return f"the one observed {unit}"
    if unit == "batch":
        return f"each of {count:,} observed batches"
    return f"each of {count:,} observed {unit}s"


def check(invariants: Iterable[Invariant], facts: Sequence[Fact], finished: bool) -> tuple[list[Violation], int]:
    """Return the violations, and the number of invariants that the run gave an occasion to check."""
    asked = {(fact.question, fact.subject, precondition(fact.question, fact.among)): fact.answers for fact in facts}
    violations = []
    checked = 0
    for invariant in invariants:
        answers = asked.get((invariant.kind, invariant.subject, invariant.when))
        if not answers:
            continue
        checked += 1
        kind = KINDS[invariant.kind]
        violation = _out_of_range(invariant, kind, answers) or _other_answer(invariant, kind, answers, finished)
        if violation:
            violations.append(violation)
    return violations, checked


def _out_of_range(invariant: Invariant, kind: Kind, answers: dict[str, Tally]) -> Violation | None:
    tally = answers.get(invariant.value)
    if not kind.slack or invariant.low is None or invariant.high is None:
        return None
    if tally is None or tally.low is None or tally.high is None or tally.count < kind.patience:
        return None
    if tally.low > kind.slack * invariant.high or tally.high < invariant.low / kind.slack:
        return Violation(invariant, span(tally.low, tally.high), tally, always=True)
    return None


def _other_answer(invariant: Invariant, kind: Kind, answers: dict[str, Tally], finished: bool) -> Violation | None:
    if kind.slack:
        return None
    held = invariant.value
    always = held not in answers
    is_rare = kind.support == 1 and (finished or kind.unit == "start")  # There may never be more to see.
    for seen, tally in sorted(answers.items(), key=lambda item: -item[1].streak):
        is_contrary = seen != held and seen not in kind.neutral and not kind.allows(held, seen)
        if is_contrary and (tally.streak >= kind.patience or (always and is_rare)):
            return Violation(invariant, seen, tally, always)
    return None
