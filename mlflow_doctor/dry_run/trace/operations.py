"""Builds the graph of the operations that a script, or a replay of it, computes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Generic

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from mlflow_doctor.collect.torch import compat
from mlflow_doctor.core.evidence.experiments import Place
from mlflow_doctor.dry_run.trace.graph import GIVEN, WEIGHT, Node, Summary
from mlflow_doctor.dry_run.trace.places import Places
from mlflow_doctor.dry_run.trace.tensors import fingerprint, unseen

_LARGEST_GIVEN = 1 << 24
"""The most values in a given tensor that is summarised. A larger tensor from outside is a whole dataset."""
_READ_ONLY_THE_SHAPE = ("_like", "_as", "new_")


class OperationGraph(TorchFunctionMode, Generic[Summary]):
    """Gets a node for each result of each function of torch: while it is entered, or when it is told by `add`."""

    def __init__(
        self, places: Places, summarise: Callable[[Tensor], Summary | None], with_gradients: bool = False
    ) -> None:
        super().__init__()
        self.nodes: list[Node[Summary]] = []
        self._places = places
        self._summarise = summarise
        self._with_gradients = with_gradients
        self._known = WeakIdKeyDictionary()
        """Each tensor's node, and its version when that was made."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.add(func, args, kwargs or {}, lambda: func(*args, **(kwargs or {})))

    def add(self, function: Any, args: Any, kwargs: Mapping[str, Any], call: Callable[[], Any]) -> Any:
        """Make the call, and add its results."""
        with unseen():
            given = list(tensors_in([*args, *kwargs.values()]))
            if not _may_return_tensor(function):
                given = []
            place = functools.cache(self._places.here)
            parents = [self._node_of(tensor, place) for tensor in given]
        returned = call()

        results = list(tensors_in(returned))
        if function is Tensor.__setitem__:
            results = given[:1]
        for result in results:
            if self.number_of(result) is None:
                self._add_node(name_of(function), result, place(), parents)
        return returned

    def number_of(self, tensor: Tensor) -> int | None:
        """Return the node of a tensor that has not changed since it got one."""
        number, version = self._known.get(tensor, (None, None))
        with unseen():
            if number is None or version != compat.version(tensor):
                return None
        return int(number)

    def computed_from(self, tensors: Iterable[Tensor]) -> list[int]:
        """Return, in order, the nodes of these tensors and of all that their values went into."""
        reached = {self.number_of(tensor) for tensor in tensors}
        for number, node in enumerate(self.nodes):
            if reached.intersection(node.parents) and not any(part in node.name for part in _READ_ONLY_THE_SHAPE):
                reached.add(number)
        return sorted(number for number in reached if number is not None)

    def weights(self) -> list[tuple[Tensor, int]]:
        """Return each weight that was used, with its node."""
        return [(each, number) for each, (number, _) in self._known.items() if self.nodes[number].name == WEIGHT]

    def _node_of(self, tensor: Tensor, place: Callable[[], Place]) -> int:
        number = self.number_of(tensor)
        if number is not None:
            return number
        if compat.is_parameter(tensor):
            return self._add_node(WEIGHT, tensor, place(), [])
        if tensor in self._known:  # It was changed through a view.
            return self._add_node("copy_", tensor, place(), [self._known[tensor][0]])
        return self._add_node(GIVEN, tensor, place(), [])

    def _add_node(self, name: str, tensor: Tensor, place: Place, parents: list[int]) -> int:
        with unseen():
            node: Node[Summary] = Node(name, place, _shape_of(tensor), None, parents)
            node.is_from_weights = name == WEIGHT or any(self.nodes[parent].is_from_weights for parent in parents)
            node.has_gradient = tensor.requires_grad
            if name != GIVEN or tensor.numel() <= _LARGEST_GIVEN:
                node.summary = self._summarise(tensor)
            if self._with_gradients and tensor.grad_fn is not None:
                tensor.register_hook(functools.partial(_note_gradient, node))
            self._known[tensor] = len(self.nodes), compat.version(tensor)
        self.nodes.append(node)
        return len(self.nodes) - 1


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Yield the tensors among the arguments or the results of a function of torch."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        for each in value:
            yield from tensors_in(each)


def name_of(function: Any) -> str:
    """Return a function's name, or that of the attribute which it reads."""
    name = str(getattr(function, "__name__", type(function).__name__))
    if name == "__get__":
        return str(function.__self__.__name__)
    return name.removeprefix("__").removesuffix("__")


def _may_return_tensor(function: Any) -> bool:
    """Whether the function may compute with a tensor. Reading its size or type does not count."""
    return name_of(function) not in ("shape", "size", "dim", "ndim", "len", "numel", "dtype", "device", "requires_grad")


def _shape_of(tensor: Tensor) -> tuple[int, ...]:
    if tensor.is_nested:
        return ()
    return tuple(tensor.shape)


def _note_gradient(node: Node[Any], gradient: Tensor | None) -> None:
    if gradient is not None:
        node.gradient = fingerprint(gradient)
