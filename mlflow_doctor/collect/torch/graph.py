"""A bounded copy of the autograd graph behind a loss, made just before backward frees it."""

from __future__ import annotations

import heapq
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node as AutogradNode

from mlflow_doctor.collect.loop.stack import stack_bytes
from mlflow_doctor.collect.loop.values import is_a
from mlflow_doctor.collect.torch import compat
from mlflow_doctor.collect.torch import operations as ops
from mlflow_doctor.collect.torch.tensors import readable

_MOST_NODES = 10_000
_MOST_DEPTH = 3000
_STACK_BYTES_A_LEVEL = 2048
"""A node that Python has seen is freed by recursion, with under 500 bytes of stack a level. A longer chain of them
than the stack can hold ends the process, so the walk stops far short of that."""
_MOST_INPUTS = 2048
_MOST_HOPS = 24
_WIDEST_SEARCH = 8
_MUCH_LARGER = 4
_LAYERS = {**ops.PRODUCTS, **dict.fromkeys(ops.NORMS, "input"), **dict.fromkeys(ops.EMBEDDINGS, "indices")}
"""The operations that have a weight, each with the name under which it saves its input."""


class Node:
    """One operation. `NO_NODE` stands for whatever is outside the graph or beyond the walk, and is false."""

    __slots__ = ("_function", "consumer", "depth", "operands", "operation", "order")

    def __init__(self, function: AutogradNode, operation: str, order: int) -> None:
        self._function = function
        self.operation = operation
        """Autograd's name for it, such as "Addmm"."""
        self.order = order
        """It rises along the forward pass."""
        self.operands: Sequence[Node] = ()
        self.consumer: Node = self
        """The earliest operation that uses its result."""
        self.depth = 0

    def __bool__(self) -> bool:
        return self._function is not None

    @property
    def inputs(self) -> list[Node]:
        """The operands that are in the graph."""
        return [operand for operand in self.operands if operand]

    @property
    def first(self) -> Node:
        """Its first operand."""
        if not self.operands:
            return NO_NODE
        return self.operands[0]

    @property
    def source(self) -> Node:
        """What computed the first operand, looking through reshapes."""
        return self.first.unreshaped()

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of its result."""
        if not self:
            return ()
        return compat.result_shape(self._function, self._later_functions())

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of its result."""
        return compat.result_dtype(self._function)

    @property
    def variable(self) -> Tensor | None:
        """The tensor whose gradient it accumulates, if it is a leaf."""
        if self.operation != ops.LEAF:
            return None
        return self._function.variable

    def has_dtype(self, dtype: torch.dtype) -> bool:
        """Return whether its result is known to have this dtype. An older torch does not always show that."""
        try:
            return bool(self) and self.dtype is dtype
        except compat.TorchTooOld:
            return False

    def unreshaped(self) -> Node:
        """Return this operation, or if it is a reshape, the one that computed the values."""
        node = self
        while node.operation in ops.RESHAPES:
            node = node.first
        return node

    def user(self, *passing: str) -> Node:
        """Return the consumer, looking through reshapes and these operations."""
        node = self.consumer
        while node.operation in ops.RESHAPES or node.operation in passing:
            node = node.consumer
        return node

    def consumers(self, most: int = _MOST_NODES) -> Iterator[Node]:
        """Yield its consumer, that one's, and so on towards the loss."""
        node = self.consumer
        for _ in range(most):
            if not node:
                return
            yield node
            node = node.consumer

    def setting(self, name: str) -> Any:
        """Return an argument that is not a tensor, such as `dim`, or None."""
        return compat.saved_setting(self._function, name)

    def saved(self, name: str) -> Tensor | None:
        """Return a readable tensor that the operation saved for backward, or None."""
        return readable(compat.saved_tensor(self._function, name))

    def all_saved(self) -> list[Tensor]:
        """Return what a compiled region saved: inputs, weights and activations, with nothing to tell them apart."""
        tensors = map(readable, compat.saved_tensors(self._function))
        return [tensor for tensor in tensors if tensor is not None]

    def lifetime(self) -> weakref.ref[object]:
        """Return a reference that dies with the operation. Autograd's nodes cannot be referred to weakly themselves."""
        return weakref.ref(self._function.metadata.setdefault("mlflow-doctor", set()))

    def feeds_the_loss(self) -> bool:
        """Return whether no layer comes between it and the loss."""
        later = list(self.consumers(_MOST_HOPS))
        return len(later) < _MOST_HOPS and not any(node._may_be_layer() for node in later)

    def weight(self) -> Tensor | None:
        """Return the largest parameter that the operation uses directly, or None."""
        if self.operation == ops.COMPILED:
            return None
        leaves: list[Node] = []
        for operand in self.operands:
            source = operand.unreshaped()
            if source.operation == "SplitWithSizes":  # FSDP splits its flat parameter.
                leaves += source.operands
            else:
                leaves.append(source)
        parameters = [leaf.variable for leaf in leaves if compat.is_parameter(leaf.variable)]
        return max(parameters, key=torch.numel, default=None)

    def weight_before(self, most_hops: int = 8) -> Tensor | None:
        """Return the parameter of the nearest layer that leads to this operation, or None."""
        level = [self]
        for _ in range(most_hops):
            for node in level:
                weight = node.weight()
                if weight is not None:
                    return weight
            level = [operand for node in level for operand in node.inputs][:_WIDEST_SEARCH]
        return None

    def _may_be_layer(self) -> bool:
        if self.operation == "Mm":  # It may also be a product of two activations.
            return self.weight() is not None
        return self.operation in ops.PRODUCTS or self.operation == ops.COMPILED

    def _later_functions(self) -> Iterator[AutogradNode]:
        for node in self.consumers(_MOST_HOPS):
            yield node._function


