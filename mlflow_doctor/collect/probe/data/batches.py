"""Checksums and sizes of the data that the loop trains on."""

from __future__ import annotations

import itertools
import sys
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from mlflow_doctor.collect.probe.autograd.graph import WITH_TARGET, Graph, saved, saved_by_compiled
from mlflow_doctor.collect.probe.data.scales import ScaleWatch
from mlflow_doctor.collect.probe.data.sources import MUCH_MORE, PROOF, SourceSearch, span
from mlflow_doctor.collect.probe.facts import FactBook, spread
from mlflow_doctor.collect.probe.modules.models import Parameter
from mlflow_doctor.collect.probe.tensors import checksum, readable, sample
from mlflow_doctor.collect.probe.trace.summaries import parts, summarise
from mlflow_doctor.core.loop import Repeats

_ELEMENTS = 512
_MOST_TENSORS = 8
_MOST_DATASETS = 64
_MOST_FIRST_BATCHES = 32
_SAMPLES_BEFORE_SEARCH = 5
_LOADERS = vars(torch.utils.data.dataloader)


@dataclass(eq=False)
class Loader:
    """One pass over a DataLoader."""

    iterator: weakref.ref[Any]
    dataset: int
    length: int | None
    taken: int = 0
    unused: int = 0
    """Its batches since the latest backward."""
    fed: int = 0
    """How many of its batches a backward followed."""
    refusals: int = 0
    """How many times in a row it has been asked for a batch after its last."""
    is_counted: bool = False
    """As an epoch."""
    fields: dict[str, int] | None = None
    """Checksums of its latest batch, if that was sampled."""
    earlier_fields: dict[str, int] | None = None


