"""How one run did against another, and what differs between the two."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from mlflow_doctor.core.series import Series
from mlflow_doctor.core.text import duration, listed, number

Verdict = Literal["better", "worse", "same", "unknown"]
MeasureKind = Literal["loss", "eval_loss", "score", "speed"]
LAST_VALUE = "last value"
VERDICTS = {"better": "better", "worse": "worse", "same": "within noise", "unknown": "not comparable"}


@dataclass(frozen=True)
class Measure:
    """One result of both runs. That of kind `speed` is in seconds for each step."""

    kind: MeasureKind
    name: str
    verdict: Verdict
    value: float
    baseline: float
    tolerance: float
    """A gap up to this size is within noise."""
    basis: str
    """What the two values are, such as "last value"."""
    curves: Sequence[Series] = field(default=(), compare=False, repr=False)
    """This run's and the baseline's, as far as they were compared. They are not stored."""

    @property
    def is_last_value(self) -> bool:
        return self.basis == LAST_VALUE

    @property
    def has_curves(self) -> bool:
        """Whether both runs have more than one point of it."""
        return min(map(len, self.curves), default=0) > 1

    def shown(self, value: float) -> str:
        if self.kind == "speed":
            return duration(value)
        return number(value)

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "curves"}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Measure:
        return cls(
            kind=data["kind"],
            name=data["name"],
            verdict=data["verdict"],
            value=float(data["value"]),
            baseline=float(data["baseline"]),
            tolerance=float(data["tolerance"]),
            basis=data["basis"],
        )


@dataclass(frozen=True)
class Difference:
    """Something that was set or seen otherwise in one run than in the other."""

    kind: str
    """`param`, `option`, `script`, `file`, `commit`, `package`, `hardware`, `data`, `loop`, `time` or `diagnosis`."""
    name: str
    value: str
    baseline: str

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Difference:
        return cls(data["kind"], data["name"], data["value"], data["baseline"])


@dataclass(frozen=True)
class NextStep:
    """A command that would settle why two runs differ, and what to know before running it."""

    advice: str
    command: str
    """It is quoted for a shell."""


@dataclass(frozen=True)
class Comparison:
    """The answer to "is this run worse than that one?", with its results and the differences behind them."""

    run: str
    baseline: str
    """The names of the two runs, as they are shown."""
    verdict: Verdict
    summary: str
    parts_at_step: int | None
    measures: Sequence[Measure]
    differences: Sequence[Difference]
    """The likeliest cause comes first."""
    harmless: Sequence[Difference] = ()
    """The params that differ and cannot change a training, such as how often it logs."""
    next_step: NextStep | None = None

    @property
    def without_cause(self) -> str:
        """What a display says in place of an empty list of differences."""
        if self.harmless:
            return "No difference that could be the cause was recorded."
        return "Nothing that was recorded differs."

    @property
    def about_harmless(self) -> str:
        names = [each.name for each in self.harmless]
        return f"Also different, but only about logging, saving or evaluation: {listed(names, 6)}."

    def to_dict(self) -> dict[str, Any]:
        return {
            **vars(self),
            "measures": [each.to_dict() for each in self.measures],
            "differences": [asdict(each) for each in self.differences],
            "harmless": [asdict(each) for each in self.harmless],
            "next_step": self.next_step and asdict(self.next_step),
        }

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Comparison:
        next_step = None
        if data.get("next_step"):
            next_step = NextStep(data["next_step"]["advice"], data["next_step"]["command"])
        return cls(
            run=data["run"],
            baseline=data["baseline"],
            verdict=data["verdict"],
            summary=data["summary"],
            parts_at_step=data["parts_at_step"],
            measures=[Measure.from_dict(each) for each in data["measures"]],
            differences=[Difference.from_dict(each) for each in data["differences"]],
            harmless=[Difference.from_dict(each) for each in data.get("harmless", ())],
            next_step=next_step,
        )
