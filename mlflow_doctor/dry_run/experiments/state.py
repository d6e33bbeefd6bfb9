"""Copies of a model's state, from which experiments put it back."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from mlflow_doctor.collect.loop.values import has_base
from mlflow_doctor.collect.torch import compat
from mlflow_doctor.dry_run.experiments.nested import leaves

_LARGEST_BUFFER = 1 << 22
"""In values. A larger one is a table or a mask, which does not change."""
_SHARE_OF_FREE_MEMORY = 0.2
_SHARDING_CLASSES = ("FSDPModule", "FullyShardedDataParallel", "DeepSpeedEngine")
_TORCHS_TABLES = frozenset(vars(torch.nn.Module())) - {"_buffers"}


class ModuleState:
    """The attributes and buffers, which a forward pass may change. It holds no weight."""

    def __init__(self, modules: Sequence[Any]) -> None:
        tables = [table for each in modules for table in (vars(each), each._buffers) if isinstance(table, dict)]
        self._tables = [(table, dict(table)) for table in tables]
        held = (each for table in tables for each in table.values() if isinstance(each, torch.Tensor))
        self._values = [(each, each.detach().clone()) for each in held if _is_small(each) and not each.requires_grad]

    def restore(self) -> None:
        for table, saved in self._tables:
            table.update(saved)
        for tensor, value in self._values:
            tensor.data.copy_(value)


@dataclass
class Held:
    """A tensor that a module holds in any way other than as a registered parameter."""

    name: str
    owner: Any
    path: str
    """From the owner."""
    tensor: Any


def held_by(module: Any) -> Iterator[tuple[str, Any]]:
    """The module's buffers and plain tensors, and all the tensors of modules that it keeps in a plain container."""
    registered = {id(each) for each in module.modules()}
    for name, value in vars(module).items():
        if name not in _TORCHS_TABLES:
            named = value.items() if name == "_buffers" else [(name, value)]
            for path, each in (
                found for key, item in named for found in leaves(item, (torch.Tensor, torch.nn.Module), key)
            ):
                if isinstance(each, torch.Tensor):
                    yield path, each
                elif id(each) not in registered and not any(module is inner for inner in each.modules()):
                    yield from ((f"{path}.{key}", tensor) for key, tensor in each.state_dict(keep_vars=True).items())


def held_tensors(models: Sequence[Any]) -> list[Held]:
    weights = {id(each) for model in models for each in model.parameters()}
    return [
        Held(f"{prefix or type(module).__name__}.{path}", module, path, tensor)
        for model in models
        for prefix, module in model.named_modules()
        for path, tensor in held_by(module)
        if isinstance(tensor, torch.Tensor) and id(tensor) not in weights and _is_small(tensor)
    ]


class FirstState:
    """The model as it was before the first optimizer step, on the CPU."""

    def __init__(self, models: Sequence[Any]) -> None:
        self.held = {(id(each.owner), each.path): _copy(each.tensor) for each in held_tensors(models)}
        trained = list(
            {id(each): each for model in models for each in model.parameters() if each.requires_grad}.values()
        )
        fits = sum(each.nbytes for each in trained) < _SHARE_OF_FREE_MEMORY * psutil.virtual_memory().available
        self.weights = [(each, _copy(each)) for each in trained] if fits else []

    def restore_weights(self) -> None:
        for weight, value in self.weights:
            weight.data.copy_(value)


def is_sharded(models: Sequence[Any]) -> bool:
    """Whether the ranks share the weights between them. FSDP may have gathered them for the moment."""
    has_shards = any(compat.local_part(each) is not each for model in models for each in model.parameters())
    modules = [module for model in models for module in model.modules()]
    return has_shards or any(has_base(module, *_SHARDING_CLASSES) for module in modules)


def _copy(tensor: Any) -> Any:
    return tensor.detach().to("cpu", copy=True)


def _is_small(tensor: Any) -> bool:
    is_plain = tensor.layout == torch.strided and not tensor.is_meta and not tensor.is_inference()
    # An expanded tensor cannot be written to.
    return bool(is_plain and tensor.numel() <= _LARGEST_BUFFER and 0 not in tensor.stride())
