"""Finds the places in a tensor that belong to some samples or positions, for each way in which it may be laid out."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Watch = Callable[[Sequence[int]], list[Tensor]]
"""Given a tensor's shape, returns the places that must not change: a mask for each layout, which broadcasts to it."""


def by_row(watched: Tensor) -> Watch:
    """Watch some samples. `watched` has one entry for each sample."""
    count = len(watched)

    def watch(shape: Sequence[int]) -> list[Tensor]:
        holding = [dimension for dimension, size in enumerate(shape[:2]) if size == count]
        masks = [along(watched, [dimension], shape) for dimension in holding]
        if len(holding) == 2:  # It may be a matrix of pairs.
            masks.append(masks[0] & masks[1])
        if shape[0] > count and shape[0] % count == 0:  # Each sample may have several rows.
            rows = shape[0] // count
            masks += [along(watched.repeat_interleave(rows), [0], shape), along(watched.repeat(rows), [0], shape)]
        return masks

    return watch


def by_position(watched: Tensor) -> Watch:
    """Watch some positions. `watched` has a row for each sequence. A model may drop the last position."""

    def watch(shape: Sequence[int]) -> list[Tensor]:
        return [mask for rows in (watched, watched[:, :-1]) for mask in _position_masks(rows, shape)]

    return watch


def _position_masks(watched: Tensor, shape: Sequence[int]) -> list[Tensor]:
    sequences, length = watched.shape
    masks = []
    if shape[0] == watched.numel():
        masks += [along(watched.flatten(), [0], shape), along(watched.T.flatten(), [0], shape)]
    for batch in [dimension for dimension, size in enumerate(shape[:2]) if size == sequences]:
        timelines = [dimension for dimension, size in enumerate(shape) if size == length and dimension != batch]
        singles = [along(watched, [batch, time], shape) for time in timelines]
        # Attention's scores have two dimensions of positions.
        pairs = [first & second for first, second in itertools.combinations(singles, 2)]
        masks += singles + pairs
    return masks


def along(mask: Tensor, dimensions: Sequence[int], shape: Sequence[int]) -> Tensor:
    """Return the mask with its dimensions at those places among the shape's."""
    widened = mask.reshape(*mask.shape, *[1] * (len(shape) - mask.dim()))
    return torch.movedim(widened, tuple(range(mask.dim())), tuple(dimensions))
