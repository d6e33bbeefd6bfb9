"""Reads small values from a device without making training wait for it."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mlflow_doctor.collect.torch import tensors

Callback = Callable[[Any], None]
"""Is given a tensor's `tolist()`."""

_MOST_ELEMENTS = 4096
_MOST_WAITING = 256


@dataclass(frozen=True)
class _Read:
    copy: Tensor
    arrival: torch.cuda.Event | None
    callback: Callback


class LateReads:
    """The values that are on their way from a device."""

    def __init__(self) -> None:
        self._waiting: deque[_Read] = deque(maxlen=_MOST_WAITING)

    def read(self, tensor: Tensor, callback: Callback) -> None:
        values = tensors.readable(tensor)
        if values is None:
            return
        if values.numel() > _MOST_ELEMENTS:
            raise ValueError(f"read_later takes at most {_MOST_ELEMENTS:,} elements; reduce the tensor first")
        if tensors.is_at_hand(values):
            callback(values.tolist())
        else:
            copy, arrival = begin_copy(values)
            self._waiting.append(_Read(copy, arrival, callback))

    def deliver(self, may_wait: bool) -> None:
        """Hand over the values that have arrived, in the order in which they were asked for."""
        while self._waiting:
            read = self._waiting[0]
            if not may_wait and (read.arrival is None or not read.arrival.query()):
                return
            self._waiting.popleft()
            if read.arrival is not None:
                read.arrival.synchronize()
            read.callback(read.copy.tolist())


def begin_copy(tensor: Tensor) -> tuple[Tensor, torch.cuda.Event | None]:
    """Return a copy, and a CUDA event for its arrival. On other devices the copy stays there until we may wait."""
    if not tensor.is_cuda:
        return tensor.detach().clone(), None
    copy = tensor.detach().to("cpu", non_blocking=True)
    arrival = torch.cuda.Event()
    arrival.record(torch.cuda.current_stream(tensor.device))
    return copy, arrival
