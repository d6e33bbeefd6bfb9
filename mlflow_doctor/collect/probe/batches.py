"""Checksums and sizes of the data that the loop trains on."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from mlflow_doctor.collect.probe.census import instances_of
from mlflow_doctor.collect.probe.facts import FactBook, spread
from mlflow_doctor.collect.probe.graph import PRODUCTS, Entry, Graph, saved, saved_by_compiled
from mlflow_doctor.collect.probe.losses import WITH_TARGET
from mlflow_doctor.collect.probe.models import Parameter
from mlflow_doctor.collect.probe.summaries import parts, summarise
from mlflow_doctor.collect.probe.tensors import checksum, readable, sample
from mlflow_doctor.core.loop import Repeats

_ELEMENTS = 512
_MOST_TENSORS = 8
_MUCH_MORE = 4
"""A training split is a slice of something larger too, so only this many times more data proves anything."""
_SAMPLES_BEFORE_SEARCH = 6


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
        self._fresh: Loader | None = None
        """The loader of a batch that no backward has followed yet."""
        self.feeding: Loader | None = None
        self._repeats: Repeats | None = None
        self._repeated: int | None = None
        self._earlier_fields: dict[str, int] | None = None
        self._has_searched = False
        self.loader_length: int | None = None

    def took(self, iterator: Any, error: type[BaseException] | None, with_gradients: bool) -> Loader:
        """A DataLoader's iterator has returned a batch, or raised."""
        loader = self._loaders.get(id(iterator))
        if loader is None or loader.iterator() is not iterator:
            self._loaders = {key: each for key, each in self._loaders.items() if each.iterator() is not None}
            loader = Loader(weakref.ref(iterator), id(iterator._dataset), _length(iterator))
            self._loaders[id(iterator)] = loader
        if error is None:
            self.count(loader, with_gradients)
        elif error is StopIteration:
            if loader.fed:
                self.epochs = (self.epochs or 0) + (not loader.is_counted)
            elif loader.taken > 1:
                self._fresh = None
            loader.taken, loader.fed, loader.is_counted = 0, 0, False
        return loader

    def count(self, loader: Loader, with_gradients: bool) -> None:
        loader.taken += 1
        loader.unused += 1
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
        if chosen and entries and entries[0] is not None:
            self._note_scale(entries[0], rows[0], find(entries[0].weight), location)
        fields = self.feeding.fields if self.feeding is not None else None
        # Indices alone, with no target beside them, may be only the positions of a sequence.
        is_telling = bool(data) and (bool(targets) or any(each.is_floating_point() for each in data))
        if is_telling:
            self.latest_checksum = checksum(rows)
        else:
            self.latest_checksum = checksum(np.array(list(fields.values()), np.float64)) if fields else None
        if not opens_step or self.latest_checksum is None:
            return
        if self._repeats is None or self.latest_checksum != self._repeated:
            self._begin_stretch(location)
        else:
            self._repeats["last"], self._repeats["samples"] = self._book.step, self._repeats["samples"] + 1
            if not self._repeats["more_data"]:
                proof = self._proof_from_loader(fields, {checksum(row) for row in rows} if is_telling else None)
                self._repeats["more_data"] = proof or (self._proof_from_memory(data) if is_telling else "")
        self._earlier_fields = fields

    def _note_scale(self, entry: Entry, values: Any, weight: Parameter | None, location: str) -> None:
        if entry.operation not in PRODUCTS or not entry.data.is_floating_point():
            return
        if weight is not None and weight.model is not None and weight.position and _follows_frozen_layers(weight):
            return  # these are activations, as at the first adapter of LoRA
        if np.isfinite(values).all():
            detail = f"values from {values.min():.3g} to {values.max():.3g}, with mean {values.mean():.3g}"
            names = [weight.name.removesuffix(".weight")] if weight else []
            size = math.sqrt(float(np.mean(np.square(values))))
            self._book.note("input_scale", "measured", names=names, location=location, detail=detail, measure=size)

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
        if self.epochs and (self.epochs >= self._book.step or fields == self._earlier_fields):
            return ""  # each step goes through the whole loader, or its batches really are alike
        moves_on = fields is not None and self._earlier_fields is not None and fields != self._earlier_fields
        if moves_on and loader.fed > 2:
            return "the DataLoader went on to other batches, which the model never got"
        came_from_it = in_graph is None or (fields is not None and not in_graph.isdisjoint(fields.values()))
        is_stuck = loader.taken <= self.backwards_a_step
        return f"the DataLoader has {loader.length:,} batches" if came_from_it and is_stuck and not moves_on else ""

    def _proof_from_memory(self, data: list[Any]) -> str:
        largest = max(data, key=torch.numel)
        if largest.dim() and not largest.requires_grad:
            storage = largest.untyped_storage()
            same = {each.storage_offset(): each for each in data if each.untyped_storage()._cdata == storage._cdata}
            times = storage.nbytes() // (sum(map(_span, same.values())) * self.backwards_a_step)
            if times >= _MUCH_MORE:
                return f"the batch is a slice of a tensor {times:,} times its size"
        if self._has_searched or self._repeats is None or self._repeats["samples"] < _SAMPLES_BEFORE_SEARCH:
            return ""
        self._has_searched = True
        rows = _rows_in_source_of(largest, _MUCH_MORE * len(data) * self.backwards_a_step)
        return f"the batch was taken from a tensor of {rows:,} examples" if rows else ""

    def export(self) -> Repeats | None:
        return self._repeats and self._repeats.copy()


def _length(iterator: Any) -> int | None:
    """Only for torch's own samplers, since the user's `__len__` may be slow or have effects."""
    sampler = iterator._index_sampler
    inner = getattr(sampler, "sampler", sampler)
    if all(type(each).__module__.startswith("torch.") and hasattr(each, "__len__") for each in (sampler, inner)):
        return len(sampler) if hasattr(iterator._dataset, "__len__") else None
    return None


def _follows_frozen_layers(weight: Parameter) -> bool:
    earlier = weight.model.parameters[: weight.position] if weight.model else []
    return any(not getattr(each.tensor(), "requires_grad", True) for each in earlier)


def _span(tensor: Any) -> int:
    """The bytes of storage that its rows cover, including any columns that were left out of them."""
    elements = max(size * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return max(elements, 1) * tensor.element_size()


def _slices_saved_by(compiled: Any) -> list[Any]:
    """Among what a compiled region saved, only a slice of something much larger can be told to be data."""
    found = [each for each in saved_by_compiled(compiled) if each.dim() > 1 and not each.requires_grad]
    return [each for each in found if each.untyped_storage().nbytes() >= _MUCH_MORE * _span(each)]


def _rows_in_source_of(batch: Any, times: int) -> int:
    """The length of a much longer tensor that holds the batch's first and last examples, or 0."""
    if batch.dim() < 2 or not batch.is_floating_point():
        return 0
    width = batch[0].numel()
    columns = spread(range(width), 16)
    ends = batch[[0, -1]].reshape(2, width)[:, columns].cpu()
    if ends.min() == ends.max():
        return 0
    for each in instances_of(torch.Tensor):
        if type(each) is not torch.Tensor or readable(each) is not each or each.dim() < 2 or each.dtype != batch.dtype:
            continue
        if times * len(batch) <= len(each) <= 2_000_000 and each[0].numel() == width and each.is_contiguous():
            table = each.view(len(each), width)[:, columns].cpu()
            if all(bool((table == row).all(1).any()) for row in ends):
                return len(each)
    return 0
