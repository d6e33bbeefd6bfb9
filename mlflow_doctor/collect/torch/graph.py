"""A bounded copy of the autograd graph behind a loss, made just before backward frees it."""

from __future__ import annotations

import heapq
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from mlflow_doctor.collect.loop.stack import stack_bytes
from mlflow_doctor.collect.loop.values import is_a
from mlflow_doctor.collect.torch import compat
from mlflow_doctor.collect.torch.tensors import readable

_MOST_NODES = 10_000
_MOST_DEPTH, _STACK_BYTES_A_LEVEL = 3000, 2048
"""A node that Python has seen is freed by recursion, with under 500 bytes of stack a level. A longer chain of them
than the stack can hold ends the process, so the walk stops far short of that."""
_MOST_INPUTS, _MOST_HOPS = 2048, 24

RESHAPES = frozenset(
    {
        "View", "UnsafeView", "Reshape", "ReshapeAlias", "T", "Transpose", "Permute", "Squeeze", "Unsqueeze", "Clone",
        "ToCopy", "Alias", "Slice", "Select", "Index",
    }
)  # fmt: skip
"""Operations that move values or pick among them, and compute nothing."""
PRODUCTS = {
    "Addmm": "mat1", "Mm": "self", "Mv": "self", "Addmv": "mat", "Linear": "self", "Convolution": "input",
    "MkldnnRnnLayer": "input", "CudnnRnn": "input",
}  # fmt: skip
"""Layers that multiply their input by a weight, with the name under which they save that input."""
BATCH_NORMS = ("NativeBatchNorm", "CudnnBatchNorm", "MiopenBatchNorm", "NativeBatchNormLegit")
NORMS = (*BATCH_NORMS, "NativeLayerNorm", "NativeGroupNorm")
EMBEDDINGS = ("Embedding", "EmbeddingBag")
RECURRENT = ("MkldnnRnnLayer", "CudnnRnn")
CLASSIFICATION = ("NllLoss", "NllLoss2D")
WITH_TARGET = (
    *CLASSIFICATION, "MseLoss", "SmoothL1Loss", "HuberLoss", "BinaryCrossEntropy", "BinaryCrossEntropyWithLogits",
    "SoftMarginLoss",
)  # fmt: skip
LEAF, COMPILED = "AccumulateGrad", "CompiledFunction"
_LAYERS = {**PRODUCTS, **dict.fromkeys(NORMS, "input"), **dict.fromkeys(EMBEDDINGS, "indices")}


class Node:
    """One operation. `NO_NODE` stands for whatever is outside the graph or beyond the walk, and is false."""

    __slots__ = ("_function", "consumer", "depth", "operands", "operation", "order")

    def __init__(self, function: Any, operation: str, order: int) -> None:
        self._function = function
        self.operation = operation
        """Such as "Addmm"."""
        self.order = order
        """Rises along the forward pass."""
        self.operands: Sequence[Node] = ()
        self.consumer: Node = self
        """The earliest operation that uses its result."""
        self.depth = 0

    def __bool__(self) -> bool:
        return self._function is not None

    @property
    def inputs(self) -> list[Node]:
        """The operands that are in the graph."""
        return [each for each in self.operands if each]

    @property
    def first(self) -> Node:
        return self.operands[0] if self.operands else NO_NODE

    @property
    def source(self) -> Node:
        """What computed the first operand, looking through reshapes."""
        return self.first.unreshaped()

    def unreshaped(self) -> Node:
        node = self
        while node.operation in RESHAPES:
            node = node.first
        return node

    def user(self, *passing: str) -> Node:
        """The consumer, looking through reshapes and these operations."""
        node = self.consumer
        while node.operation in RESHAPES or node.operation in passing:
            node = node.consumer
        return node

    @property
    def shape(self) -> tuple[int, ...]:
        """Of its result."""
        return tuple(compat.result_metadata(self._function).shape) if self else ()

    @property
    def dtype(self) -> Any:
        return compat.result_metadata(self._function).dtype

    @property
    def variable(self) -> Any:
        return self._function.variable if self.operation == LEAF else None

    def setting(self, name: str) -> Any:
        return compat.saved_setting(self._function, name)

    def saved(self, name: str) -> Any:
        """A readable tensor that the operation saved for backward, or None."""
        return readable(compat.saved_tensor(self._function, name))

    def all_saved(self) -> list[Any]:
        """What a compiled region saved: inputs, weights and activations, with nothing to tell them apart."""
        return [found for each in compat.saved_tensors(self._function) if (found := readable(each)) is not None]

    def lifetime(self) -> weakref.ref[Any]:
        """A reference that dies with the operation. Autograd's nodes cannot be referred to weakly themselves."""
        return weakref.ref(self._function.metadata.setdefault("mlflow-doctor", set()))

    def feeds_the_loss(self) -> bool:
        """Whether no layer comes between it and the loss."""
        node = self
        for _ in range(_MOST_HOPS):
            if not (node := node.consumer):
                return True
            is_layer = node.operation in PRODUCTS and (node.operation != "Mm" or node.weight() is not None)
            if is_layer or node.operation == COMPILED:
                break
        return False

    def weight(self) -> Any:
        """The largest parameter that the operation uses directly, or None."""
        sources = [] if self.operation == COMPILED else [each.unreshaped() for each in self.operands]
        # FSDP splits its flat parameter.
        leaves = [
            leaf for each in sources for leaf in (each.operands if each.operation == "SplitWithSizes" else [each])
        ]
        found = [each.variable for each in leaves if compat.is_parameter(each.variable)]
        return max(found, key=torch.numel) if found else None

    def weight_before(self, most_hops: int = 8) -> Any:
        """The parameter of the nearest layer that leads to this operation, or None."""
        level = [self]
        for _ in range(most_hops):
            for each in level:
                if (weight := each.weight()) is not None:
                    return weight
            level = [child for each in level for child in each.inputs][:8]
        return None


