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
        return self.tally.first if self.always else self.tally.since

    @property
    def sentence(self) -> str:
        """What held, in which references, and what happens here."""
        invariant, kind = self.invariant, KINDS[self.invariant.kind]
        count, unit = invariant.observed, kind.unit
        times = (
            f"the one observed {unit}"
            if count == 1
            else f"each of {count:,} observed {unit}{'es' if unit == 'batch' else 's'}"
        )
        condition = f", when {invariant.when}" if invariant.when else ""
        here = clause(kind.broken, invariant.subject, self.seen)
        particulars = f" ({detail(invariant.kind, self.tally)})" if self.tally.details else ""
        since = "from the start" if self.always and self.step <= 1 else f"from step {self.step}"
        then = f"{invariant.says} on {times} in {listed(invariant.references)}{condition}"
        return f"{then}; here {here}{particulars}, {since}"


def check(invariants: Iterable[Invariant], facts: Sequence[Fact], finished: bool) -> tuple[list[Violation], int]:
    """The violations, and the number of invariants that the run gave an occasion to check."""
    asked = {(fact.question, fact.subject, precondition(fact.question, fact.among)): fact.answers for fact in facts}
    violations, checked = [], 0
    for invariant in invariants:
        kind, values = KINDS[invariant.kind], asked.get((invariant.kind, invariant.subject, invariant.when))
        if values:
            checked += 1
            if violation := _violation(invariant, kind, values, finished):
                violations.append(violation)
    return violations, checked


def _violation(invariant: Invariant, kind: Kind, values: dict[str, Tally], finished: bool) -> Violation | None:
    held = invariant.value
    if kind.slack:
        tally = values.get(held)
        if tally is None or tally.low is None or tally.high is None or tally.count < kind.patience:
            return None
        is_outside = tally.low > kind.slack * (invariant.high or 0) or tally.high < (invariant.low or 0) / kind.slack
        return Violation(invariant, span(tally.low, tally.high), tally, True) if is_outside else None
    for seen, tally in sorted(values.items(), key=lambda item: -item[1].streak):
        if seen != held and seen not in kind.neutral and not kind.allows(held, seen):
            always = held not in values
            is_rare = kind.support == 1 and (finished or kind.unit == "start")  # there may never be more to see
            if tally.streak >= kind.patience or (always and is_rare):
                return Violation(invariant, seen, tally, always)
    return None
