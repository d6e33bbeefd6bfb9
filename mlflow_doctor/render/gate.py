"""The answer of `gate`, which every format gives in the same words."""

from __future__ import annotations

from dataclasses import dataclass

from mlflow_doctor.render.markdown import escape


@dataclass(frozen=True)
class GateAnswer:
    """Whether a model may be promoted, and why."""

    model: str
    has_passed: bool
    """Whether the exit status is 0."""
    reason: str

    @property
    def title(self) -> str:
        return "Gate passed" if self.has_passed else "Gate failed"

    @property
    def status(self) -> str:
        """The status whose colour it takes."""
        return "healthy" if self.has_passed else "critical"

    def __str__(self) -> str:
        return f"{self.title} for {self.model}: {self.reason}"

    def as_markdown(self) -> str:
        return f"**{self.title}** for {escape(self.model)}: {escape(self.reason)}."
