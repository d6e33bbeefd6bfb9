"""The gradient norm, with the numbers that stand in for NaN read as NaN."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from mlflow_doctor.core.run import Run
from mlflow_doctor.core.series import Series, trailing

_MOST_GROUPS = 64
"""No optimizer that DeepSpeed wraps has more parameter groups than this."""
_ROUNDING = 5e-5
"""Some logs keep four decimals."""
_FEWEST_REPEATS = 3
"""A real norm may hit the same value twice by chance."""


def gradient_norms(run: Run) -> Series:
    """Return the gradient norms, with NaN in place of the numbers that stand in for it.

    DeepSpeed gives -1 for a norm that is not finite, and combines those of N groups into the square root of N.
    """
    norms = run.series("grad_norm")
    if not norms:
        return norms
    stands_in = norms.values == -1
    repeats = trailing(norms.values == norms.values[-1])
    if repeats >= _FEWEST_REPEATS and _stands_in_for_nan(run, norms.tail(repeats)):
        stands_in[-repeats:] = True
    if not stands_in.any():
        return norms
    return replace(norms, values=np.where(stands_in, np.nan, norms.values))


def _stands_in_for_nan(run: Run, repeated: Series) -> bool:
    value = float(repeated.values[0])
    if not 1 <= value <= math.sqrt(_MOST_GROUPS):
        return False
    groups = round(value**2)
    if abs(math.sqrt(groups) - value) > _ROUNDING:
        return False
    # A whole number may be the limit of clipping, so it counts only beside the loss of 0 that the Trainer logs for NaN.
    return not value.is_integer() or run.series("loss").at(repeated.steps[-1]) == 0