NO_NODE = Node(None, "", 0)


@dataclass(frozen=True)
class Entry:
    """A layer whose input came from outside the graph."""

    node: Node
    data: Tensor | None
    """That input, or None if it cannot be read."""
    weight: Tensor


class Graph:
    """The operations behind some losses. It holds the user's tensors until `release` is called."""

    def __init__(self, losses: Sequence[object]) -> None:
        self.nodes: dict[str, list[Node]] = {}
        """By operation, from the loss backwards."""
        self._is_cut = False
        tensors: list[Tensor] = [loss for loss in losses if is_a(loss, Tensor)]
        self.roots = self._walk([tensor.grad_fn for tensor in tensors if tensor.grad_fn])
        self.is_compiled = ops.COMPILED in self.nodes
        self.is_partial = self._is_cut or self.is_compiled or "CheckpointFunction" in self.nodes
        leaves = [(leaf.variable, leaf.consumer.order) for leaf in self.of(ops.LEAF)]
        self._parameters = [(tensor, order) for tensor, order in leaves if compat.is_parameter(tensor)]

    def of(self, *operations: str) -> list[Node]:
        """Return the nodes of these operations."""
        return [node for name in operations for node in self.nodes.get(name, ())]

    def parameters(self) -> list[tuple[Tensor, int]]:
        """Return the parameters that it reaches, each with the order of its first use."""
        return list(self._parameters)

    def entries(self) -> Iterator[Entry]:
        """Yield the layers that take data, in the order of the forward pass."""
        for node in sorted(filter(_takes_data, self.of(*_LAYERS)), key=lambda node: node.order):
            weight = node.weight()
            if weight is not None:
                yield Entry(node, node.saved(_LAYERS[node.operation]), weight)

    def targets(self) -> list[Tensor]:
        """Return the targets of its losses, as far as they can be read."""
        targets = [node.saved("target") for node in self.of(*ops.WITH_TARGET)]
        return [target for target in targets if target is not None]

    def inputs(self) -> list[Tensor]:
        """Return the data that enters its layers, or nothing if any of that cannot be read."""
        inputs = [entry.data for entry in self.entries()]
        if inputs and all(data is not None for data in inputs):
            return inputs
        if not self.targets():
            return []
        # Among what a compiled region saved, only a slice of something much larger can be told to be data.
        saved = [tensor for node in self.of(ops.COMPILED) for tensor in node.all_saved()]
        matrices = [tensor for tensor in saved if tensor.dim() > 1 and not tensor.requires_grad]
        return [tensor for tensor in matrices if times_in_storage([tensor]) >= _MUCH_LARGER]

    def release(self) -> None:
        """Break the circles between nodes, which would keep the user's graph until the next collection of garbage."""
        for nodes in self.nodes.values():
            for node in nodes:
                node._function = None
                node.operands = ()
                node.consumer = NO_NODE
        self.nodes = {}
        self.roots = []
        self._parameters = []

    def _walk(self, functions: list[AutogradNode]) -> list[Node]:
        """Return the roots. The latest operation is visited first, so its depth is final before its operands' are."""
        known: dict[AutogradNode, Node] = {}
        waiting: list[tuple[int, int, Node]] = []
        deepest = min(_MOST_DEPTH, stack_bytes() // _STACK_BYTES_A_LEVEL)

        def meet(function: AutogradNode) -> Node:
            node = Node(function, _operation(type(function).__name__), compat.creation_order(function))
            node.consumer = NO_NODE
            known[function] = node
            self.nodes.setdefault(node.operation, []).append(node)
            if node.operation != ops.LEAF:
                heapq.heappush(waiting, (-node.order, len(known), node))
            return node

        def operand_of(consumer: Node, function: AutogradNode | None) -> Node:
            if function is None:
                return NO_NODE
            operand = known.get(function)
            if operand is None:
                operand = meet(function)
            operand.consumer = consumer
            operand.depth = max(operand.depth, consumer.depth + 1)
            return operand

        roots = [meet(function) for function in dict.fromkeys(functions[:_MOST_INPUTS])]
        while waiting and len(known) < _MOST_NODES:
            _, _, node = heapq.heappop(waiting)
            if node.depth >= deepest:
                self._is_cut = True
                continue
            edges = node._function.next_functions
            if len(edges) > _MOST_INPUTS:
                self._is_cut = True
                continue
            node.operands = [operand_of(node, function) for function, _ in edges]
        if waiting:
            self._is_cut = True
        return roots


def times_in_storage(tensors: Sequence[Tensor]) -> int:
    """Return how many times the first tensor, with those of the others that share its storage, would fit in that."""
    storage = compat.storage_id(tensors[0])
    slices = {tensor.storage_offset(): tensor for tensor in tensors if compat.storage_id(tensor) == storage}
    return tensors[0].untyped_storage().nbytes() // sum(map(_bytes_spanned, slices.values()))


def _bytes_spanned(tensor: Tensor) -> int:
    elements = max((size * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)), default=1)
    return max(1, elements) * tensor.element_size()


@cache
def _operation(class_name: str) -> str:
    return class_name.partition("Backward")[0]


def _takes_data(layer: Node) -> bool:
    if not layer.operands:
        return False
    if layer.operation in ops.EMBEDDINGS:
        return True
    if layer.operation in ("Addmm", "Addmv"):  # Their first operand is the bias.
        return not layer.operands[1]
    return not layer.operands[0]
