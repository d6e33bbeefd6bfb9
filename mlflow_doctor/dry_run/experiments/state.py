"""Copies of a model's state, from which experiments put it back."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import psutil
import torch
from torch import Tensor, nn

from mlflow_doctor.collect.loop.values import has_base
from mlflow_doctor.collect.torch import compat
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.dry_run.experiments.nested import leaves

_LARGEST_BUFFER = 1 << 22
"""The most values in a buffer that is copied. A larger one is a table or a mask, which does not change."""
_SHARE_OF_FREE_MEMORY = 0.2
_SHARDING_CLASSES = ("FSDPModule", "FullyShardedDataParallel", "DeepSpeedEngine")
_TORCHS_TABLES = frozenset(vars(nn.Module())) - {"_buffers"}


class ModuleState:
    """The attributes and buffers, which a forward pass may change. It holds no weight."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        tables = [table for each in modules for table in (vars(each), each._buffers) if isinstance(table, dict)]
        self._tables = [(table, dict(table)) for table in tables]
        held = (each for table in tables for each in table.values() if isinstance(each, Tensor))
        self._values = [(each, each.detach().clone()) for each in held if _is_small(each) and not each.requires_grad]

    def restore(self) -> None:
        for table, saved in self._tables:
            table.update(saved)
        for tensor, value in self._values:
            if tensor.shape == value.shape:
                tensor.data.copy_(value)


@dataclass
class Held:
    """A tensor that a module holds in any way other than as a registered parameter."""

    name: str
    owner: nn.Module
    path: str
    """The path from the owner to the tensor."""
    tensor: Tensor

    @property
    def key(self) -> tuple[int, str]:
        return id(self.owner), self.path


def held_by(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield the module's buffers and plain tensors, and all the tensors of modules that it keeps in a plain list."""
    fields = {name: value for name, value in vars(module).items() if name not in _TORCHS_TABLES}
    buffers = dict(fields.pop("_buffers", {}).items())
    for name, value in {**buffers, **fields}.items():
        for path, each in leaves(value, (Tensor, nn.Module), name, opens_objects=False):
            if isinstance(each, Tensor):
                yield path, each
            elif each not in set(module.modules()) and module not in set(each.modules()):
                for key, tensor in each.state_dict(keep_vars=True).items():
                    yield f"{path}.{key}", tensor


def held_tensors(models: Sequence[nn.Module]) -> list[Held]:
    weights = {each for model in models for each in compat.weights_of(model)}
    found = []
    for model in models:
        for prefix, module in model.named_modules():
            for path, tensor in held_by(module):
                if isinstance(tensor, Tensor) and tensor not in weights and _is_small(tensor):
                    found.append(Held(f"{prefix or type(module).__name__}.{path}", module, path, tensor))
    return found


class FirstState:
    """The models as they were before their first optimizer step, on the CPU."""

    def __init__(self) -> None:
        self.held: dict[tuple[int, str], Tensor] = {}
        """The tensors that are no parameters, by the id of the owner and the path from it."""
        self.weights: dict[Tensor, Tensor] = {}
        self._left_out: set[Tensor] = set()

    def keep_held(self, modules: Iterable[nn.Module]) -> None:
        for module in modules:
            for path, tensor in held_by(module):
                if isinstance(tensor, Tensor) and _is_small(tensor):
                    self.held[id(module), path] = copy_on_cpu(tensor)

    def keep_weights(self, weights: Iterable[Tensor]) -> None:
        """Copy the weights that are new, if they leave enough memory free."""
        new = [each for each in weights if each not in self.weights and each not in self._left_out]
        size = sum(each.numel() * each.element_size() for each in new)
        if new and size > _SHARE_OF_FREE_MEMORY * psutil.virtual_memory().available:
            self._left_out.update(new)
        else:
            self.weights.update({each: copy_on_cpu(each) for each in new})

    def has_all_of(self, weights: Iterable[Tensor]) -> bool:
        return self._left_out.isdisjoint(weights)

    def require_all_of(self, weights: Iterable[Tensor]) -> None:
        if not self.has_all_of(weights):
            raise NotChecked("there was no room in memory for a copy of the first weights")

    def restore_weights(self) -> None:
        for weight, value in self.weights.items():
            weight.data.copy_(value)

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """Within the block, the models have their first weights. It needs no room for a second copy."""
        self._exchange()
        try:
            yield
        finally:
            self._exchange()

    def _exchange(self) -> None:
        for weight, value in self.weights.items():
            self.weights[weight] = copy_on_cpu(weight)
            weight.data.copy_(value)


def is_sharded(modules: Iterable[nn.Module]) -> bool:
    """Whether the ranks share the weights between them. FSDP may have gathered them for the moment."""
    for module in modules:
        has_shards = any(compat.local_part(each) is not each for _, each in compat.own_parameters(module))
        if has_shards or has_base(module, *_SHARDING_CLASSES):
            return True
    return False


def copy_on_cpu(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


def _is_small(tensor: Tensor) -> bool:
    if nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided or tensor.is_meta or tensor.is_inference():
        return False
    # An expanded tensor cannot be written to.
    return bool(tensor.numel() <= _LARGEST_BUFFER and 0 not in tensor.stride())
