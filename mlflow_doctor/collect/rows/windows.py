"""Finds rows that are windows over one series, and overlap across the split."""

from __future__ import annotations

import numpy as np

from mlflow_doctor.collect.rows.sample import Sample, find, hashed, mixed, positions_among, rounded
from mlflow_doctor.core.evidence.rows import Windows

_RUN = 3
_MOST_MEASURED = 200
_SIEVE = np.uint64((1 << 20) - 1)


def find_windows(trained: Sample, given: Sample) -> Windows | None:
    if trained.cells.shape[1] <= _RUN:
        return None
    known = _runs(trained.cells)
    new = given.cells[positions_among(len(given), _MOST_MEASURED)]
    is_varied = (new[:, :-2] != new[:, 1:-1]) & (new[:, 1:-1] != new[:, 2:]) & (new[:, :-2] != new[:, 2:])
    is_varied &= ~np.isnan(new[:, :-2] + new[:, 1:-1] + new[:, 2:])
    share = _share_elsewhere(_runs(new), is_varied, known)
    if not share:
        return None
    backwards = _runs(new[:, ::-1])[:, ::-1]
    return Windows(rounded(share), rounded(_share_elsewhere(backwards, is_varied, known)))


def _runs(cells: np.ndarray) -> np.ndarray:
    """Return a hash of each three cells in a row."""
    bits = hashed(cells)
    return mixed(bits[:, :-2] + np.uint64(3) * bits[:, 1:-1] + np.uint64(7) * bits[:, 2:])


def _share_elsewhere(runs: np.ndarray, counts: np.ndarray, known: np.ndarray) -> float:
    """Return the share of the rows with runs that count, and that are known from both earlier and later columns.

    After a split by time, the windows that reach back into the training rows are all shifted one way.
    """
    # A sieve spares the sorting of all the known runs.
    sieve = np.zeros(int(_SIEVE) + 1, bool)
    sieve[(runs[counts] & _SIEVE).astype(np.intp)] = True
    rows, columns = np.nonzero(sieve[(known & _SIEVE).astype(np.intp)])
    if not len(rows):
        return 0.0
    found = find(runs, known[rows, columns])
    is_known = counts & (found >= 0)
    shift = columns[found] - np.arange(runs.shape[1])
    has_earlier = (is_known & (shift < 0)).any(axis=1)
    has_later = (is_known & (shift > 0)).any(axis=1)
    return float((has_earlier & has_later).mean())
