"""What is kept of every metric, whether or not a rule asks for its points."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from mlflow_doctor.core.series import Floats, Ints


@dataclass(slots=True)
class Summary:
    """A metric in a few numbers. `min`, `max` and `mean` are over the finite values, `count` and `last` over all."""

    role: str | None = None
    count: int = 0
    min: float = math.nan
    max: float = math.nan
    mean: float = math.nan
    last: float = math.nan
    non_finite: int = 0
    first_non_finite_step: int | None = None
    only_last: bool = False
    """The history was not read from the store, since no rule asks for it, so nothing but `last` is known."""

    def add(self, step: int, value: float) -> None:
        self.count += 1
        self.last = value
        if math.isfinite(value):
            self._merge(1, value, value, value)
        else:
            self._note_non_finite(1, step)

    def extend(self, steps: Ints, values: Floats) -> None:
        if not len(values):
            return
        self.count += len(values)
        self.last = float(values[-1])
        mask = np.isfinite(values)
        finite = values
        if not mask.all():
            finite = values[mask]
            self._note_non_finite(len(values) - len(finite), int(steps[mask.argmin()]))
        if len(finite):
            with np.errstate(all="ignore"):
                self._merge(len(finite), float(finite.min()), float(finite.max()), float(finite.mean()))

    def _merge(self, count: int, low: float, high: float, mean: float) -> None:
        total = self.count - self.non_finite
        if total == count:
            self.min = low
            self.max = high
            self.mean = mean
        else:
            self.min = min(self.min, low)
            self.max = max(self.max, high)
            self.mean += (mean - self.mean) * count / total

    def _note_non_finite(self, count: int, step: int) -> None:
        self.non_finite += count
        if self.first_non_finite_step is None:
            self.first_non_finite_step = step

    def to_dict(self) -> dict[str, Any]:
        if self.only_last:
            return dict.fromkeys(_FIELDS) | {"role": self.role, "last": self.last}
        return {name: getattr(self, name) for name in _FIELDS}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Summary:
        if data["count"] is None:
            return cls(data["role"], last=float(data["last"]), only_last=True)
        values = {name: data[name] for name in _FIELDS if name in data}
        for name in ("min", "max", "mean", "last"):
            values[name] = float(data[name])
        return cls(**values)


_FIELDS = tuple(field.name for field in fields(Summary) if field.name != "only_last")
