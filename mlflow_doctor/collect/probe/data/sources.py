"""Looks for the larger tensor or array that a repeated batch is copied out of."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from mlflow_doctor.collect.probe.attach.weak_tensors import WeakTensor
from mlflow_doctor.collect.probe.data.frames import values_at_hand
from mlflow_doctor.collect.probe.facts import spread
from mlflow_doctor.collect.probe.modules.census import instances_of
from mlflow_doctor.collect.probe.tensors import readable, sample

MUCH_MORE = 4
"""How many times its own size a view's storage must be, for it to count as a slice."""
PROOF = 11
"""A fold or a held-out split may be as little as a tenth, so only this many times more data proves anything."""
_MOST_TENSORS = 8
_MOST_ATTEMPTS = 3
_ROWS, _COLUMNS = 6, 16
"""How much of the batch must be found."""
_MOST_ROWS, _MOST_ROWS_IN_ALL = 4_000_000, 16_000_000


class SourceSearch:
    """A subset that is chosen on purpose, as in active and few-shot learning, is copied out of the data too. But it,
    or its index, is then kept from step to step, whereas a batch that is meant to change is drawn anew."""

    def __init__(self) -> None:
        self.may_be_meant = False
        """Whether the latest proof is of a kept subset that merely has the size of a batch."""
        self._attempts = 0
        self._stretch: int | None = None
        self._earlier: tuple[list[WeakTensor], set[int]] | None = None
        """What may stand for the subset at the sample before: tensors and arrays, and the ids of lists."""

    def advance(self, data: list[Any], targets: list[Any], backwards: int, stretch: int, is_from_loader: bool) -> str:
        """Takes two samples of a stretch to give its proof, if there is one. It is dear, so it is seldom tried."""
        is_first = stretch != self._stretch
        earlier, self._earlier, self._stretch = self._earlier, None, stretch
        if self._attempts >= _MOST_ATTEMPTS if is_first else earlier is None:
            return ""
        self._attempts += is_first
        data = spread(data, _MOST_TENSORS)
        data = [each for each, row in zip(data, sample(data), strict=True) if row.min() < row.max()]  # not a state of 0
        batch = max(data, key=torch.numel, default=None)
        if batch is None or batch.dim() < 2:
            return ""
        at_hand = values_at_hand()
        lengths = {*batch.shape[: min(2, batch.dim() - 1)], *(len(each) for each in targets if each.dim())}
        indices = [each for each in at_hand if _is_index(each, lengths)]
        lists = {id(each) for each in indices if type(each) in (list, tuple, range)}
        if is_first or earlier is None:
            whole = [each for each in (batch, *targets) if each.untyped_storage().nbytes() < MUCH_MORE * span(each)]
            kept = [each.untyped_storage() for each in whole] + [each for each in indices if id(each) not in lists]
            self._earlier = [WeakTensor(each) for each in kept], lists
            return ""
        is_kept = any(each() is not None for each in earlier[0]) or not lists.isdisjoint(earlier[1])
        # A run that begins with 32 or 64 examples has a batch, whereas a pool or a split may have any size.
        is_copy = batch.untyped_storage().nbytes() < MUCH_MORE * span(batch)
        is_batch = is_from_loader or (is_copy and not stretch and len(batch) >= 8 and len(batch).bit_count() == 1)
        if is_kept and not is_batch:
            return ""
        self._attempts, self.may_be_meant = _MOST_ATTEMPTS, is_kept and not is_from_loader
        times = MUCH_MORE if is_batch else PROOF
        return _search(batch, times * sum(each.dim() > 1 for each in data) * backwards, at_hand)


def span(tensor: Any) -> int:
    """The bytes of storage that its rows cover, including any columns that were left out of them."""
    elements = max((size * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)), default=1)
    return max(elements, 1) * tensor.element_size()


def _is_index(value: Any, lengths: set[int]) -> bool:
    """Whether it could pick out that many examples."""
    kind = type(value)
    if kind is list or kind is tuple or kind is range:
        return any(len(value[: each + 1]) == each for each in lengths) and issubclass(type(value[0]), int | np.integer)
    if kind is np.ndarray and value.ndim == 1 and value.dtype.kind in "biu":
        return len(value) in lengths if value.dtype != bool else _is_safe(value) and int(value.sum()) in lengths
    if kind is torch.Tensor and readable(value) is value and value.dim() == 1 and not value.is_floating_point():
        return (int(value.sum()) if value.dtype is torch.bool else len(value)) in lengths
    return False


