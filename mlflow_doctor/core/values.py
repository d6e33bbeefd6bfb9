"""Turns what people log (numbers, NumPy scalars, tensors) into plain numbers."""

import math
from decimal import Decimal
from numbers import Real
from typing import Any


def as_number(name: str, value: Any) -> float:
    """Return a logged value as a float, or raise TypeError with advice."""
    plain = value
    if hasattr(value, "shape") and not isinstance(value, Real):
        if math.prod(value.shape) != 1:
            raise TypeError(f"{name} must be one number, but has shape {tuple(value.shape)}. Log its mean instead.")
        # `item` does not warn about a tensor that requires gradients, as `float` does.
        if hasattr(value, "item"):
            plain = value.item()
        else:
            plain = float(value)
    if not isinstance(plain, Real | Decimal):
        raise TypeError(f"{name} must be a number, a tensor of one element or None, not {type(plain).__name__}.")
    return float(plain)


def as_step(step: object) -> int:
    try:
        value = as_number("step", step)
    except TypeError:
        value = math.nan
    if not value.is_integer() or abs(value) >= 2**63:
        raise TypeError(f"step must be a whole number, not {step!r}.")
    return int(value)
