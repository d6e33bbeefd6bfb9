"""Facts: the counted answers to a question that is asked of the loop again and again.

Invariants are learned from facts, so the stored names of questions and answers are part of the invariants file too.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Generic, TypeVar

from mlflow_doctor.core.evidence.measurement import Measurement

A = TypeVar("A", bound=str)


class Answer(str, Enum):
    """The base of a set of answers. Each is stored and shown as its value."""

    def __str__(self) -> str:
        return str(self.value)


@dataclass(frozen=True)
class Question(Generic[A]):
    """Something that is asked of the loop. Its type argument lists the answers that it can have."""

    kind: str


@dataclass
class Tally:
    """How often a question had one answer, with the particulars of the latest time."""

    count: int
    first: int
    """The step at which the answer was first seen."""
    streak: int
    """The most observations in a row that had this answer."""
    since: int
    """The step at which that streak began."""
    names: list[str] = field(default_factory=list)
    """The first few parameters or modules concerned."""
    more_names: int = 0
    location: str = ""
    """The user's file and line."""
    details: dict[str, Any] = field(default_factory=dict)
    """Counts, shapes and class names, as the question describes."""
    low: float | None = None
    high: float | None = None
    """The range of a number that was measured along with the answer."""


@dataclass
class Fact(Measurement):
    """The answers that one question has had about one subject."""

    kind = "facts"

    question: str
    subject: str
    """The parameter pattern, optimizer, model or function that was asked about, if there are several."""
    answers: dict[str, Tally]
    among: int = 0
    """For a count, how many things were counted. Counts among different totals are separate facts."""

    @property
    def total(self) -> int:
        return sum(tally.count for tally in self.answers.values())
