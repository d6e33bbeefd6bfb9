"""Finds each weight of one run in the other, though it may have been renamed or moved."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence

from mlflow_doctor.dry_run.trace.records import Weight

_KEYS: tuple[Callable[[Weight], Hashable], ...] = (
    lambda weight: (weight.name, weight.initial),
    lambda weight: weight.initial,
    lambda weight: (weight.name, weight.shape),
    lambda weight: weight.shape,
)
"""Ways to recognise a weight, the surest first."""


def pair_weights(baseline: Sequence[Weight], run: Sequence[Weight]) -> dict[int, int]:
    """Return the number in the run of each of the baseline's weights that has a twin. Equal ones pair in order."""
    pairs: dict[int, int] = {}
    for key_of in _KEYS:
        taken = set(pairs.values())
        free: defaultdict[Hashable, deque[int]] = defaultdict(deque)
        for number, weight in enumerate(run):
            if number not in taken:
                free[key_of(weight)].append(number)
        for number, weight in enumerate(baseline):
            if number not in pairs and free[key_of(weight)]:
                pairs[number] = free[key_of(weight)].popleft()
    return dict(sorted(pairs.items()))
