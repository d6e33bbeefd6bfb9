"""Follows the script's DataLoaders, and can cut their epochs short so that the script gets to what comes after one."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mlflow_doctor.collect.torch import compat


@dataclass
class Epoch:
    """One pass over a DataLoader."""

    batches: int = 0
    has_fed_backward: bool = False
    has_fed_step: bool = False


class Epochs:
    """Follows the DataLoaders. Tell it of each backward pass and step, which it takes to come from the last batch."""

    def __init__(self, while_fetching: Callable[[], contextlib.AbstractContextManager[object]]) -> None:
        self.last_batch: object = None
        self.current: Epoch | None = None
        """The epoch that gave the last batch."""
        self.is_cutting = False
        """Whether an epoch ends as soon as an optimizer has stepped on it."""
        self.most_other_batches: int | None = None
        """While cutting, an epoch that feeds no training ends after this many batches."""
        self._while_fetching = while_fetching
        self._epochs: weakref.WeakKeyDictionary[Any, Epoch] = weakref.WeakKeyDictionary()

    def install(self) -> None:
        iterator = compat.LoaderIterator
        fetch = iterator.__next__

        @functools.wraps(fetch)
        def next_batch(batches: Any) -> Any:
            if batches not in self._epochs or not batches._num_yielded:  # Persistent workers keep their iterator.
                self._epochs[batches] = Epoch()
            epoch = self._epochs[batches]
            if self._is_cut(epoch):
                raise StopIteration
            with self._while_fetching():
                self.last_batch = fetch(batches)
            epoch.batches += 1
            self.current = epoch
            return self.last_batch

        iterator.__next__ = next_batch

    def note_backward(self) -> None:
        if self.current is not None:
            self.current.has_fed_backward = True

    def note_step(self) -> None:
        for epoch in self._epochs.values():
            epoch.has_fed_step = epoch.has_fed_backward

    def _is_cut(self, epoch: Epoch) -> bool:
        if not self.is_cutting:
            return False
        if epoch.has_fed_backward or self.most_other_batches is None:
            return epoch.has_fed_step
        return epoch.batches >= self.most_other_batches
