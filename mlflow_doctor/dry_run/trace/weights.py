"""Gives each of the script's parameters a number, and writes down how it began."""

from __future__ import annotations

import weakref
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from mlflow_doctor.collect.torch import compat
from mlflow_doctor.collect.torch.call_tracer import running_modules
from mlflow_doctor.core.evidence.experiments import Place
from mlflow_doctor.dry_run.trace.places import Places
from mlflow_doctor.dry_run.trace.records import Weight
from mlflow_doctor.dry_run.trace.stream import TraceWriter
from mlflow_doctor.dry_run.trace.tensors import fingerprint, rounding_error


class Weights:
    """Numbers the parameters. One counts once an operation has used it with gradients on, or an optimizer holds it."""

    def __init__(self, writer: TraceWriter, places: Places) -> None:
        self._writer = writer
        self._places = places
        self._used = WeakIdKeyDictionary()
        self._last_written = WeakIdKeyDictionary()
        self._numbers = WeakIdKeyDictionary()
        self._count = 0
        self._has_parameters = False
        self.models: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()

    def is_weight(self, tensor: Tensor) -> bool:
        """Whether it is a Parameter or, in a script that has none, a plain tensor that gradients are taken for."""
        if compat.is_parameter(tensor):
            self._has_parameters = True
            return True
        return not self._has_parameters and tensor.requires_grad and tensor.is_leaf

    def note_write(self, weight: Tensor) -> None:
        if weight not in self._numbers:
            self._last_written[weight] = Place(self._places.here().lines)

    def note_use(self, weight: Tensor) -> None:
        if weight not in self._used:
            self._used[weight] = ""
            for model in running_modules()[:1]:
                self._used[weight] = type(model).__name__
                self._places.learn(model)
                self.models.add(model)

    def used(self) -> list[Tensor]:
        """Return the weights that have been used, in the order of their first use."""
        return list(self._used.keys())

    def numbers_of(self, weights: Iterable[Tensor]) -> dict[Tensor, int]:
        """Return the number of each. One that is new is written down as it is now."""
        numbers = {}
        for weight in weights:
            if weight not in self._numbers:
                self._numbers[weight] = self._count
                self._count += 1
                self._writer.write(self._describe(weight))
            numbers[weight] = self._numbers[weight]
        return numbers

    def _describe(self, weight: Tensor) -> Weight:
        return Weight(
            name=self._places.path_of(weight),
            model=self._used.get(weight, ""),
            shape=tuple(weight.shape),
            initial=fingerprint(whole(weight)),
            rounding_error=rounding_error(weight.dtype),
            place=self._last_written.get(weight, Place()),
        )


def whole(tensor: Tensor) -> Tensor:
    """Gather a tensor that is sharded between the ranks. They all do so at the same moment."""
    if type(tensor).__name__ == "DTensor":
        return tensor.detach().full_tensor()
    return tensor
