"""How one run did against another, and what differs between the two."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from mlflow_doctor.core.series import Series
from mlflow_doctor.core.text import duration, number

Verdict = Literal["better", "worse", "same", "unknown"]
VERDICTS = {"better": "better", "worse": "worse", "same": "within noise", "unknown": "not comparable"}


@dataclass(frozen=True)
class Measure:
    """One result of both runs. That of kind `speed` is in seconds for each step."""

    kind: Literal["loss", "eval_loss", "score", "speed"]
    name: str
    verdict: Verdict
    value: float
    baseline: float
    tolerance: float
    """A gap up to this size is within noise."""
    basis: str
    """What the two values are, such as "last value"."""
    curves: Sequence[Series] = field(default=(), compare=False, repr=False)
    """This run's and the baseline's, for the plot. They are not stored."""

    def shown(self, value: float) -> str:
        return duration(value) if self.kind == "speed" else number(value)


@dataclass(frozen=True)
class Difference:
    kind: str
    """`param`, `commit`, `package`, `hardware`, `data`, `loop`, `time` or `diagnosis`."""
    name: str
    value: str
    baseline: str


@dataclass(frozen=True)
class Comparison:
    run: str
    baseline: str
    """The names of the two runs, as they are shown."""
    verdict: Verdict
    summary: str
    parts_at_step: int | None
    measures: Sequence[Measure]
    differences: Sequence[Difference]
    """The likeliest cause comes first."""

    def to_dict(self) -> dict[str, Any]:
        measures = [{key: value for key, value in vars(each).items() if key != "curves"} for each in self.measures]
        return {**vars(self), "measures": measures, "differences": [asdict(each) for each in self.differences]}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Comparison:
        measures = [
            Measure(
                each["kind"],
                each["name"],
                each["verdict"],
                float(each["value"]),
                float(each["baseline"]),
                float(each["tolerance"]),
                each["basis"],
            )
            for each in data["measures"]
        ]
        differences = [Difference(d["kind"], d["name"], d["value"], d["baseline"]) for d in data["differences"]]
        answer = (data[key] for key in ("run", "baseline", "verdict", "summary", "parts_at_step"))
        return cls(*answer, measures, differences)  # type: ignore[call-arg]
