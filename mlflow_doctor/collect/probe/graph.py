"""Walks the autograd graph behind a loss, just before backward frees it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from mlflow_doctor.collect.probe.tensors import readable

_MOST_NODES = 50_000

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
_LAYERS = {
    **PRODUCTS,
    **dict.fromkeys((*BATCH_NORMS, "NativeLayerNorm", "NativeGroupNorm"), "input"),
    **dict.fromkeys(("Embedding", "EmbeddingBag"), "indices"),
}


@cache
def _operation(class_name: str) -> str:
    return class_name.partition("Backward")[0]


def operation(node: Any) -> str:
    """Such as "Addmm"."""
    return _operation(type(node).__name__)


def inputs(node: Any) -> list[Any]:
    return [child for child, _ in node.next_functions if child is not None]


def source(node: Any) -> Any:
    """What computed the first input of a node, looking through reshapes."""
    node = node.next_functions[0][0]
    while node is not None and operation(node) in RESHAPES:
        node = node.next_functions[0][0]
    return node


def shape_of(node: Any) -> tuple[int, ...]:
    """Of the tensor that the node's operation returned."""
    return tuple(node._input_metadata[0].shape)


def saved(node: Any, name: str) -> Any:
    """A readable tensor that the node saved, or None. Unpacking one under a hook would run a checkpoint again."""
    try:
        if getattr(node, f"_raw_saved_{name}").unpack_hook is not None:
            return None
        tensor = getattr(node, f"_saved_{name}")
    except (AttributeError, RuntimeError):  # freed or changed in place, which backward is about to report itself
        return None
    return None if tensor is None else readable(tensor)


def saved_by_compiled(node: Any) -> list[Any]:
    """What a compiled region saved: inputs, weights and activations, with nothing to tell them apart."""
    slots = [slot for slot in node._raw_saved_tensors if slot.unpack_hook is None]
    tensors = (getattr(slot, "data", None) for slot in slots)
    return [found for each in tensors if each is not None and (found := readable(each)) is not None]


@dataclass(frozen=True)
class Entry:
    """A layer whose input came from outside the graph."""

    operation: str
    data: Any
    weight: Any


class Graph:
    """Holds the user's tensors, so it must not outlive the hook that made it."""

    def __init__(self, roots: Sequence[Any]) -> None:
        self.nodes: dict[str, list[Any]] = {}
        """By operation."""
        self.consumer: dict[Any, Any] = {}
        """For each node, the earliest in the forward pass that we found to use its result."""
        stack = [root.grad_fn for root in roots if getattr(root, "grad_fn", None) is not None]
        self.roots = list(stack)
        while stack and len(self.consumer) < _MOST_NODES:
            node = stack.pop()
            self.nodes.setdefault(_operation(type(node).__name__), []).append(node)
            for child, _ in node.next_functions:
                if child is not None:
                    if child not in self.consumer:
                        stack.append(child)
                        self.consumer[child] = node
                    elif node._sequence_nr() < self.consumer[child]._sequence_nr():
                        self.consumer[child] = node
        self.is_compiled = "CompiledFunction" in self.nodes
        self.is_partial = bool(stack) or self.is_compiled or "CheckpointFunction" in self.nodes

    def of(self, *operations: str) -> list[Any]:
        return [node for name in operations for node in self.nodes.get(name, ())]

    def parameters(self) -> list[tuple[Any, int]]:
        """The parameters reached, each with the time of its first use. Inputs that require a gradient are left out."""
        return [
            (node.variable, self.consumer[node]._sequence_nr())
            for node in self.of("AccumulateGrad")
            if isinstance(node.variable, torch.nn.Parameter)
        ]

    def entries(self) -> Iterator[Entry | None]:
        """In the order of the forward pass. None stands for one whose input cannot be read."""
        found = [node for node in self.of(*_LAYERS) if _takes_data(node)]
        for node in sorted(found, key=lambda node: node._sequence_nr()):
            data, weight = saved(node, _LAYERS[operation(node)]), weight_of(node)
            if weight is not None:
                yield None if data is None else Entry(operation(node), data, weight)


def _takes_data(node: Any) -> bool:
    name = operation(node)
    return name.startswith("Embedding") or node.next_functions[name in ("Addmm", "Addmv")][0] is None


def weight_of(node: Any) -> Any:
    """The largest parameter that the node uses directly, or None."""
    found = []
    for child in inputs(node):
        while child is not None and operation(child) in RESHAPES:
            child = child.next_functions[0][0]
        if child is not None and operation(child) == "AccumulateGrad":
            found.append(child.variable)
        elif child is not None and operation(child) == "SplitWithSizes":  # FSDP's flat parameter
            found += [leaf.variable for leaf in inputs(child) if operation(leaf) == "AccumulateGrad"]
    return max((each for each in found if isinstance(each, torch.nn.Parameter)), key=torch.numel, default=None)


def weight_before(node: Any, most_hops: int = 6) -> Any:
    """The parameter of the nearest layer that leads to this node, or None."""
    level = [node]
    for _ in range(most_hops):
        for each in level:
            if operation(each) != "CompiledFunction" and (weight := weight_of(each)) is not None:
                return weight
        level = [child for each in level for child in inputs(each)][:8]
    return None


def as_roots(given: Any) -> Any:
    """What backward was called on, as a sequence. A generator is left unread."""
    return [given] if isinstance(given, torch.Tensor) else given if isinstance(given, list | tuple) else []
