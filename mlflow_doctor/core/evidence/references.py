"""What good runs, their logs and invariants files have to say of the run that is being judged."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mlflow_doctor.core.diagnosis import Diagnosis
from mlflow_doctor.core.evidence.measurement import Measurement
from mlflow_doctor.core.evidence.time import Stretch
from mlflow_doctor.core.series import Series

Key = tuple[str, str]
"""The kind of a difference between two runs, and its name."""


@dataclass(frozen=True)
class RunProfile:
    """What a comparison needs to know of one run."""

    name: str
    finished: bool
    losses: Mapping[str, Series]
    """By role. A loss whose level says nothing, such as a GAN's, is left out."""
    scores: Mapping[str, Series]
    clock: Series
    """The series whose timestamps show the speed."""
    step_time: Series
    settings: Mapping[Key, str]
    """Values that differ as soon as they are not equal."""
    amounts: Mapping[Key, float]
    """Measurements, which differ only if one is much larger than the other."""
    diagnoses: Sequence[Diagnosis] | None
    """The warnings or worse, or None if the run was not judged."""
    budget: Stretch | None = None
    """Where its loop's time went."""
    command: Sequence[str] = ()
    """The words that would start it again, if its script is known."""
    uncommitted: Sequence[str] = ()
    """Its source files that had uncommitted edits."""
    has_loop: bool = False
    """Whether a PyTorch loop was seen in it."""


@dataclass
class Invariant:
    """The only answer that a question about the loop had in the references. It is one line of an invariants file."""

    says: str
    kind: str
    subject: str
    when: str
    """The precondition, or nothing. A run in which it never holds is not checked."""
    value: str
    observed: int
    references: list[str]
    low: float | None = None
    high: float | None = None
    """The range of a number that was measured along with the answer."""


@dataclass
class References(Measurement):
    """All the references together."""

    kind = "references"
    when_missing = "no reference run was named"
    name_in_summary = "the reference"
    is_stored = False

    invariants: list[Invariant]
    runs: list[RunProfile]
    unread: list[str]
    """Why each reference that could not be read could not."""
    unobserved: list[str]
    """The names of the references that have curves, but no record of their loop."""
