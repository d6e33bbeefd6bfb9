"""What one pass of a replay gave, and how far the results of two passes lie apart."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mlflow_doctor.dry_run.experiments.losses import LossCall
from mlflow_doctor.dry_run.experiments.recording import Input
from mlflow_doctor.dry_run.trace.operations import name_of

Changes = Mapping[Any, Tensor]
"""New values, by Input. A number as the key gives new ids to that lookup, and leaves masks made from the old ones."""
NOTICEABLE = 1e-5
"""Rounding in float32 stays below this difference."""
_COMPARISONS = ("eq", "ne", "gt")
_MOST_FOR_A_QUANTILE = 65521


@dataclass
class Lookup:
    """A call of an embedding."""

    ids: Tensor
    vocabulary: int


@dataclass
class Pass:
    """The results of one pass."""

    output: Any = None
    """The model's main output. If it returns only a loss, that of its last layer. A very wide one is thinned."""
    is_from_layer: bool = False
    """Whether the output is a layer's, and not what the model returned."""
    outputs: list[Tensor] = field(default_factory=list)
    loss: Any = None
    losses: list[LossCall] = field(default_factory=list)
    lookups: list[Lookup] = field(default_factory=list)
    comparisons: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """Each matrix of integers that was compared with a number, and the mask that this gave."""
    given: dict[Input, Tensor] = field(default_factory=dict)
    """The tensor that stood for each input."""
    sources: dict[Input | int, Tensor] = field(default_factory=dict)
    """Tensors that receive the gradients of the inputs and the lookups, with the keys of `Changes`."""
    output_node: int | None = None
    """The output's node, if the pass was made into a graph."""

    def detach(self) -> None:
        """Let go of the autograd graph."""
        self.outputs = [each.detach() for each in self.outputs]
        if self.output is not None:
            self.output = self.output.detach()
        if self.loss is not None:
            self.loss = self.loss.detach()


class PassWatcher(TorchFunctionMode):
    """Notes the lookups, masks and losses of a pass, and makes its changes."""

    def __init__(self, found: Pass, changes: Changes, has_sources: bool) -> None:
        super().__init__()
        self.notes_lookups = True
        self._found = found
        self._changes = changes
        self._has_sources = has_sources

    def value_of(self, given: Input) -> Any:
        """Return a new copy of an input, as the model may change it in place."""
        value = self._changes.get(given, given.value).clone()
        if given.is_numpy:
            return value.numpy()
        self._found.given[given] = self._as_source(given, value)
        return self._found.given[given]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        found = self._found
        kwargs = kwargs or {}
        if func is torch.nn.functional.embedding and self.notes_lookups:
            number = len(found.lookups)
            lookup = Lookup(self._changes.get(number, args[0]), vocabulary=len(args[1]))
            found.lookups.append(lookup)
            return self._as_source(number, func(lookup.ids, *args[1:], **kwargs))

        result = func(*args, **kwargs)
        loss = LossCall.of(func, args, kwargs, result)
        if loss:
            del loss.arguments["input"]  # It may take gigabytes.
            found.losses.append(loss)
        elif name_of(func) in _COMPARISONS and type(args[-1]) is int and args[0].dim() == 2:
            found.comparisons.append((args[0], result))
        return result

    def _as_source(self, key: Input | int, value: Tensor) -> Tensor:
        if not (self._has_sources and value.is_floating_point() and value.layout == torch.strided):
            return value
        return value + self._found.sources.setdefault(key, torch.zeros_like(value, requires_grad=True))


def differences(before: Tensor, after: Tensor) -> Tensor:
    """Return each element's change as a share of the typical size. An infinite score, as under a mask, counts as 0."""
    before = before.detach().float().nan_to_num(0.0, 0.0, 0.0)
    after = after.detach().float().nan_to_num(0.0, 0.0, 0.0)
    some_sizes = before.abs().flatten()[:: before.numel() // _MOST_FOR_A_QUANTILE + 1]
    return (after - before).abs_() / some_sizes.quantile(0.75).clamp(min=1e-6)


def difference(before: Tensor, after: Tensor) -> float:
    """Return the largest of the `differences`."""
    if before.shape != after.shape:
        return math.inf
    if not before.numel() or before.layout != torch.strided:
        return 0.0
    return float(differences(before, after).max())
