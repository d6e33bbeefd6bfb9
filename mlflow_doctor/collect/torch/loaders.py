"""Follows the passes over DataLoaders, and works out which of their batches each backward is for."""

from __future__ import annotations

import itertools
import sys
import weakref
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import torch

from mlflow_doctor.collect.loop.values import WeakTensor, is_a, leaves
from mlflow_doctor.collect.torch import compat
from mlflow_doctor.collect.torch.router import ROUTER
from mlflow_doctor.core.signals import dropper

FIRST_ROWS = 12
_MOST_DATASETS = 64
_MOST_PENDING = 256


class _Requests(dict[int, Any]):
    """The indices that an iterator's sampler gave, by the number of the batch. Workers are sent them early."""

    def __init__(self, iterator: object) -> None:
        self._iterator = weakref.ref(iterator, dropper(_requested, id(iterator)))


_requested: dict[int, _Requests] = {}
"""By the id of each living iterator."""


def note_indices(args: Any, kwargs: Any, indices: Any) -> None:
    iterator = args[0]
    if ROUTER.receivers and type(indices) in (list, int):
        if (waiting := _requested.get(id(iterator))) is None:
            waiting = _requests_of(iterator)
        if len(waiting) >= _MOST_PENDING:  # Another thread is reading this loader, so nobody takes them.
            waiting.clear()
        waiting[compat.batches_requested(iterator)] = indices


def _requests_of(iterator: Any) -> _Requests:
    if id(iterator) not in _requested:
        _requested[id(iterator)] = _Requests(iterator)
    return _requested[id(iterator)]


@dataclass(eq=False, slots=True)
class Batch:
    indices: list[Any] | None
    fields: dict[str, WeakTensor]
    """Its tensors, by their paths."""
    checksums: dict[str, int] | None = None
    """Of its fields, if it was sampled."""
    first_bad: tuple[str, int, int] | None = None
    """If it was searched when it was fetched: a field that is not finite, the first such row, and its rows."""

    def tensors(self) -> dict[str, Any]:
        return {path: tensor for path, reference in self.fields.items() if (tensor := reference()) is not None}


@dataclass(eq=False, slots=True)
class LoaderPass:
    """One iterator of a DataLoader."""

    iterator: weakref.ref[Any]
    dataset: int
    length: int | None
    workers: int
    lookahead: int
    """How many batches its reader holds back."""
    requested: dict[int, Any]
    taken: int = 0
    fed: int = 0
    """How many times a backward has followed a new batch of it."""
    refusals: int = 0
    """How many times in a row it has been asked for a batch after its last."""
    ended_after: int = 0
    """The batches that it had given when it last ran out."""
    is_counted: bool = False
    """It has been counted as an epoch."""
    first_rows: list[Any] = field(default_factory=list)
    """The indices that the pass began with."""
    latest: Batch | None = None
    pending: deque[Batch] = field(default_factory=lambda: deque(maxlen=_MOST_PENDING))
    """Its batches that no backward has been for yet."""

    def read_batch(self, iterator: Any, data: Any) -> tuple[Any, dict[str, WeakTensor]]:
        """The indices and the tensors of the batch that it has just returned."""
        indices = self.requested.pop(compat.batches_returned(iterator) - 1, None)
        if type(data) is list and len(data) == 2 and type(data[0]) is type(data[1]) is torch.Tensor:  # It is common.
            return indices, {"batch[0]": WeakTensor(data[0]), "batch[1]": WeakTensor(data[1])}
        found = leaves("batch", tuple(data[:17]) if type(data) is list else data)
        return indices, {path: WeakTensor(tensor) for path, tensor in found if is_a(tensor, torch.Tensor)}