def _is_safe(array: Any) -> bool:
    """Whether NumPy owns the memory. A mapped file or shared memory may have been closed under the array."""
    while type(array.base) is np.ndarray:
        array = array.base
    return bool(array.flags.owndata)


def _search(batch: Any, times: int, at_hand: list[Any]) -> str:
    columns = spread(range(batch.shape[-1]), _COLUMNS)
    wanted = _telling_rows(batch, columns)
    budget = _MOST_ROWS_IN_ALL
    for each in _datasets(at_hand) if wanted else ():
        table = _as_rows(each, batch, times)
        if table is not None and len(table) <= min(budget, _MOST_ROWS):
            budget -= len(table)
            if all(_holds(table, columns, row) for row in wanted):
                kind = "an array" if type(each) is np.ndarray else "a tensor"
                return f"the batch was taken from {kind} of {len(each):,} {'examples' if each.ndim > 1 else 'tokens'}"
    return ""


def _telling_rows(batch: Any, columns: list[int]) -> list[Any]:
    """Runs along the last dimension, which a transpose to time-first leaves whole. None if chance could match them."""
    places = np.unravel_index(spread(range(batch.numel() // batch.shape[-1]), 61), batch.shape[:-1])
    rows = batch[tuple(each.tolist() for each in places)][:, columns].cpu()
    distinct = {tuple(values): row for values, row in zip(rows.tolist(), rows, strict=True)}
    chosen = sorted(distinct, key=lambda values: -len(set(values)))[:_ROWS]
    is_precise = batch.dtype in (torch.float32, torch.float64)
    variety = sum(len(set(values)) for values in chosen)
    is_telling = variety >= _ROWS and (is_precise or (len(columns) >= 4 and len(chosen) > 1))
    return [distinct[values] for values in chosen] if is_telling else []


def _datasets(at_hand: list[Any]) -> Iterator[Any]:
    for each in at_hand:
        if type(each) is np.ndarray and each.dtype.kind in "fiu" and _is_safe(each):
            yield each
    for each in instances_of(torch.Tensor):
        if type(each) is torch.Tensor and readable(each) is each and not each.requires_grad:
            yield each


def _as_rows(source: Any, batch: Any, times: int) -> Any:
    """A view with rows as wide as the batch's, if it has that many times more values, and not merely more columns."""
    is_array, width, shape = type(source) is np.ndarray, batch.shape[-1], tuple(source.shape)
    size = math.prod(shape)
    if size < times * batch.numel() or shape[0] < MUCH_MORE * len(batch):
        return None
    if len(shape) > 1 and size // shape[-1] < MUCH_MORE * (batch.numel() // width):
        return None
    is_contiguous = source.flags.c_contiguous if is_array else source.is_contiguous()
    if not batch.is_floating_point():  # tokens, of which a batch is any window
        if not is_contiguous or (source.dtype.kind == "f" if is_array else source.is_floating_point()):
            return None
        if is_array:
            return np.lib.stride_tricks.sliding_window_view(source.reshape(-1), width)
        is_own = source.untyped_storage().resizable()  # and not a mapped file, which reading would load
        return source.view(-1).unfold(0, width, 1) if is_own or len(shape) > 1 else None
    if shape[1:] == (width,):
        return source
    return source.reshape(-1, width) if is_contiguous and len(shape) > 1 and size // shape[0] % width == 0 else None


def _holds(table: Any, columns: list[int], row: Any) -> bool:
    places: Any = None
    for position in row.double().abs().argsort(descending=True).tolist():  # 0 is the commonest value, so it comes last
        values = table[:, columns[position]] if places is None else table[places, columns[position]]
        values = torch.from_numpy(values.astype(np.float64)) if type(table) is np.ndarray else values.cpu()
        matches = (values.to(row.dtype) == row[position]).nonzero()[:, 0].numpy()
        places = matches if places is None else places[matches]
        if not len(places):
            return False
    return True
