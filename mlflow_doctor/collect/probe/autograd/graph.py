"""Walks the autograd graph behind a loss, just before backward frees it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from mlflow_doctor.collect.probe.tensors import readable

_MOST_NODES = 50_000
_SHOWS_HOOKS = hasattr(getattr(torch._C._autograd, "SavedTensor", None), "unpack_hook")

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
_LAYERS = {**PRODUCTS, **dict.fromkeys(NORMS, "input"), **dict.fromkeys(EMBEDDINGS, "indices")}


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
    return unreshaped(node.next_functions[0][0])


def unreshaped(node: Any) -> Any:
    while node is not None and operation(node) in RESHAPES:
        node = node.next_functions[0][0]
    return node


def shape_of(node: Any) -> tuple[int, ...]:
    """Of the tensor that the node's operation returned."""
    return tuple(node._input_metadata[0].shape)


def saved(node: Any, name: str) -> Any:
    """A readable tensor that the node saved, or None. Unpacking one under a hook would run a checkpoint again."""
    if not _SHOWS_HOOKS:
        raise NotImplementedError("this torch does not say whether a saved tensor is safe to read")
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

    node: Any
    data: Any
    weight: Any


class Graph:
    """Holds the user's tensors, so it must not outlive the hook that made it."""

    def __init__(self, roots: Sequence[Any]) -> None:
        self.roots = [root.grad_fn for root in roots if getattr(root, "grad_fn", None) is not None]
        # This loop is much of what a sampled step costs, so it calls nothing of ours and looks up no attribute twice.
        consumer: dict[Any, Any] = {}
        by_class: defaultdict[type, list[Any]] = defaultdict(list)
        self._open: list[Any] = []
        """The nodes with an input from outside the graph."""
        stack = list(self.roots)
        for _ in range(_MOST_NODES):
            if not stack:
                break
            node = stack.pop()
            by_class[type(node)].append(node)
            for child, _ in node.next_functions:
                if child is None:
                    self._open.append(node)
                elif child not in consumer:
                    stack.append(child)
                    consumer[child] = node
                elif node._sequence_nr() < consumer[child]._sequence_nr():
                    consumer[child] = node
        self.consumer = consumer
        """For each node, the earliest in the forward pass that we found to use its result."""
        self.nodes: dict[str, list[Any]] = {}
        """By operation."""
        for kind, nodes in by_class.items():
            self.nodes.setdefault(_operation(kind.__name__), []).extend(nodes)
        self.is_compiled = "CompiledFunction" in self.nodes
        self.is_partial = bool(stack) or self.is_compiled or "CheckpointFunction" in self.nodes

    def of(self, *operations: str) -> list[Any]:
        return [node for name in operations for node in self.nodes.get(name, ())]

    def parameters(self) -> list[tuple[Any, int]]:
        """The parameters reached, each with the time of its first use. Inputs that require a gradient are left out."""
        return [
            (tensor, self.consumer[node]._sequence_nr())
            for node in self.nodes.get("AccumulateGrad", ())
            if type(tensor := node.variable) is torch.nn.Parameter or isinstance(tensor, torch.nn.Parameter)
        ]

    def entries(self) -> Iterator[Entry | None]:
        """In the order of the forward pass. None stands for one whose input cannot be read."""
        found = [node for node in dict.fromkeys(self._open) if operation(node) in _LAYERS and _takes_data(node)]
        found += self.of(*EMBEDDINGS)
        for node in sorted(found, key=lambda node: node._sequence_nr()):
            data, weight = saved(node, _LAYERS[operation(node)]), weight_of(node)
            if weight is not None:
                yield None if data is None else Entry(node, data, weight)


def _takes_data(node: Any) -> bool:
    name = operation(node)
    return name not in EMBEDDINGS and node.next_functions[name in ("Addmm", "Addmv")][0] is None


def weight_of(node: Any) -> Any:
    """The largest parameter that the node uses directly, or None."""
    found = []
    for child in map(unreshaped, inputs(node)):
        if child is not None and operation(child) == "AccumulateGrad":
            found.append(child.variable)
        elif child is not None and operation(child) == "SplitWithSizes":  # FSDP's flat parameter
            found += [leaf.variable for leaf in inputs(child) if operation(leaf) == "AccumulateGrad"]
    found = [each for each in found if isinstance(each, torch.nn.Parameter)]
    return max(found, key=torch.numel) if found else None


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
