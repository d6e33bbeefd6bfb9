"""How one loss was computed, as calls that can be made again.

A call is that of a module which no other module called, or of a function between such modules and the loss. Each call
refers to those that made its arguments, so whatever does not lead to the loss is dropped by itself.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from mlflow_doctor.collect.torch import compat
from mlflow_doctor.core.evidence.experiments import Place
from mlflow_doctor.dry_run.experiments.nested import leaves, tensors

_LAST_LAYERS = 8


class Placeholder:
    """Stands in a call's arguments for a tensor that is not a weight."""


@dataclass(eq=False)
class Input(Placeholder):
    """A copy of a tensor that the step was given."""

    value: Tensor
    name: str = ""
    is_declared: bool = False
    """Whether it is a named parameter of `forward`."""
    is_numpy: bool = False
    has_lost_gradient: bool = False
    """Whether it was computed from the weights in a way that was not recorded."""


@dataclass(eq=False)
class Result(Placeholder):
    """One of the tensors that an earlier call made."""

    call: Call
    position: int


@dataclass(eq=False)
class Call:
    """One recorded call."""

    order: int
    function: Callable[..., Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    autocast: dict[str, torch.dtype]
    """The dtype for each type of device that autocast was on for."""
    place: Place
    modules: list[nn.Module] = field(default_factory=list)
    """The module that was called, or those that a checkpointed function called."""
    last_layers: deque[nn.Module] = field(default_factory=lambda: deque(maxlen=_LAST_LAYERS))
    """The last modules with weights of their own that ran, in that order."""
    kept_attributes: list[tuple[nn.Module, str]] = field(default_factory=list)
    """Where modules left further results, such as an auxiliary loss."""
    differentiates: bool = False
    """Whether it takes a gradient itself, as a gradient penalty or the inner step of meta-learning does."""
    is_criterion: bool = False
    """Whether it is a loss with weights of its own, such as class centres: it has no layers, and gives mere numbers."""

    @property
    def models(self) -> list[nn.Module]:
        return [module for module in self.modules if next(compat.weights_of(module), None) is not None]

    def placeholders(self) -> Iterator[Placeholder]:
        for _, each in leaves(self.arguments, Placeholder):
            yield each

    def results(self, args: tuple[Any, ...], returned: Any) -> list[Tensor]:
        """Return the tensors that the call made, given what it was called with and what it returned."""
        if self.function is Tensor.__setitem__:
            return [args[0]]
        kept = [getattr(module, name, None) for module, name in self.kept_attributes]
        return [*tensors(returned), *tensors(kept)]

    def leading_here(self) -> list[Call]:
        """Return this call, after all those that it needs."""
        found = {self}
        waiting = [self]
        while waiting:
            earlier = {each.call for each in waiting.pop().placeholders() if isinstance(each, Result)} - found
            found |= earlier
            waiting += earlier
        return sorted(found, key=lambda call: call.order)


class Recording:
    """The calls that led to one backward pass."""

    def __init__(self, last: Call, loss: Result | None, place: Place) -> None:
        self.calls = last.leading_here()
        self.loss = loss
        self.place = place
        """Where backward was called."""
        self.optimizers: list[torch.optim.Optimizer] = []
        """The optimizers that stepped on this loss's gradients."""
        self.modules = list(dict.fromkeys(module for call in self.calls for module in call.modules))
        parts = [each for module in self.modules for each in module.modules()]
        # `torch.jit.freeze` takes a module's mode away.
        self.modes = {each: each.training for each in parts if hasattr(each, "training")}
        """Whether each module was in training mode."""

        given = [each for call in self.calls for each in _tensors_among(call.arguments)]
        owned = [each for module in self.modules for each in compat.weights_of(module)]
        self.weights = list(dict.fromkeys([*owned, *given]))
        """The weights that the loss may depend on, trained or not."""

    @property
    def is_whole(self) -> bool:
        """Whether every way from the weights to the loss was recorded."""
        inputs = (each for call in self.calls for each in call.placeholders() if isinstance(each, Input))
        return self.loss is not None and not any(each.has_lost_gradient for each in inputs)

    def heads(self) -> list[Call]:
        """Return the calls of models whose results reach the loss through no other model, the last first."""
        model_calls = [call for call in self.calls if call.models]
        scoring = [call for call in model_calls if not call.is_criterion] or model_calls
        needed: set[Call] = set()
        heads = []
        for call in reversed(scoring):
            if call not in needed:
                heads.append(call)
                needed.update(call.leading_here())
        return heads


def _tensors_among(arguments: Any) -> list[Tensor]:
    return [each for _, each in leaves(arguments, (Placeholder, Tensor)) if isinstance(each, Tensor)]
