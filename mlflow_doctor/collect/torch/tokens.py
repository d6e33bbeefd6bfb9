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
"""The share of targets that must match a shift. Offset 0 takes all, since a denoiser's targets mostly match there."""


@dataclass(frozen=True)
class Padding:
    """The positions of a batch that hold padding."""

    where: Bools
    token: int | None = None
    is_left: bool = False


@dataclass(frozen=True)
class Alignment:
    """Token ids with their targets. Both arrays have a row for each sequence, and one shape."""

    ids: Ints
    targets: Ints
    offset: int | None
    """The target at each position is the input this many positions later."""


def are_tokens(ids: Ints) -> bool:
    """Return whether these are tokens, and neither positions, which count up, nor segments, which hardly change."""
    steps = np.diff(ids, axis=1)
    changes = np.count_nonzero(steps)
    return bool(changes > 2 * len(ids) and np.count_nonzero(steps == 1) < 0.8 * changes)


def find_padding(ids: Ints, mask: Bools | None, declared: Collection[int]) -> Padding:
    """Return the padding. With no mask, that is a run of one token at an end of the rows, less its first token."""
    if mask is not None and mask.shape == ids.shape and not mask.all():
        return Padding(~mask, _commonest(ids[~mask]), is_left=bool(mask[:, -1].all()))
    right = _padding_on_the_right(ids, declared)
    left = _padding_on_the_right(ids[:, ::-1], declared)
    if left.where.sum() > right.where.sum():
        return Padding(left.where[:, ::-1], left.token, is_left=True)
    return right


def _padding_on_the_right(ids: Ints, declared: Collection[int]) -> Padding:
    none = Padding(np.zeros(ids.shape, bool))
    ends_in_a_run = ids[:, -1] == ids[:, -2]
    token = _commonest(ids[ends_in_a_run, -1])
    if token is None:
        return none
    run = np.logical_and.accumulate(ids[:, ::-1] == token, axis=1)[:, ::-1]
    # A token that is not declared as padding must occur nowhere else, unlike a black pixel or a silence.
    looks_like_padding = len(set(run.sum(1))) > 1 and not (ids[~run] == token).any()
    if token not in declared and not looks_like_padding:
        return none
    # The run's first token may be the end token.
    where = run & np.pad(run[:, :-1], ((0, 0), (1, 0)))
    return Padding(where, token)


def align(ids: Ints, targets: Ints) -> Alignment | None:
    """Line flat targets up with the ids. Return None if they have no entry for each position."""
    layouts = list(_layouts(ids, targets))
    for offset in _OFFSETS:
        for rows, labels in layouts:
            if _is_shifted_by(offset, rows, labels):
                return Alignment(rows, labels, offset)
    if targets.size != ids.size:
        return None
    return Alignment(*layouts[0], offset=None)


def _is_shifted_by(offset: int, ids: Ints, targets: Ints) -> bool:
    length = ids.shape[1] - offset
    own = targets[:, :length]
    following = np.roll(targets, -1, axis=1)[:, : own.shape[1]]
    # A run of padding matches any offset, and a row's last label may lie beyond its input.
    is_telling = (own != IGNORED) & (following != IGNORED) & (own != following)
    if is_telling.sum() < _FEWEST_LABELS:
        return False
    matching = (ids[:, offset:] == own)[is_telling].mean()
    if not offset:
        return bool(matching == 1)
    return bool(matching >= _MATCHING)


def _layouts(ids: Ints, targets: Ints) -> Iterator[tuple[Ints, Ints]]:
    """Yield each way to lay out both. The batch may come first or second, and the last position may be cut off."""
    first, second = ids.shape
    if targets.size == ids.size:
        yield ids, targets.reshape(ids.shape)
        yield ids.T, targets.reshape(ids.shape).T
    if targets.size == first * (second - 1):
        yield ids, _with_last(targets.reshape(first, second - 1))
    if targets.size == (first - 1) * second:
        yield ids.T, _with_last(targets.reshape(first - 1, second).T)


def shifted(labels: Ints) -> Ints:
    """Return the targets that a Hugging Face causal model makes of its labels."""
    return _with_last(labels[:, 1:])


def _with_last(targets: Ints) -> Ints:
    return np.pad(targets, ((0, 0), (0, 1)), constant_values=IGNORED)


def _commonest(tokens: Ints) -> int | None:
    if not len(tokens):
        return None
    values, counts = np.unique(tokens, return_counts=True)
    return int(values[counts.argmax()])
