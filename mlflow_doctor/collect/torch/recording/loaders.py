"""Follows the passes over DataLoaders, and works out which of their batches each backward is for."""

from __future__ import annotations

import itertools
import weakref
from typing import Any

from torch import Tensor
from torch.utils.data import Dataset

from mlflow_doctor.collect.loop.location import calling_modules
from mlflow_doctor.collect.loop.values import WeakTensor, is_a, items, leaves, newest
from mlflow_doctor.collect.torch import compat
from mlflow_doctor.collect.torch.compat import LoaderIterator
from mlflow_doctor.collect.torch.records.batches import FIRST_ROWS, MOST_PENDING, Batch, LoaderPass, is_subset
from mlflow_doctor.core.signals import dropper

_MOST_DATASETS = 64
_MOST_STARTS = 16


class _Drawn(dict[int, list[int]]):
    """The indices that an iterator's sampler has given, by the number of the batch. Workers are sent them early."""

    def __init__(self, iterator: weakref.ref[LoaderIterator]) -> None:
        self._iterator = iterator


class Loaders:
    """The passes that a run has seen, and which of them feeds training."""

    def __init__(self) -> None:
        self.epochs: int | None = None
        self.fetching: LoaderPass | None = None
        """The pass that was last asked for a batch."""
        self.feeding: LoaderPass | None = None
        """The pass that the latest backward took its batch from."""
        self.in_use: list[Batch] = []
        """The batches behind the latest backward."""
        self._fresh: LoaderPass | None = None
        """The pass that has given a batch, with gradients on, since the latest backward."""
        self._datasets: list[tuple[weakref.ref[Dataset], int]] = []
        self._numbers = itertools.count(1)
        self._passes: dict[int, LoaderPass] = {}
        self._drawn: dict[int, _Drawn] = {}
        """Both are by the id of each living iterator."""
        self._creation_lines: dict[int, str] = {}
        """Those of the loaders whose iterators have yet to give a batch, by the id of each iterator."""

    def is_held_out(self, source: LoaderPass) -> bool:
        return self.feeding is not None and source.dataset != self.feeding.dataset

    def note_start(self, iterator: object, creation_line: str) -> None:
        """Have a new pass begin. A loader with persistent workers gives the same iterator each time."""
        self._passes.pop(id(iterator), None)
        self._creation_lines = newest({**self._creation_lines, id(iterator): creation_line}, _MOST_STARTS)

    def note_indices(self, iterator: LoaderIterator, indices: Any) -> None:
        """Keep what the sampler has given, until the batch that is made of it arrives."""
        if type(indices) is int:
            indices = [indices]
        are_numbers = type(indices) is list and bool(indices) and type(indices[0]) is int
        if not are_numbers or not compat.is_in_order(iterator):
            return
        key = id(iterator)
        if key not in self._drawn:
            self._drawn[key] = _Drawn(weakref.ref(iterator, dropper(self._drawn, key)))
        drawn = self._drawn[key]
        if len(drawn) >= MOST_PENDING:  # Another thread is reading this loader, so nobody takes them.
            drawn.clear()
        drawn[compat.batches_requested(iterator)] = indices

    def note_batch(self, iterator: LoaderIterator, data: object, with_gradients: bool) -> tuple[LoaderPass, Batch]:
        source = self._pass_of(iterator)
        batch = Batch(self._indices_returned(iterator), _fields_of(data), subset=source.subset)
        if batch.indices and len(source.first_rows) < FIRST_ROWS and source.taken < FIRST_ROWS:
            source.first_rows = (source.first_rows + batch.indices[:FIRST_ROWS])[:FIRST_ROWS]
        source.latest = batch
        source.pending.append(batch)
        source.taken += 1
        source.refusals = 0
        self.fetching = source
        self._fresh = None
        if with_gradients:
            self._fresh = source
        if source.taken == source.length:  # Lightning does not ask for more batches than there are.
            self._count_epoch(source)
        return source, batch

    def note_end(self, iterator: LoaderIterator) -> None:
        source = self._pass_of(iterator)
        self.fetching = source
        self._count_epoch(source)
        if not source.fed and source.taken > 1:
            self._fresh = None
        elif source.lookahead and source.pending:
            self._fresh = source
        source.ended_after = source.taken or source.ended_after
        source.taken = 0
        source.fed = 0
        source.is_counted = False
        source.refusals += 1
        source.first_rows = []

    def note_backward(self, backwards_left: int) -> None:
        """Work out its batches. `backwards_left` is what remains of the step, with this one."""
        if self._fresh is not None:
            self.feeding = self._fresh
            self._fresh = None
            self.epochs = self.epochs or 0
            if not self.feeding.refusals:
                self.feeding.fed += 1
        source = self.feeding
        if source is None:
            return
        ready = len(source.pending)
        if not source.refusals:
            ready -= source.lookahead
        # The Trainer fetches all of a step's batches before the first backward, and then uses them one at a time.
        if ready > max(1, backwards_left):
            self.in_use = [source.pending.popleft() for _ in range(ready)]
        elif ready > 0:
            self.in_use = [source.pending.popleft()]

    def _indices_returned(self, iterator: LoaderIterator) -> list[int] | None:
        drawn = self._drawn.get(id(iterator))
        if drawn is None:
            return None
        return drawn.pop(compat.batches_returned(iterator) - 1, None)

    def _count_epoch(self, source: LoaderPass) -> None:
        if source.fed and not source.is_counted:
            self.epochs = (self.epochs or 0) + 1
            source.is_counted = True

    def _pass_of(self, iterator: LoaderIterator) -> LoaderPass:
        key = id(iterator)
        if key in self._passes:
            return self._passes[key]
        source = LoaderPass(
            iterator=weakref.ref(iterator, dropper(self._passes, key)),
            dataset=self._number_of(compat.dataset_of(iterator)),
            length=compat.batches_in_pass(iterator),
            dropped=compat.rows_dropped(iterator),
            workers=compat.workers_of(iterator),
            creation_line=self._creation_lines.pop(key, ""),
            # Accelerate's loaders fetch the next batch before they hand over the current one.
            lookahead=int("accelerate.data_loader" in calling_modules()),
        )
        if is_subset(compat.dataset_of(iterator)):
            source.subset = weakref.ref(compat.dataset_of(iterator))
        self._passes[key] = source
        # A pass of unknown length may have been left at its last batch, with no request for another.
        earlier = self.feeding
        if earlier is not None and earlier.dataset == source.dataset and earlier.length is None and earlier.fed > 1:
            self._count_epoch(earlier)
        return source

    def _number_of(self, dataset: Dataset) -> int:
        """Return a number for it. Its `id` may be inherited from a training set that has been freed."""
        if not type(dataset).__weakrefoffset__:  # A list cannot be referred to weakly.
            return id(dataset)
        self._datasets = [pair for pair in self._datasets[-_MOST_DATASETS:] if pair[0]() is not None]
        for reference, number in self._datasets:
            if reference() is dataset:
                return number
        number = next(self._numbers)
        self._datasets.append((weakref.ref(dataset), number))
        return number


def _fields_of(data: Any) -> dict[str, WeakTensor]:
    """Return a batch's tensors by their paths."""
    if type(data) is list:
        if len(data) == 2 and type(data[0]) is type(data[1]) is Tensor:  # This is common enough to be made quick.
            return {"batch[0]": WeakTensor(data[0]), "batch[1]": WeakTensor(data[1])}
        data = tuple(items(data) or ())
    return {path: WeakTensor(value) for path, value in leaves("batch", data) if is_a(value, Tensor)}
