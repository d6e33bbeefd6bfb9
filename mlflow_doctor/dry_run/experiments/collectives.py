"""Lets one rank replay a step alone: each collective acts as if every rank held the same values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.dry_run.trace.operations import tensors_in

_BETWEEN_TWO_RANKS = ("send", "recv", "recv_anysource", "alltoall", "alltoall_base", "all_to_all_single")


class _Finished:
    """Stands for the handle of a collective."""

    def wait(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def is_completed(self) -> bool:
        return True


def keep_collectives_local() -> None:
    """Replace the methods of every process group. The other ranks take no part, so a real call would wait for ever."""
    if not dist.is_available() or not dist.is_initialized():
        return
    local: dict[str, Callable[..., None]] = {
        "allreduce": _reduce,
        "allreduce_coalesced": _reduce,
        "reduce": _reduce,
        "allgather": _gather,
        "gather": _gather,
        "_allgather_base": _gather_into_one,
        "all_gather_single": _gather_into_one,
        "reduce_scatter": _reduce_and_scatter,
        "_reduce_scatter_base": _reduce_and_scatter_one,
        "reduce_scatter_single": _reduce_and_scatter_one,
        "broadcast": _do_nothing,
        "barrier": _do_nothing,
        **dict.fromkeys(_BETWEEN_TWO_RANKS, _refuse),
    }
    for name, act in local.items():
        if hasattr(dist.ProcessGroup, name):
            setattr(dist.ProcessGroup, name, _as_method(act))


def _as_method(act: Callable[..., None]) -> Callable[..., _Finished]:
    def method(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> _Finished:
        with torch.no_grad():
            act(group, *args, *kwargs.values())
        return _Finished()

    return method


def _ranks_summed(group: dist.ProcessGroup, options: Any) -> int:
    """Return what a reduction multiplies equal values by."""
    if getattr(options, "reduceOp", dist.ReduceOp.SUM) == dist.ReduceOp.SUM:
        return int(group.size())
    return 1


def _reduce(group: dist.ProcessGroup, values: list[Tensor], options: Any = None) -> None:
    for tensor in tensors_in(values):
        if tensor.dtype != torch.bool:
            tensor.data.mul_(_ranks_summed(group, options))


def _gather(group: dist.ProcessGroup, outputs: list[list[Tensor]], values: list[Tensor], options: Any = None) -> None:
    for output in tensors_in(outputs):
        output.data.copy_(next(tensors_in(values)))


def _gather_into_one(group: dist.ProcessGroup, output: Tensor, value: Tensor, options: Any = None) -> None:
    output.data.view(group.size(), -1).copy_(value.reshape(1, -1))


def _reduce_and_scatter(
    group: dist.ProcessGroup, outputs: list[Tensor], values: list[list[Tensor]], options: Any = None
) -> None:
    outputs[0].data.copy_(values[0][group.rank()] * _ranks_summed(group, options))


def _reduce_and_scatter_one(group: dist.ProcessGroup, output: Tensor, value: Tensor, options: Any = None) -> None:
    own_part = value.reshape(group.size(), -1)[group.rank()].view_as(output)
    output.data.copy_(own_part * _ranks_summed(group, options))


def _do_nothing(*args: Any) -> None:
    pass


def _refuse(*args: Any) -> None:
    raise NotChecked("the model is split between ranks")
