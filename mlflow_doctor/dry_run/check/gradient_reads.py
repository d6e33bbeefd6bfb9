"""Tells a forgotten optimizer step from a pass that measures gradients, which has to read them.

That takes a property on every parameter, so it is done only in a dry run, and only while no optimizer has stepped.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Parameter

from mlflow_doctor import events
from mlflow_doctor.core.evidence.measurement import Measurement
from mlflow_doctor.core.evidence.updates import UnreadGradients
from mlflow_doctor.observing import Graph, LoopObserver, is_a, listen, operations

_BATCHES_BEFORE = 3
"""Reads are watched once this many batches' gradients have been zeroed with no step."""
_BATCHES_WATCHED = 6
_GRAD: Any = torch.Tensor.grad


class GradientReads(LoopObserver):
    """Notes whether anything but `zero_grad` and our own code asks for a parameter's `grad`."""

    measures = (UnreadGradients,)

    def __init__(self) -> None:
        self._watched = 0
        self._was_read = False

    @listen(events.BackwardStarted, every=1)
    def count_batch(self, event: events.BackwardStarted) -> None:
        if self.loop.step or self.loop.discarded < _BATCHES_BEFORE or self._watched > _BATCHES_WATCHED:
            self.stop_watching()
            return
        if not self._watched:
            self._was_read = _asks_for_input_gradients(event.graph())
            Parameter.grad = property(self._read, _GRAD.__set__, _GRAD.__delete__)
        self._watched += 1

    def stop_watching(self) -> None:
        if "grad" in vars(Parameter):
            del Parameter.grad

    def _read(self, tensor: torch.Tensor) -> torch.Tensor | None:
        caller = sys._getframe(1)
        is_ours = caller.f_globals.get("__name__", "").startswith("mlflow_doctor.")
        if not is_ours and caller.f_code.co_name != "zero_grad":
            self._was_read = True
        return _GRAD.__get__(tensor)

    def measurements(self) -> Iterator[Measurement]:
        if self._watched > _BATCHES_WATCHED and not self._was_read:
            yield UnreadGradients(batches=_BATCHES_WATCHED)


def _asks_for_input_gradients(graph: Graph) -> bool:
    """Return whether a tensor that is no parameter gets a gradient, as the input does for a saliency map."""
    return not all(is_a(leaf.variable, Parameter) for leaf in graph.of(operations.LEAF))
