"""What a reviewer said about the code that ran. The texts are a language model's, and are never trusted."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Literal

from mlflow_doctor.core.evidence.differences import Parting
from mlflow_doctor.core.evidence.measurement import Measurement


@dataclass
class FixTrial:
    """What happened when a proposed fix was run."""

    failure: str = ""
    """Why it could not be applied, or how the script then failed."""
    equal_steps: int = 0
    evaluations: int = 0
    """How many scores, and outputs in eval mode, were compared."""
    parting: Parting | None = None
    losses: list[float] | None = None
    """The mean of the last steps that were compared, with the fix and without."""
    findings_gone: list[str] = field(default_factory=list)
    """The rules that warned without the fix, and do not with it."""


@dataclass
class Suspicion:
    """One line that the reviewer takes for a mistake."""

    file: str
    line: int
    code: str
    problem: str
    why: str
    fix: str
    confidence: Literal["high", "medium", "low"]
    trial: FixTrial | None = None

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass
class Review(Measurement):
    """One reviewer's reply."""

    kind = "review"
    is_on_request = True

    reviewer: str
    listed_lines: int
    suspicions: list[Suspicion] = field(default_factory=list)
    dropped: int = 0
    """How many findings named a file, a line or code that is not in the listing."""

    def without_code(self) -> Review:
        """Return what may be stored with a run, which never holds source code."""
        return replace(self, suspicions=[replace(each, code="", fix="") for each in self.suspicions])
