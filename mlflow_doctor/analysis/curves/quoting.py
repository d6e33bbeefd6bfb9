"""The two ways in which a finding quotes a curve: a point that can be looked up, or a level that says what it is.

Rules judge medians, which are nowhere in the user's data. Shown bare, they would pass for logged values.
"""

from __future__ import annotations

from mlflow_doctor.core.series import Series
from mlflow_doctor.core.text import number


def point(series: Series, position: int) -> str:
    """Return one point of a curve, as in "2.31 at step 40"."""
    value = number(series.values[position])
    if series.own_steps is not None:
        return f"{value} at optimizer step {series.own_steps[position]}"
    return f"{value} at step {series.steps[position]}"


def peak(series: Series) -> str:
    """Return the highest point of a curve."""
    return point(series, int(series.values.argmax()))


def median_of(value: float | str) -> str:
    """Return a level, as in "a median of 0.376". It may be given as text, with its unit."""
    if isinstance(value, str):
        return f"a median of {value}"
    return f"a median of {number(value)}"