class BatchWatch:
    def __init__(self, book: FactBook) -> None:
        self.epochs: int | None = None
        self.batch_size: int | None = None
        self.training_dataset: int | None = None
        self.latest_checksum: int | None = None
        """Of the batch behind the latest examined backward."""
        self.backwards_a_step = 1
        self._book = book
        self._loaders: dict[int, Loader] = {}
        self._datasets: list[tuple[weakref.ref[Any], int]] = []
        self._numbers = itertools.count(1)
        self._fresh: Loader | None = None
        """The loader of a batch that no backward has followed yet."""
        self.feeding: Loader | None = None
        self._repeats: Repeats | None = None
        self._repeated: int | None = None
        self._earlier_fields: dict[str, int] | None = None
        self._earlier_loader: Loader | None = None
        self._first_batches: deque[int] = deque(maxlen=_MOST_FIRST_BATCHES)
        """Checksums of the fields that the latest passes over a loader began with."""
        self._search = SourceSearch()
        self._scales = ScaleWatch(book)
        self.loader_length: int | None = None

    def took(self, iterator: Any, error: type[BaseException] | None, with_gradients: bool) -> Loader:
        """A DataLoader's iterator has returned a batch, or raised."""
        loader = self._loaders.get(id(iterator))
        if loader is None or loader.iterator() is not iterator:
            self._loaders = {key: each for key, each in self._loaders.items() if each.iterator() is not None}
            loader = Loader(weakref.ref(iterator), self._number(iterator._dataset), _length(iterator))
            self._loaders[id(iterator)] = loader
        if error is None:
            self.count(loader, with_gradients)
        elif error is StopIteration:
            if loader.fed:
                self.epochs = (self.epochs or 0) + (not loader.is_counted)
            elif loader.taken > 1:
                self._fresh = None
            loader.taken, loader.fed, loader.is_counted = 0, 0, False
            loader.refusals += 1
        return loader

    def _number(self, dataset: Any) -> int:
        """Not its `id`, which the validation set may inherit from a training set that has been freed."""
        if not type(dataset).__weakrefoffset__:  # a list
            return id(dataset)
        self._datasets = [(each, number) for each, number in self._datasets[-_MOST_DATASETS:] if each() is not None]
        number = next((number for each, number in self._datasets if each() is dataset), None)
        if number is None:
            self._datasets.append((weakref.ref(dataset), number := next(self._numbers)))
        return number

    def count(self, loader: Loader, with_gradients: bool) -> None:
        loader.taken += 1
        loader.unused += 1
        loader.refusals = 0
        loader.earlier_fields, loader.fields = loader.fields, None
        self._fresh = loader if with_gradients else None
        if loader.taken == loader.length and loader.fed:  # Lightning does not ask for more than there is
            self.epochs, loader.is_counted = (self.epochs or 0) + 1, True

    def note_backward(self) -> None:
        loader, self._fresh = self._fresh, None
        if loader is not None:
            loader.fed += 1
            loader.unused = 0
            self.loader_length = loader.length
            self.feeding, self.training_dataset, self.epochs = loader, loader.dataset, self.epochs or 0

    def steps_repeated(self) -> int:
        """For how long the batch has stayed the same while there is more data."""
        repeats = self._repeats
        return repeats["last"] - repeats["first"] + 1 if repeats and repeats["more_data"] else 0

    def read_batch(self, loader: Loader, batch: Any, workers: int) -> None:
        found = parts("batch", tuple(batch) if isinstance(batch, list) else batch)
        tensors = {path: each for path, each in found if isinstance(each, torch.Tensor) and readable(each) is each}
        rows = sample(list(tensors.values())[:_MOST_TENSORS], _ELEMENTS)
        loader.fields = {path: checksum(row) for path, row in zip(tensors, rows, strict=False)}
        self._scales.read_batch(list(tensors.values()), rows)
        if loader.taken == 1 and (loader.length or 0) >= MUCH_MORE:
            self._first_batches.extend(loader.fields.values())
        before = loader.earlier_fields
        if loader.dataset != self.training_dataset:
            return
        for (path, tensor), row in zip(tensors.items(), rows, strict=False):
            self._book.note("batch_form", summarise(tensor).form, path)
            # Workers take turns, so with a shared seed each one's first batch is the same as the one before it.
            if workers > 1 and (loader.taken - 1) % workers and before and len(np.unique(row)) > 16:
                self._book.note("workers", "same" if before.get(path) == loader.fields[path] else "different", path)
        if len(lengths := [len(each) for each in tensors.values() if each.dim()]) > 1:
            self._book.note("batch_lengths", "equal" if len(set(lengths)) == 1 else "different", detail=str(lengths))

    def examine(self, graph: Graph, find: Callable[[Any], Parameter | None], opens_step: bool, location: str) -> None:
        entries = list(graph.entries())
        readings = [entry for entry in entries if entry is not None]
        targets = [each for node in graph.of(*WITH_TARGET) if (each := saved(node, "target")) is not None]
        data = [entry.data for entry in readings] if len(readings) == len(entries) else []
        if not data and targets:
            data = [each for node in graph.of("CompiledFunction") for each in _slices_saved_by(node)]
        if self.batch_size is None and (sized := [each for each in (*targets, *data) if each.dim()]):
            self.batch_size = len(sized[0])
        chosen = spread(data, _MOST_TENSORS)
        rows = sample(chosen + spread(targets, _MOST_TENSORS), _ELEMENTS)
        if chosen and entries and len(readings) == len(entries):
            self._scales.observe(graph, readings, rows[0], find, location)
        fields = self.feeding.fields if self.feeding is not None else None
        # Indices alone, with no target beside them, may be only the positions of a sequence.
        is_telling = bool(data) and (bool(targets) or any(each.is_floating_point() for each in data))
        if is_telling:
            self.latest_checksum = checksum(rows)
        else:
            self.latest_checksum = checksum(np.array(list(fields.values()), np.float64)) if fields else None
        if not opens_step or self.latest_checksum is None:
            return
        is_same = self.latest_checksum == self._repeated or self._is_fetched_again(fields, rows[len(chosen) :])
        if self._repeats is not None and self._repeats["last"] == self._book.step - 1:
            self._book.note("next_batch", "same" if is_same else "different")  # so that a first repeat is followed up
        if self._repeats is None or not is_same:
            self._begin_stretch(location)
        else:
            self._repeats["last"], self._repeats["samples"] = self._book.step, self._repeats["samples"] + 1
            if not self._repeats["more_data"]:
                in_graph = {checksum(row) for row in rows} if is_telling else None
                proof = self._proof_from_loader(fields, in_graph)
                if in_graph and not proof:
                    is_from_loader = not in_graph.isdisjoint(self._first_batches)
                    proof = self._proof_from_memory(data, targets, self._repeats, is_from_loader)
                self._repeats["more_data"] = proof
        self._earlier_fields, self._earlier_loader = fields, self.feeding

    def _is_fetched_again(self, fields: dict[str, int] | None, targets: Any) -> bool:
        """A new iterator gave the same batch, and the loss has its labels, so only augmentation makes it differ."""
        if self.feeding is self._earlier_loader or not fields or fields != self._earlier_fields or not len(targets):
            return False
        return all(row.min() < row.max() and checksum(row) in fields.values() for row in targets)

    def _begin_stretch(self, location: str) -> None:
        ended, step = self._repeats, self._book.step
        longest = max(ended["longest_before"], ended["last"] - ended["first"] + 1) if ended else 0
        self._repeats = Repeats(
            first=step, last=step, samples=1, longest_before=longest, more_data="", location=location
        )
        self._repeated = self.latest_checksum

    def _proof_from_loader(self, fields: dict[str, int] | None, in_graph: set[int] | None) -> str:
        loader = self.feeding
        if loader is None or loader.length is None or loader.length < 2 * self.backwards_a_step:
            return ""
        if loader.refusals > 2:
            return "the DataLoader is used up, and is not started again"
        if self.epochs and (self.epochs >= self._book.step or fields == self._earlier_fields):
            return ""  # each step goes through the whole loader, or its batches really are alike
        moves_on = fields is not None and self._earlier_fields is not None and fields != self._earlier_fields
        if moves_on and loader.fed > 2:
            return "the DataLoader went on to other batches, which the model never got"
        came_from_it = in_graph is None or (fields is not None and not in_graph.isdisjoint(fields.values()))
        is_stuck = loader.taken <= self.backwards_a_step
        return f"the DataLoader has {loader.length:,} batches" if came_from_it and is_stuck and not moves_on else ""

    def _proof_from_memory(self, data: list[Any], targets: list[Any], repeats: Repeats, is_from_loader: bool) -> str:
        largest, first = max(data, key=torch.numel), repeats["first"]
        if largest.dim() and not largest.requires_grad:
            storage = largest.untyped_storage()
            same = {each.storage_offset(): each for each in data if each.untyped_storage()._cdata == storage._cdata}
            times = storage.nbytes() // (sum(map(span, same.values())) * self.backwards_a_step)
            # An index that is stuck at 0, from the start. Any other slice may be a split, or one series of many.
            base = largest._base
            is_head = base is not None and base.shape[1:] == largest.shape[1:] and not largest.storage_offset()
            if times >= (MUCH_MORE if is_head and not first else PROOF):
                return f"the batch is a slice of a tensor {times:,} times its size"
        if repeats["samples"] < _SAMPLES_BEFORE_SEARCH:
            return ""
        proof = self._search.advance(data, targets, self.backwards_a_step, first, is_from_loader)
        repeats["may_be_meant"] = bool(proof) and self._search.may_be_meant
        return proof

    def export(self) -> Repeats | None:
        return self._repeats and self._repeats.copy()


def is_in_loader() -> bool:
    """Whether a DataLoader is making a batch in this thread. Its transforms may well turn gradients off."""
    frame = sys._getframe().f_back
    while frame is not None and not (frame.f_globals is _LOADERS and frame.f_code.co_name == "__next__"):
        frame = frame.f_back
    return frame is not None


def _length(iterator: Any) -> int | None:
    """Only for torch's own samplers, since the user's `__len__` may be slow or have effects."""
    sampler = iterator._index_sampler
    inner = getattr(sampler, "sampler", sampler)
    if all(type(each).__module__.startswith("torch.") and hasattr(each, "__len__") for each in (sampler, inner)):
        return len(sampler) if hasattr(iterator._dataset, "__len__") else None
    return None


def _slices_saved_by(compiled: Any) -> list[Any]:
    """Among what a compiled region saved, only a slice of something much larger can be told to be data."""
    found = [each for each in saved_by_compiled(compiled) if each.dim() > 1 and not each.requires_grad]
    return [each for each in found if each.untyped_storage().nbytes() >= MUCH_MORE * span(each)]
