"""The evidence of kind "loop": the counts of a PyTorch loop, and what its observers measured.

A step is one round of optimizer steps, counted from 0 at the start of the run. Nothing here holds a sample's content.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, TypeVar

from mlflow_doctor.core.evidence.facts import Fact, Question
from mlflow_doctor.core.evidence.measurement import Measurement, decode

M = TypeVar("M", bound=Measurement)

SCHEMA_VERSION = 2


@dataclass
class LoopRecord:
    schema_version: int
    steps: int
    backwards: int
    sampled_steps: int
    epochs: int | None
    """Complete passes over the training DataLoader; None without one."""
    batch_size: int | None
    """The first dimension of the first batch that was read."""
    world_size: int
    devices: list[str]
    parameter_count: int
    measurements: dict[str, list[Any]]
    """The encoded records, by their `kind`."""
    series: dict[str, Any]
    """The curves that observers measured, by name."""
    unobserved: dict[str, str] = field(default_factory=dict)
    """Why something could not be observed, by the kind of a measurement or question, or by a feature of torch."""
    framework: str = ""
    """What calls backward: "trainer", "trl", "lightning" or "keras". Empty for any other loop."""

    def __post_init__(self) -> None:
        self._decoded: dict[type, list[Any]] = {}

    @classmethod
    def of_no_steps(cls, measurements: dict[str, list[Any]]) -> LoopRecord:
        return cls(SCHEMA_VERSION, 0, 0, 0, None, None, 1, [], 0, measurements, {})

    def all(self, kind: type[M]) -> list[M]:
        if kind not in self._decoded:
            self._decoded[kind] = [decode(kind, each) for each in self.measurements.get(kind.kind, ())]
        return list(self._decoded[kind])

    def first(self, kind: type[M]) -> M | None:
        return next(iter(self.all(kind)), None)

    def facts(self, question: Question[Any]) -> list[Fact]:
        return [fact for fact in self.all(Fact) if fact.question == question.kind]

    def why_unobserved(self, *kinds: str) -> str | None:
        """The recorded reason why one of these is missing, or why the probe missed something."""
        return next((self.unobserved[each] for each in (*kinds, "probe") if each in self.unobserved), None)
