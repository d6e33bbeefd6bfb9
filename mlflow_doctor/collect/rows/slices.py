"""Follows a table that is evaluated a slice at a time, to tell whether the slices reach its end."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mlflow_doctor.core.evidence.rows import EvaluationPass


class Slice(NamedTuple):
    """Where some rows lie in the table whose memory they share."""

    table: tuple[int, int]
    """The address and the size of that memory."""
    start: int
    stop: int
    rows: int
    """Those of the whole table."""


class SlicedPass:
    """Slices of one table, each of which begins where the one before it has ended."""

    def __init__(self, first: Slice, location: str, step: int | None = None) -> None:
        self._table = first.table
        self._start = first.start
        size = first.stop - first.start
        self.found = EvaluationPass(
            location=location,
            through="slices",
            total=first.rows - first.start,
            rows=size,
            batches=1,
            batch_size=size,
            step=step,
        )

    def add(self, part: Slice) -> bool:
        """Count a slice, and return whether it belongs to this pass. Rows that come again are counted once."""
        reached = self._start + self.found.rows
        if part.table != self._table or not self._start <= part.start <= reached:
            return False
        if part.stop > reached:
            self.found.rows = part.stop - self._start
            self.found.batches += 1
        return True


def slice_of(view: np.ndarray) -> Slice | None:
    """Return where an array's rows lie in the array that owns them, or None if that cannot be told."""
    owner = view
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    if not view.ndim or view.strides[0] <= 0 or not owner.flags.forc:
        return None
    stride = view.strides[0]
    # A frame keeps its columns one after another, so the rows need not run along the owner's first axis.
    lengths = [length for length, each in zip(owner.shape, owner.strides, strict=True) if each == stride]
    rows = max(lengths, default=owner.nbytes // stride)
    if not rows:
        return None
    start = (view.ctypes.data - owner.ctypes.data) // stride % rows
    return Slice((owner.ctypes.data, owner.nbytes), start, start + len(view), rows)