NO_NODE = Node(None, "", 0)


@dataclass(frozen=True)
class Entry:
    """A layer whose input came from outside the graph."""

    node: Node
    data: Any
    """None if it cannot be read."""
    weight: Any


class Graph:
    """It holds the user's tensors until `release` is called."""

    def __init__(self, losses: Sequence[Any]) -> None:
        self.nodes: dict[str, list[Node]] = {}
        """By operation, from the loss backwards."""
        self._is_cut = False
        self.roots = self._walk([each.grad_fn for each in losses if is_a(each, torch.Tensor) and each.grad_fn])
        self.is_compiled = COMPILED in self.nodes
        self.is_partial = self._is_cut or self.is_compiled or "CheckpointFunction" in self.nodes
        leaves = [(each.variable, each.consumer.order) for each in self.of(LEAF)]
        self._parameters = [pair for pair in leaves if compat.is_parameter(pair[0])]

    def _walk(self, functions: list[Any]) -> list[Node]:
        """Visit the latest operation first, so that a node's depth is final before its operands are touched."""
        known: dict[Any, Node] = {}
        waiting: list[tuple[int, int, Node]] = []
        deepest = min(_MOST_DEPTH, stack_bytes() // _STACK_BYTES_A_LEVEL)

        def meet(function: Any) -> Node:
            node = known[function] = Node(
                function, _operation(type(function).__name__), compat.creation_order(function)
            )
            node.consumer = NO_NODE
            self.nodes.setdefault(node.operation, []).append(node)
            if node.operation != LEAF:
                heapq.heappush(waiting, (-node.order, len(known), node))
            return node

        roots = [meet(each) for each in dict.fromkeys(functions[:_MOST_INPUTS])]
        while waiting and len(known) < _MOST_NODES:
            node = heapq.heappop(waiting)[2]
            if node.depth >= deepest or len(edges := node._function.next_functions) > _MOST_INPUTS:
                self._is_cut = True
                continue
            node.operands = operands = []
            for function, _ in edges:
                if function is None:
                    operands.append(NO_NODE)
                    continue
                operands.append(child := known[function] if function in known else meet(function))
                child.consumer = node
                if child.depth <= node.depth:
                    child.depth = node.depth + 1
        self._is_cut |= bool(waiting)
        return roots

    def release(self) -> None:
        """Nodes refer to each other in circles, which would keep the user's graph until the next collection."""
        for nodes in self.nodes.values():
            for node in nodes:
                node._function, node.operands, node.consumer = None, (), NO_NODE
        self.nodes, self.roots, self._parameters = {}, [], []

    def of(self, *operations: str) -> list[Node]:
        return [node for name in operations for node in self.nodes.get(name, ())]

    def parameters(self) -> list[tuple[Any, int]]:
        """The parameters reached, each with the order of its first use. Inputs that require a gradient are left out."""
        return list(self._parameters)

    def entries(self) -> Iterator[Entry]:
        """In the order of the forward pass."""
        for node in sorted(filter(_takes_data, self.of(*_LAYERS)), key=lambda node: node.order):
            if (weight := node.weight()) is not None:
                yield Entry(node, node.saved(_LAYERS[node.operation]), weight)


@cache
def _operation(class_name: str) -> str:
    return class_name.partition("Backward")[0]


def _takes_data(node: Node) -> bool:
    if node.operation in EMBEDDINGS or not node.operands:
        return bool(node.operands)
    return not node.operands[node.operation in ("Addmm", "Addmv")]
