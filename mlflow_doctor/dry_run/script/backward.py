"""Calls a watcher before and after each of the script's backward passes."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

import torch

from mlflow_doctor.collect.torch import compat


class BackwardHooks:
    """Wraps both ways to call backward. A pass inside another, as under a checkpoint, is not told of."""

    def __init__(self, before: Callable[[object], None], after: Callable[[], None]) -> None:
        self.is_inside = False
        """While this is true, no pass is told of."""
        self._before = before
        self._after = after

    def install(self) -> None:
        # Around `Tensor.backward`, the hooks run outside any function mode, and so can add or remove one.
        torch.Tensor.backward = self._around(torch.Tensor.backward)
        torch.autograd.backward = self._around(torch.autograd.backward)
        compat.script_as_backward(torch.autograd.backward)

    def _around(self, backward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(backward)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if self.is_inside or compat.is_in_backward():
                return backward(*args, **kwargs)
            self.is_inside = True
            try:
                self._before(args[0] if args else kwargs.get("tensors"))
                result = backward(*args, **kwargs)
                self._after()
            finally:
                self.is_inside = False
            return result

        return wrapper


def local_rank() -> int:
    rank = 0
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        rank = torch.distributed.get_rank()
    return int(os.environ.get("LOCAL_RANK", rank))
