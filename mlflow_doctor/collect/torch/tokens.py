"""Finds the padding in a batch of token ids, and how the loss's targets line up with them."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mlflow_doctor.core.series import Ints

Bools = NDArray[np.bool_]
IGNORED = -1
"""Takes the place of the loss's `ignore_index` in targets."""
_OFFSETS = (1, 2, 0)
_FEWEST_LABELS = 8
_MATCHING = 0.97
"""Of the targets of a shift. Those of a model that mends its input are mostly that input, so offset 0 takes all."""


@dataclass(frozen=True)
class Padding:
    where: Bools
    token: int | None = None
    is_left: bool = False


@dataclass(frozen=True)
class Alignment:
    """Both arrays have a row for each sequence, and one shape."""

    ids: Ints
    targets: Ints
    offset: int | None
    """The target at each position is the input this many positions later."""


def are_tokens(ids: Ints) -> bool:
    """Positions count up, and segment numbers hardly change."""
    steps = np.diff(ids, axis=1)
    changes = np.count_nonzero(steps)
    return bool(changes > 2 * len(ids) and np.count_nonzero(steps == 1) < 0.8 * changes)


def find_padding(ids: Ints, mask: Bools | None, declared: Collection[int]) -> Padding:
    """With no mask, padding is a run of one token at an end of the rows. Its first token may be the end token."""
    if mask is not None and mask.shape == ids.shape and not mask.all():
        return Padding(~mask, _commonest(ids[~mask]), bool(mask[:, -1].all()))
    found = Padding(np.zeros(ids.shape, bool))
    for direction in (1, -1):
        rows = ids[:, ::direction]
        if (token := _commonest(rows[rows[:, -1] == rows[:, -2], -1])) is None:
            continue
        run = np.logical_and.accumulate(rows[:, ::-1] == token, axis=1)[:, ::-1]
        # A token that is not declared as padding must occur nowhere else, unlike a black pixel or a silence.
        is_padding = token in declared or (len(set(run.sum(1))) > 1 and not (rows[~run] == token).any())
        where = run & np.pad(run[:, :-1], ((0, 0), (1, 0)))
        if is_padding and where.sum() > found.where.sum():
            found = Padding(where[:, ::direction], token, direction < 0)
    return found


def align(ids: Ints, targets: Ints) -> Alignment | None:
    """`targets` is flat. None if it has no entry for each position."""
    layouts = list(_layouts(ids, targets))
    for offset in _OFFSETS:
        for rows, expected in layouts:
            later, own = rows[:, offset:], expected[:, : rows.shape[1] - offset]
            # A run of padding matches any offset, and a row's last label may lie beyond its input.
            following = np.roll(expected, -1, axis=1)[:, : own.shape[1]]
            is_telling = (own != IGNORED) & (following != IGNORED) & (own != following)
            if is_telling.sum() >= _FEWEST_LABELS and (later == own)[is_telling].mean() >= (_MATCHING if offset else 1):
                return Alignment(rows, expected, offset)
    return Alignment(*layouts[0], None) if targets.size == ids.size else None


def _layouts(ids: Ints, targets: Ints) -> Iterator[tuple[Ints, Ints]]:
    """The batch may come first or second, and the last position may have been cut off."""
    first, second = ids.shape
    if targets.size == ids.size:
        yield from ((ids, targets.reshape(ids.shape)), (ids.T, targets.reshape(ids.shape).T))
    if targets.size == first * (second - 1):
        yield ids, _with_last(targets.reshape(first, second - 1))
    if targets.size == (first - 1) * second:
        yield ids.T, _with_last(targets.reshape(first - 1, second).T)


def shifted(labels: Ints) -> Ints:
    """The targets that a Hugging Face causal model makes of its labels."""
    return _with_last(labels[:, 1:])


def _with_last(targets: Ints) -> Ints:
    return np.pad(targets, ((0, 0), (0, 1)), constant_values=IGNORED)


def _commonest(tokens: Ints) -> int | None:
    if not len(tokens):
        return None
    values, counts = np.unique(tokens, return_counts=True)
    return int(values[counts.argmax()])
