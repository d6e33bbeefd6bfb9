"""When a difference between two outputs is real, and how it is described."""

from __future__ import annotations

from mlflow_doctor.core.diagnosis import Evidence
from mlflow_doctor.core.evidence.experiments import Leak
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
    """Rounding has no gradient. Nor has a full expert, which drops only some tokens."""
    is_everywhere = leak.share >= _NEARLY_ALL and exceeds_rounding(leak.difference, leak.precision)
    return (leak.difference > SMALLEST and leak.gradient > _SMALLEST_GRADIENT) or is_everywhere


def by(difference: float) -> str:
    return f"by up to {number(_PERCENT * difference)}% of the output's typical size"


def where(leak: Leak) -> str:
    return f", first in {leak.module}" if leak.module else ""


def evidence(leak: Leak, what: str) -> list[Evidence]:
    return [Evidence(leak.module or "the model", f"{what} {by(leak.difference)}")]
