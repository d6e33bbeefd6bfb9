"""When a difference between two outputs is real, and how it is described."""

from __future__ import annotations

from collections.abc import Iterable

from mlflow_doctor.core.diagnosis import Evidence
from mlflow_doctor.core.errors import Inconclusive
from mlflow_doctor.core.evidence.experiments import Leak, Place
from mlflow_doctor.core.text import number

SMALLEST = 1e-5
"""Rounding in float32 stays below this share of an output's size."""
_SMALLEST_GRADIENT = 1e-4
"""A real dependence has a gradient of at least this share of the largest."""
_NEARLY_ALL = 0.9
"""A difference in this share of the outputs is not that of a few dropped tokens."""
_ROUNDINGS = 10
"""Rounding errors add up to at most this many times the dtype's precision."""
_PERCENT = 100
"""A share is shown as a percentage."""


def exceeds_rounding(difference: float, precision: float) -> bool:
    return difference > _ROUNDINGS * max(SMALLEST, precision)


def is_real(leak: Leak) -> bool:
    """Whether the outputs depend on the change. Rounding has no gradient, nor has an expert that drops some tokens."""
    is_everywhere = leak.share >= _NEARLY_ALL and exceeds_rounding(leak.difference, leak.precision)
    has_gradient = leak.difference > SMALLEST and (leak.gradient or 0.0) > _SMALLEST_GRADIENT
    return has_gradient or is_everywhere


def require_decided(leaks: Iterable[Leak]) -> None:
    """Raise if some outputs changed, and it is not known whether they have a gradient to the change."""
    for leak in leaks:
        if leak.gradient is None and exceeds_rounding(leak.difference, leak.precision):
            raise Inconclusive("some outputs changed, and no gradient could be computed to tell why")


def by(difference: float) -> str:
    return f"by up to {number(_PERCENT * difference)}% of the output's typical size"


def where(place: Place) -> str:
    if not place.module:
        return ""
    return f", first in {place.module}"


def operation_at(operation: str, place: Place) -> str:
    """Return the operation with its line in a library, if it has one. The user's line is the finding's location."""
    if not place.library_line:
        return operation
    return f"{operation} at {place.library_line}"


def evidence(leak: Leak, what: str) -> list[Evidence]:
    return [Evidence(operation_at(leak.operation, leak.place) or "the model", f"{what} {by(leak.difference)}")]
