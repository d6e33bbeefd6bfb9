"""Reads from the autograd graph which positions of a sequence can see which."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from mlflow_doctor.collect.torch.graph import CLASSIFICATION, EMBEDDINGS, NORMS, PRODUCTS, RECURRENT, Graph, Node
from mlflow_doctor.collect.torch.tensors import as_array

_BLOCKED = -1000
"""An additive mask at or under this leaves no weight."""
_EDGES = 2
"""Padding lets one position of a row see backwards and not forwards. A causal mask does that to each position."""
_SHIFTS = ("Cat", "ConstantPadNd", "Roll", "CopySlices", "Convolution")
_MOST_LAYERS, _MOST_HOPS = 4, 16


@dataclass(frozen=True)
class Attention:
    is_causal: bool
    hides_keys: bool
    """Its mask hides more than the future, as one for padding does."""


def attention_layers(graph: Graph, length: int) -> list[Attention]:
    """The first and the last few layers of self-attention over that many positions, in the order that they ran."""
    names = [name for name in graph.nodes if name.startswith("ScaledDotProduct") or name in ("Softmax", "SafeSoftmax")]
    nodes = sorted(graph.of(*names), key=lambda node: node.order)
    found = (_read(node, length) for node in nodes[:_MOST_LAYERS] + nodes[_MOST_LAYERS:][-_MOST_LAYERS:])
    return [each for each in found if each is not None]


def _read(node: Node, length: int) -> Attention | None:
    if node.operation.endswith("Softmax"):
        weights = node.saved("result")
        is_attention = weights is not None and weights.dim() > 2 and weights.shape[-2:] == (length, length)
        if not is_attention:
            return None
        # A mask may also multiply the weights. Unlike that of dropout, it is broadcast.
        factor = node.consumer.saved("other") if node.consumer.operation == "Mul" else None
        is_masked_later = node.consumer.operation == "MaskedFill" or (factor is not None and factor.shape != node.shape)
        found = _of_mask(weights, 0, False)
        return Attention(found.is_causal, found.hides_keys or is_masked_later)
    query, key = node.saved("query"), node.saved("key")
    if query is None or key is None or not query.shape[-2] == key.shape[-2] == length:
        return None
    is_causal = bool(node.setting("is_causal"))
    for name in ("attn_mask", "attn_bias"):
        if (mask := node.saved(name)) is not None:
            return _of_mask(mask.expand(*mask.shape[:-2], length, length), _BLOCKED, is_causal)
    return Attention(is_causal, hides_keys=False)


def _of_mask(values: Any, blocked: float, is_causal: bool) -> Attention:
    """Only diagonals and rows are read, since comparing the whole would copy it.

    A position that is itself padding may attend evenly to all, so neither the first nor the last row alone will do.
    """
    lines = [*(values.diagonal(offset, -2, -1) for offset in (1, -1, 0)), values[..., 0, :], values[..., -1, :]]
    ends = list(itertools.accumulate(line.shape[-1] for line in lines[:-1]))
    later, earlier, own, first, last = np.split(as_array(torch.cat(lines, -1)) <= blocked, ends, -1)
    is_causal = is_causal or bool((later & ~earlier).sum(-1).mean() > _EDGES)
    return Attention(is_causal, bool(own.any() or last.any() or (first.any() and not is_causal)))


def reads_forwards(graph: Graph) -> bool:
    """Whether the model is one stack of recurrent layers that reads from the first position to the last."""
    layers = graph.of(*RECURRENT)
    is_bidirectional = any(node.setting("bidirectional") for node in layers)
    has_initial_state = any(node.operands[-1] and node.operands[-1].operation != "AccumulateGrad" for node in layers)
    users = [(node, node.user("Mul", "NativeDropout")) for node in layers]
    # An encoder hands on only its last position.
    is_stack = all(user.operation in (*RECURRENT, *PRODUCTS) and _rows(user) == _rows(node) for node, user in users)
    return bool(layers) and is_stack and not is_bidirectional and not has_initial_state


def _rows(node: Node) -> int:
    return math.prod(node.shape[:-1])


def may_shift(graph: Graph) -> bool:
    """Whether the sequence is cut, padded or joined right after its embedding, or right before the loss."""
    embeddings = graph.of(*EMBEDDINGS)[:_MOST_LAYERS]
    for node in embeddings:
        for _ in range(_MOST_HOPS):
            node = node.consumer
            if node.operation in (*_SHIFTS, "Slice"):
                return True
            if node.operation in (*PRODUCTS, *NORMS):
                break
    for node in graph.of(*CLASSIFICATION)[:1]:
        for _ in range(_MOST_HOPS):
            node = node.operands[1] if node.operation == "Addmm" else node.first
            if node.operation in _SHIFTS:
                return True
            if node.operation in (*NORMS, *RECURRENT, "Add", "Mul"):
                break
    return not embeddings
