"""What the data rules share."""

from collections.abc import Sequence

from mlflow_doctor.core.text import listed

BY_CHANCE = "The inputs take few values, so these may be different examples that look the same."
NO_CLASSES = "no column of class labels was found; name one with --label-column, or with `targets` in MLflow"
_SMALLEST_SHARE = 0.001
"""A smaller share would be shown as 0.0%."""


def percent(count: int, total: int) -> str:
    """Return a share as in "2.5%", or as "under 0.1%"."""
    if count < total * _SMALLEST_SHARE:
        return "under 0.1%"
    return f"{count / total:.1%}"


def rows(names: Sequence[str]) -> str:
    """Return the names of rows as in "row 3" or "rows 3 and 7"."""
    noun = "row" if len(names) == 1 else "rows"
    return f"{noun} {listed(names)}"


def groups(examples: Sequence[Sequence[str]]) -> str:
    """Return groups of rows as in "rows 3 and 7; rows 4 and 9"."""
    return "; ".join(map(rows, examples))