class Loaders:
    def __init__(self) -> None:
        self.epochs: int | None = None
        self.fetching: LoaderPass | None = None
        """The pass that was last asked for a batch."""
        self.feeding: LoaderPass | None = None
        """The pass that the latest backward took its batch from."""
        self.in_use: list[Batch] = []
        """The batches behind the latest backward."""
        self._fresh: LoaderPass | None = None
        self._datasets: list[tuple[weakref.ref[Any], int]] = []
        self._numbers = itertools.count(1)
        self._passes: dict[int, LoaderPass] = {}
        """By the id of each living iterator."""

    def latest_checksums(self) -> dict[str, int] | None:
        return self.feeding.latest.checksums if self.feeding and self.feeding.latest else None

    def is_held_out(self, each: LoaderPass) -> bool:
        return self.feeding is not None and each.dataset != self.feeding.dataset

    def note_batch(self, each: LoaderPass, contents: tuple[Any, dict[str, WeakTensor]], with_gradients: bool) -> Batch:
        """`contents` is what `read_batch` returned."""
        self.fetching, (indices, fields) = each, contents
        indices = [indices] if type(indices) is int else indices if indices and type(indices[0]) is int else None
        each.latest = Batch(indices, fields)
        if each.taken < FIRST_ROWS and indices:
            each.first_rows = [*(each.first_rows if each.taken else ()), *indices[:FIRST_ROWS]]
        each.taken, each.refusals = each.taken + 1, 0
        each.pending.append(each.latest)
        self._fresh = each if with_gradients else None
        if each.taken == each.length:  # Lightning does not ask for more batches than there are.
            self._count_epoch(each)
        return each.latest

    def note_end(self, iterator: Any) -> None:
        each = self.fetching = self.pass_of(iterator)
        self._count_epoch(each)
        if not each.fed and each.taken > 1:
            self._fresh = None
        elif each.lookahead and each.pending:
            self._fresh = each
        each.ended_after = each.taken or each.ended_after
        each.taken, each.fed, each.is_counted, each.refusals = 0, 0, False, each.refusals + 1
        each.first_rows = []

    def _count_epoch(self, each: LoaderPass) -> None:
        if each.fed and not each.is_counted:
            self.epochs, each.is_counted = (self.epochs or 0) + 1, True

    def pass_of(self, iterator: Any) -> LoaderPass:
        if (each := self._passes.get(id(iterator))) is None:
            dataset, length = self._number(compat.dataset_of(iterator)), compat.batches_in_pass(iterator)
            workers, requested = (
                compat.workers_of(iterator),
                _requests_of(iterator) if compat.is_in_order(iterator) else {},
            )
            reference = weakref.ref(iterator, dropper(self._passes, id(iterator)))
            each = LoaderPass(reference, dataset, length, workers, _lookahead(), requested)
            self._passes[id(iterator)] = each
            if self.feeding is not None and self.feeding.dataset == dataset and self.feeding.length is None:
                self._count_epoch(self.feeding if self.feeding.fed > 1 else each)
        return each

    def _number(self, dataset: Any) -> int:
        """This is not its `id`, which the validation set may inherit from a training set that has been freed."""
        if not type(dataset).__weakrefoffset__:  # A list cannot be referred to weakly.
            return id(dataset)
        self._datasets = [(each, number) for each, number in self._datasets[-_MOST_DATASETS:] if each() is not None]
        number = next((number for each, number in self._datasets if each() is dataset), None)
        if number is None:
            self._datasets.append((weakref.ref(dataset), number := next(self._numbers)))
        return number

    def note_backward(self, backwards_left: int) -> None:
        """`backwards_left` counts this one too. The Trainer fetches all of a step's batches before the first."""
        fresh, self._fresh = self._fresh, None
        if fresh is not None:
            fresh.fed += not fresh.refusals
            self.feeding, self.epochs = fresh, self.epochs or 0
        if (each := self.feeding) is not None:
            ready = len(each.pending) - (0 if each.refusals else each.lookahead)
            if ready > 1 and ready > backwards_left:
                self.in_use = [each.pending.popleft() for _ in range(ready)]
            elif ready > 0:
                self.in_use = [each.pending.popleft()]


def _lookahead() -> int:
    """Accelerate's loaders fetch the next batch before they hand over the current one."""
    frame = sys._getframe().f_back
    while frame is not None and frame.f_globals.get("__name__") != "accelerate.data_loader":
        frame = frame.f_back
    return int(frame is not None)
