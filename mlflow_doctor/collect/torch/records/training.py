"""Models, their parameters, and the optimizers that hold those. Every reference to the user's objects is weak."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor, nn
from torch.optim import Optimizer

from mlflow_doctor.collect.loop.values import WeakTensor
from mlflow_doctor.collect.torch import compat
from mlflow_doctor.collect.torch.records.schedule import Rates, Schedulers
from mlflow_doctor.collect.torch.tensors import checksum, dtype_name, readable, sample

LayerKind = Literal["dropout", "BatchNorm"]


@dataclass(eq=False, slots=True)
class ParameterRecord:
    """A parameter of a model, or any other tensor that is trained."""

    tensor: WeakTensor
    name: str
    shape: tuple[int, ...]
    size: int
    dtype: str
    device: str
    model: ModelRecord | None = None
    optimizer: OptimizerRecord | None = None
    owner: weakref.ref[nn.Module] | None = None
    """The module that it is a field of."""
    position: int = 0
    """Its place in the model, in the order of definition."""
    used_at: int = 0
    """When the forward pass first used it, as autograd counts. It is 0 if that was never seen."""
    aliases: list[str] = field(default_factory=list)
    """Its other names, if it is tied."""
    pattern: str = ""
    """Its name with the numbers of layers left open, which a deeper model shares."""
    is_followed: bool = True

    @classmethod
    def of(cls, tensor: Tensor) -> ParameterRecord:
        return cls(
            tensor=WeakTensor(tensor),
            name=f"a tensor of shape {list(tensor.shape)}",
            shape=tuple(tensor.shape),
            size=tensor.numel(),
            dtype=dtype_name(tensor.dtype),
            device=tensor.device.type,
        )

    def module(self) -> nn.Module | None:
        if self.owner is None:
            return None
        return self.owner()

    def is_trainable(self) -> bool:
        tensor = self.tensor()
        return tensor is not None and tensor.requires_grad

    def is_training(self) -> bool:
        """Return whether its module is in training mode."""
        return bool(getattr(self.module(), "training", True))

    def changes(self) -> int:
        """Return how often it has been changed in place. A fused optimizer's steps do not count."""
        tensor = self.tensor()
        if tensor is None:
            return 0
        return compat.version(tensor)

    def is_stepped(self) -> bool:
        """Return whether an optimizer that holds it has taken a step."""
        return self.optimizer is not None and self.optimizer.steps > 0

    def is_whole(self) -> bool:
        """Return whether all its values can be read in this process, as those of a shard cannot."""
        return readable(self.tensor()) is self.tensor()

    def gradient(self) -> Tensor | None:
        tensor = self.tensor()
        if tensor is None or not tensor.is_leaf:
            return None
        return tensor.grad


@dataclass(frozen=True)
class Layer:
    """A module that behaves differently in training and in evaluation."""

    path: str
    kind: LayerKind
    module: weakref.ref[nn.Module]
    follows: str
    """The name of the last parameter that is defined before it, or in it."""
    rate_field: str = ""

    def is_training(self) -> bool | None:
        """Return its mode, or None if that makes no difference, as with a dropout rate of 0."""
        module = self.module()
        if module is None:
            return None
        if self.rate_field and not vars(module).get(self.rate_field):
            return None
        return bool(module.training)


@dataclass(frozen=True)
class Place:
    """Where a module lies in its model."""

    path: str
    follows: str
    """The name of the last parameter that is defined before it, or in it."""


@dataclass(eq=False)
class ModelRecord:
    """A model that takes part in training, without wrappers such as DDP."""

    root: weakref.ref[nn.Module]
    label: str
    """The name of its class."""
    prefix: str
    """What its parameters' names begin with, to tell them from those of the run's first model."""
    parameters: list[ParameterRecord] = field(default_factory=list)
    """Those that are followed."""
    size: int = 0
    layers: list[Layer] = field(default_factory=list)
    modules: dict[str, weakref.ref[nn.Module]] = field(default_factory=dict)
    """By their paths."""
    places: dict[int, Place] = field(default_factory=dict)
    """By the id of each module."""
    usual_momentum: float | None = 0
    """That of its first BatchNorm, when the model was met."""
    is_trained: bool = False
    is_sharded: bool = False
    is_compiled: bool = False
    copies: list[tuple[WeakTensor, int]] = field(default_factory=list)
    """The last parameter of each copy of the model, with its checksum when the model was met."""
    peers: list[int] = field(default_factory=list)
    """The ranks that train it on other data, under a wrapper that we know."""
    replicated: set[int] = field(default_factory=set)
    """The positions of the parameters that the wrapper keeps equal on those ranks."""

    def is_training(self) -> bool:
        return bool(getattr(self.root(), "training", True))

    def active_layers(self, kind: LayerKind) -> list[str]:
        """Return the paths of the layers of this kind that are in training mode."""
        return [layer.path for layer in self.layers if layer.kind == kind and layer.is_training()]

    def by_pattern(self) -> dict[str, list[ParameterRecord]]:
        """Return its parameters, with those of like layers together."""
        groups: dict[str, list[ParameterRecord]] = {}
        for parameter in self.parameters:
            if parameter.pattern:
                groups.setdefault(parameter.pattern, []).append(parameter)
        return groups

    def statistics_version(self) -> int | None:
        """Return a number that goes up with each pass through a BatchNorm in training mode, with no wait."""
        for layer in self.layers:
            if layer.kind == "BatchNorm" and layer.is_training():
                return compat.batches_tracked_version(layer.module())
        return None

    def momentum(self) -> float | None:
        """Return that of its first BatchNorm, or 0 if it has none."""
        for layer in self.layers:
            if layer.kind == "BatchNorm":
                return getattr(layer.module(), "momentum", 0)
        return 0


@dataclass(eq=False)
class OptimizerRecord:
    """An optimizer, with its steps, its rates and its schedulers."""

    reference: weakref.ref[Optimizer]
    number: int
    name: str
    """The name of its class."""
    is_standard: bool
    """Whether its `step` is one of torch's own."""
    backwards_then: int
    """The number of backward passes that there had been at its latest step."""
    subject: str = ""
    """Its name in facts, which it is given at its first step."""
    location: str = ""
    """The user's line that takes its step."""
    creation_line: str = ""
    steps: int = 0
    last_step: int = 0
    skipped: int = 0
    """The steps in a row, up to the latest, that a GradScaler left out."""
    epochs_before: int = 0
    """The epochs that the run had been through before its first step."""
    rates: Rates = field(default_factory=Rates)
    schedulers: Schedulers = field(default_factory=Schedulers)
    parameters: list[ParameterRecord] = field(default_factory=list)
    """Those that are followed, as of the latest sampled step."""
    group_positions: list[int] = field(default_factory=list)
    """The position of each one's group."""
    follows_all: bool = True
    few_parameters: list[ParameterRecord] = field(default_factory=list)
    """Trainable ones, few enough to check between samples."""

    def groups(self) -> list[dict[str, Any]]:
        return getattr(self.reference(), "param_groups", [])


def weights_checksum(parameters: Iterable[ParameterRecord]) -> int:
    """Return a checksum of a few elements of each parameter."""
    tensors = [readable(parameter.tensor()) for parameter in parameters]
    return checksum(sample([tensor for tensor in tensors if tensor is not None]))
