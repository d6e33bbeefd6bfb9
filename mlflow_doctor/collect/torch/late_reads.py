"""Reads small values from a device without making training wait for it."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch

from mlflow_doctor.collect.torch.tensors import readable

_MOST_ELEMENTS = 4096
_MOST_WAITING = 256

is_at_hand = attrgetter("is_cpu")
"""Whether a tensor can be read with no wait."""


class LateReads:
    def __init__(self) -> None:
        self.waiting: deque[tuple[Any, Any, Callable[[Any], None]]] = deque(maxlen=_MOST_WAITING)

    def read(self, tensor: Any, callback: Callable[[Any], None]) -> None:
        if (values := readable(tensor)) is None:
            return
        if values.numel() > _MOST_ELEMENTS:
            raise ValueError(f"read_later takes at most {_MOST_ELEMENTS:,} elements; reduce the tensor first")
        if is_at_hand(values):
            callback(values.tolist())
        else:
            self.waiting.append((*begin_copy(values), callback))

    def deliver(self, may_wait: bool) -> None:
        """Hand over the values that have arrived, in the order in which they were asked for."""
        while self.waiting:
            copy, arrival, callback = self.waiting[0]
            if not may_wait and (arrival is None or not arrival.query()):
                return
            self.waiting.popleft()
            if arrival is not None:
                arrival.synchronize()
            callback(copy.tolist())


def begin_copy(tensor: Any) -> tuple[Any, Any]:
    """The copy, and a CUDA event for its arrival. On other devices the copy stays there until we may wait."""
    if not tensor.is_cuda:
        return tensor.detach().clone(), None
    copy, event = tensor.detach().to("cpu", non_blocking=True), torch.cuda.Event()
    event.record(torch.cuda.current_stream(tensor.device))
    return copy, event
