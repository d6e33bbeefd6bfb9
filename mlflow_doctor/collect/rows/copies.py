"""Counts the rows of one sample that are also in another."""

from __future__ import annotations

import math

import numpy as np

from mlflow_doctor.collect.rows.sample import Sample, find, positions_among, rounded
from mlflow_doctor.core.evidence.rows import Copies

_EXAMPLES = 3
_MOST_WEIGHED = 500
_UNLIKELY = 0.01
"""A row is unlikely if independent columns would put fewer copies of it than this among the training rows."""


def count_copies(trained: Sample, given: Sample) -> Copies:
    twins = find(given.hashes, trained.hashes)
    equal = np.flatnonzero(twins >= 0)
    found = Copies(compared=len(given), equal=len(equal), coverage=rounded(trained.coverage))
    if not len(equal):
        return found
    # Rows that are all alike were not really read. The same inputs with other labels are a second measurement.
    found.is_training_set = given.has_same_rows(trained) and bool((given.hashes != given.hashes[0]).any())
    weighed = equal[positions_among(len(equal), _MOST_WEIGHED)]
    is_unlikely = _log_chances(trained, twins[weighed]) + math.log(trained.rows) < math.log(_UNLIKELY)
    found.unlikely = rounded(is_unlikely.mean())
    if given.labels is not None and trained.labels is not None:
        found.is_training_set = found.is_training_set and np.array_equal(given.labels, trained.labels)
        found.same_label = rounded((given.labels[equal] == trained.labels[twins[equal]]).mean())
    found.examples = [(int(given.positions[row]), int(trained.positions[twins[row]])) for row in equal[:_EXAMPLES]]
    return found


def _log_chances(sample: Sample, rows: np.ndarray) -> np.ndarray:
    """Return how likely each of these rows is, from how often each of its cells occurs in its column."""
    if sample.log_chances is not None:
        return sample.log_chances[rows]
    total = np.zeros(len(rows))
    for column, cells in zip(sample.sorted_columns, sample.cells[rows].T, strict=True):
        occurrences = np.searchsorted(column, cells, "right") - np.searchsorted(column, cells, "left")
        total += np.log(np.maximum(occurrences, 1) / len(column))
    return total
