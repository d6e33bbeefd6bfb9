"""One finding of one rule."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from enum import Enum
from typing import Any

from mlflow_doctor.core.secrets import without_secrets


class Severity(str, Enum):
    """How bad a finding is. A `warning` is worth interrupting an engineer for, and `info` is never printed live."""

    INFO = "info"
    WARNING = "warning"
    CRITICAL = "critical"

    def __str__(self) -> str:
        return self.value

    @property
    def rank(self) -> int:
        return _RANKS[self.value]

    # As strings, "critical" would sort below "info".
    def __lt__(self, other: str) -> bool:
        return self.rank < _RANKS[other]

    def __le__(self, other: str) -> bool:
        return self.rank <= _RANKS[other]

    def __gt__(self, other: str) -> bool:
        return self.rank > _RANKS[other]

    def __ge__(self, other: str) -> bool:
        return self.rank >= _RANKS[other]


_RANKS = {"info": 0, "warning": 1, "critical": 2}


@dataclass(frozen=True)
class Evidence:
    """What was seen, and in which metric (or parameter, device or column)."""

    metric: str
    observation: str


@dataclass(frozen=True)
class Diagnosis:
    """A finding. `problem` states the symptom in one line; `suggestions` come best first."""

    rule: str
    severity: Severity
    problem: str
    explanation: str = ""
    confidence: float = 0.8
    step: int | None = None
    evidence: Sequence[Evidence] = ()
    suggestions: Sequence[str] = ()
    count: int = 1
    """How often the event happened."""
    last_good_step: int | None = None
    subject: str = ""
    """Tells apart several findings of one rule, so that each is announced once."""
    explained_by: str | None = None
    """The rule that is this one's likely cause. The engine sets it."""
    lost_seconds: float | None = None
    """The time that it has cost so far, for a finding about speed. `scan` adds these up."""
    location: str = ""
    """The line of the user's code to look at, as in "train.py:12"."""
    accepted: str = ""
    """The reason that the user gave for accepting it. The engine sets it."""
    earlier_training: int | None = None
    """The number of the training whose steps these are, if it is not the run's last. The engine sets it."""

    def __post_init__(self) -> None:
        # Rules hand us NumPy scalars and lists. Whatever cannot be stored must fail here, inside the rule.
        # Rules also quote users' text, and every display and notification takes it from here.
        suggestions = self.suggestions
        if isinstance(suggestions, str):
            suggestions = [suggestions]
        plain = {
            "rule": str(self.rule),
            "severity": Severity(self.severity),
            "problem": _text(self.problem),
            "explanation": _text(self.explanation),
            "confidence": round(min(1.0, max(0.0, float(self.confidence))), 2),
            "step": _optional_int(self.step),
            "evidence": tuple(Evidence(_text(item.metric), _text(item.observation)) for item in self.evidence),
            "suggestions": tuple(map(_text, suggestions)),
            "count": int(self.count),
            "last_good_step": _optional_int(self.last_good_step),
            "subject": _text(self.subject),
            "accepted": _text(self.accepted or ""),
        }
        if self.lost_seconds is not None:
            plain["lost_seconds"] = round(float(self.lost_seconds), 1)
        self.__dict__.update(plain)

    @property
    def is_alarm(self) -> bool:
        """Whether it is a warning or worse that nobody has accepted."""
        return self.severity >= Severity.WARNING and not self.accepted

    def __str__(self) -> str:
        if self.step is None:
            return f"[{self.severity}] {self.rule}: {self.problem}"
        return f"[{self.severity}] {self.rule} at step {self.step}: {self.problem}"

    def to_dict(self) -> dict[str, Any]:
        data = asdict(self)
        data["severity"] = self.severity.value
        data["evidence"] = list(data["evidence"])
        data["suggestions"] = list(self.suggestions)
        if self.lost_seconds is None:
            del data["lost_seconds"]
        if self.earlier_training is None:
            del data["earlier_training"]
        return data

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Diagnosis:
        known = {field.name: data[field.name] for field in fields(cls) if field.name in data}
        known["evidence"] = [Evidence(item["metric"], item["observation"]) for item in data.get("evidence", ())]
        return cls(**known)


def worst(found: Iterable[Diagnosis | None]) -> list[Diagnosis]:
    """Return the first of the worst findings, or nothing if there is none."""
    return sorted(filter(None, found), key=lambda each: -each.severity.rank)[:1]


def location_of(place: str | None) -> str:
    """Return a place on a stack, such as "train.py:12 in main", as a finding's location, which is "train.py:12"."""
    return (place or "").rsplit(" in ", 1)[0]


def _optional_int(value: int | None) -> int | None:
    if value is None:
        return None
    return int(value)


def _text(value: object) -> str:
    return without_secrets(str(value))
