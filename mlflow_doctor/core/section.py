"""A part of a report's page, as data. The page escapes all of it, so a section cannot hold markup."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mlflow_doctor.core.secrets import without_secrets
from mlflow_doctor.core.series import Series
from mlflow_doctor.core.text import number

MOST_ROWS = 150
"""Of a table, and of facts. This and the next keep a page small whatever was logged."""
LONGEST_CELL = 200
MOST_SHARES = 8


@dataclass(frozen=True)
class Section:
    """A titled part of the page, shown in the order of the fields. Numbers get the page's format."""

    title: str
    text: str = ""
    facts: Mapping[str, Any] = field(default_factory=dict)
    """A value for each label."""
    table: Sequence[Sequence[Any]] = ()
    """Rows, of which the first holds the headings."""
    plots: Sequence[Series] = field(default=(), compare=False)
    shares: Mapping[str, float] = field(default_factory=dict)
    """Parts of a whole, from 0 to 1, by their labels. They are drawn as one bar, above the facts."""

    def __post_init__(self) -> None:
        # Whatever cannot be shown must fail here, inside the plugin.
        if not all(isinstance(series, Series) for series in self.plots):
            raise TypeError("The plots of a Section must be Series objects.")
        rows = [[_cell(cell) for cell in row] for row in self.table[: MOST_ROWS + 1]]
        if len(self.table) > MOST_ROWS + 2:
            rows.append([f"and {len(self.table) - MOST_ROWS - 1:,} more"])
        elif len(self.table) > len(rows):
            rows.append([_cell(cell) for cell in self.table[-1]])
        self.__dict__.update(
            title=_cell(self.title),
            text=without_secrets(str(self.text)),
            facts={_cell(label): _cell(value) for label, value in list(self.facts.items())[:MOST_ROWS]},
            table=rows,
            shares={_cell(label): _share(value) for label, value in list(self.shares.items())[:MOST_SHARES]},
        )

    def to_dict(self) -> dict[str, Any]:
        return {"title": self.title, "text": self.text, "facts": self.facts, "table": self.table, "shares": self.shares}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Section:
        return cls(data["title"], data["text"], data["facts"], data["table"], shares=data.get("shares", {}))


def _share(value: float) -> float:
    if not 0 <= value <= 1:
        raise ValueError("The shares of a Section must be between 0 and 1.")
    return round(float(value), 4)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return number(value)
    text = without_secrets(str(value))
    if type(value) is int:
        text = f"{value:,}"
    if len(text) > LONGEST_CELL:
        return f"{text[: LONGEST_CELL - 1]}…"
    return text
