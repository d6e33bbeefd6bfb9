"""The passes over DataLoaders, and their batches."""

from __future__ import annotations

import weakref
from collections import deque
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor
from torch.utils.data import Subset

from mlflow_doctor.collect.loop.values import WeakTensor, is_a
from mlflow_doctor.collect.torch import compat
from mlflow_doctor.collect.torch.tensors import BATCH_ELEMENTS, checksum, readable, sample

FIRST_ROWS = 12
MOST_PENDING = 256
_MOST_FIELDS = 8
_INDEX_TYPES = (list, tuple, range, np.ndarray, Tensor)
"""Indexing these runs none of the user's code."""


def is_subset(dataset: object) -> bool:
    """Return whether it is a `Subset` that looks its rows up as torch's own does."""
    return is_a(dataset, Subset) and getattr(type(dataset), "__getitem__", None) is Subset.__getitem__


@dataclass(eq=False)
class Batch:
    """One batch of a DataLoader. Its tensors are referred to weakly, so they may be gone."""

    indices: list[int] | None
    """Those of its rows, as the sampler gave them, or None for an iterable dataset."""
    fields: dict[str, WeakTensor]
    """Its tensors, by paths such as `batch[0]` and `batch.labels`."""
    checksums: dict[str, int] | None = None
    """Those of its fields, if it was sampled."""
    sizes: frozenset[int] = frozenset()
    """The numbers of elements in those fields."""
    subset: weakref.ref[Subset] | None = None
    """The loader's dataset, if that is a part of another."""

    def dataset_rows(self) -> list[int] | None:
        """Return the numbers of its rows in the whole dataset, behind any `Subset`, or None if they are not known."""
        if self.subset is None or self.indices is None:
            return self.indices
        rows = self.indices
        dataset = self.subset()
        if dataset is None:
            return None
        while is_subset(dataset):
            chosen = vars(dataset)["indices"]
            if type(chosen) not in _INDEX_TYPES:
                return None
            rows = [int(chosen[row]) for row in rows]
            dataset = vars(dataset)["dataset"]
        return rows

    def tensors(self) -> dict[str, Tensor]:
        """Return those of its tensors that are still alive."""
        tensors = {path: reference() for path, reference in self.fields.items()}
        return {path: tensor for path, tensor in tensors.items() if tensor is not None}

    def readable_fields(self) -> dict[str, Tensor]:
        """Return the first few of its tensors that can be read."""
        fields = [(path, tensor) for path, tensor in self.tensors().items() if readable(tensor) is tensor]
        return dict(fields[:_MOST_FIELDS])

    def take_checksums(self) -> None:
        fields = self.readable_fields()
        rows = sample(list(fields.values()), BATCH_ELEMENTS)
        self.checksums = {path: checksum(row) for path, row in zip(fields, rows, strict=True)}
        self.sizes = frozenset(tensor.numel() for tensor in fields.values())


@dataclass(eq=False, slots=True)
class LoaderPass:
    """One iterator of a DataLoader."""

    iterator: weakref.ref[compat.LoaderIterator]
    dataset: int
    """A number that stands for its dataset."""
    length: int | None
    workers: int
    lookahead: int
    """How many batches its reader holds back."""
    subset: weakref.ref[Subset] | None = None
    dropped: int = 0
    """The rows that `drop_last` leaves out of it, if that is known."""
    creation_line: str = ""
    """The user's line that created its DataLoader."""
    taken: int = 0
    fed: int = 0
    """How many times a backward has followed a new batch of it."""
    refusals: int = 0
    """How many times in a row it has been asked for a batch after its last."""
    ended_after: int = 0
    """The batches that it had given when it last ran out."""
    is_counted: bool = False
    """Whether it has been counted as an epoch."""
    first_rows: list[int] = field(default_factory=list)
    """The indices that the pass began with, up to `FIRST_ROWS` of them."""
    latest: Batch | None = None
    pending: deque[Batch] = field(default_factory=lambda: deque(maxlen=MOST_PENDING))
    """Its batches that no backward has been for yet."""

    def sampler(self) -> object:
        """Return the sampler of single rows, or None if the iterator is gone."""
        iterator = self.iterator()
        if iterator is None:
            return None
        return compat.sampler_of(iterator)

    def latest_checksums(self) -> dict[str, int] | None:
        if self.latest is None:
            return None
        return self.latest.checksums
