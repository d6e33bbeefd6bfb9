"""The function mode under which a traced script runs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mlflow_doctor.collect.torch import compat
from mlflow_doctor.collect.torch.call_tracer import running_modules
from mlflow_doctor.dry_run.trace.operations import OperationGraph, name_of, tensors_in
from mlflow_doctor.dry_run.trace.places import Places, callers_of_model, outermost_call
from mlflow_doctor.dry_run.trace.records import Evaluation, Result
from mlflow_doctor.dry_run.trace.stream import TraceWriter
from mlflow_doctor.dry_run.trace.tensors import fingerprint, pooled_fingerprint, rounding_error, signs, unseen
from mlflow_doctor.dry_run.trace.weights import Weights

_MOST_NODES = 20_000
_MOST_NODES_WITHOUT_GRADIENTS = 3_000
"""A rollout or a validation may come before a step. Of those, only the first operations are kept."""
_EVALUATIONS_OF_A_LINE = 2
_TF32_ROUNDING_ERROR = 2.0**-11


class TraceMode(TorchFunctionMode):
    """Notes the use of weights, nudges results, and builds the graph of a detailed step or of an evaluation."""

    def __init__(self, writer: TraceWriter, places: Places, weights: Weights) -> None:
        super().__init__()
        self.step = 0
        self.nudge = 0.0
        self.is_detailed = False
        self.graph: OperationGraph[Result] | None = None
        """The graph of the present step. It begins with the first use of a weight."""
        self.rounding_error = 0.0
        self.is_paused = False
        self._writer = writer
        self._places = places
        self._weights = weights
        self._nodes_without_gradients = 0
        self._evaluation: _Evaluating | None = None
        self._evaluated_at: dict[tuple[str, ...], set[int]] = {}

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was_paused = self.is_paused
        self.is_paused = True
        try:
            yield
        finally:
            self.is_paused = was_paused

    def take_graph(self) -> OperationGraph[Result] | None:
        graph = self.graph
        self.graph = None
        self._nodes_without_gradients = 0
        return graph

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_paused:
            return func(*args, **kwargs)
        given = list(tensors_in([*args, *kwargs.values()]))
        weights = [each for each in given if self._weights.is_weight(each)]
        if weights and given[0] is weights[0] and _writes(func):
            self._weights.note_write(weights[0])
            return func(*args, **kwargs)
        if weights and _computes(func):
            self._note_use(weights)

        def call() -> Any:
            result = func(*args, **kwargs)
            if weights and torch.is_grad_enabled():
                self._round(result)
            return result

        graph = self._graph_for_this_operation()
        if graph is None:
            return call()
        return graph.add(func, args, kwargs, call)

    def end_evaluation(self) -> None:
        evaluation = self._evaluation
        self._evaluation = None
        if evaluation is not None and evaluation.graph.nodes:
            self._writer.write(Evaluation(self.step, evaluation.graph.nodes))

    def _note_use(self, weights: list[Tensor]) -> None:
        if torch.is_grad_enabled():
            for weight in weights:
                self._weights.note_use(weight)
        elif self._evaluation is None and self.step:
            self._begin_evaluation()
        is_in_step = torch.is_grad_enabled() or bool(running_modules())
        if self.is_detailed and self.graph is None and is_in_step:
            self.graph = OperationGraph(self._places, _summarise, with_gradients=True)

    def _begin_evaluation(self) -> None:
        """Trace this call of a model in eval mode, if the script has hardly called one from this line before."""
        models = running_modules()
        if not models or compat.is_in_training(models[0]):
            return
        steps = self._evaluated_at.setdefault(callers_of_model(), set())
        if self.step not in steps and len(steps) < _EVALUATIONS_OF_A_LINE:
            steps.add(self.step)
            self._evaluation = _Evaluating(OperationGraph(self._places, _summarise), outermost_call())

    def _graph_for_this_operation(self) -> OperationGraph[Result] | None:
        if self._evaluation is not None:
            is_same_call = outermost_call() is self._evaluation.call
            if is_same_call and len(self._evaluation.graph.nodes) < _MOST_NODES:
                return self._evaluation.graph
            self.end_evaluation()
        if self.graph is None or len(self.graph.nodes) >= _MOST_NODES:
            return None
        if not torch.is_grad_enabled():
            self._nodes_without_gradients += 1
            if self._nodes_without_gradients > _MOST_NODES_WITHOUT_GRADIENTS:
                return None
        return self.graph

    def _round(self, returned: Any) -> None:
        """Note how coarsely a layer's result is rounded, and nudge it."""
        result = next(tensors_in(returned), None)
        if result is None or result.grad_fn is None or not result.is_floating_point():
            return
        self.rounding_error = max(self.rounding_error, rounding_error(result.dtype))
        if result.is_cuda and compat.allows_tf32():
            self.rounding_error = max(self.rounding_error, _TF32_ROUNDING_ERROR)

        base = compat.base_of(result)
        is_own_memory = base is None or base.grad_fn is not None
        if self.nudge and is_own_memory and result.dim() and type(result) is Tensor and not result.is_sparse:
            with unseen():
                result.data.mul_(1 + self.nudge * signs(result.shape[-1], result.device))


@dataclass
class _Evaluating:
    graph: OperationGraph[Result]
    call: FrameType | None


def _summarise(tensor: Tensor) -> Result:
    return Result(fingerprint(tensor), pooled_fingerprint(tensor))


def _writes(function: Any) -> bool:
    """Whether the function may give its first argument other values, as an initialiser or a load does."""
    name = name_of(function)
    is_in_place = name.endswith("_") and name not in ("requires_grad_", "share_memory_")
    return is_in_place or name in ("data", "setitem")


def _computes(function: Any) -> bool:
    """Whether the function does more than look at a weight or move it."""
    is_attribute = getattr(function, "__name__", "") in ("__get__", "__set__")
    name = name_of(function)
    if name in ("T", "mT"):
        return True
    return not is_attribute and name not in _HANDLING


_HANDLING = frozenset(
    {"size", "dim", "numel", "to", "cpu", "cuda", "detach", "is_floating_point", "is_complex", "hash", "deepcopy"}
    | {
        "requires_grad_",
        "register_hook",
        "element_size",
        "data_ptr",
        "stride",
        "len",
        "_has_compatible_shallow_copy_type",
    }
)
