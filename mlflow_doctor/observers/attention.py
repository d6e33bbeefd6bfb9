"""Reads from the autograd graph which positions of a sequence can see which."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mlflow_doctor.observing import Graph, Node, as_array, operations

_BLOCKED = -1000
"""An additive mask at or under this leaves no weight."""
_EDGES = 2
"""Padding lets one position of a row see backwards and not forwards. A causal mask does that to each position."""
_SHIFTS = ("Cat", "ConstantPadNd", "Roll", "CopySlices", "Convolution")
_SOFTMAXES = ("Softmax", "SafeSoftmax")
_MOST_LAYERS = 4
_MOST_HOPS = 16


@dataclass(frozen=True)
class Attention:
    """What the mask of one layer of self-attention hides."""

    is_causal: bool
    hides_keys: bool
    """Whether it hides more than the future, as one for padding does."""


def attention_layers(graph: Graph, length: int) -> list[Attention]:
    """Return the first and the last few layers of self-attention over that many positions, in the order they ran."""
    fused = [name for name in graph.nodes if name.startswith("ScaledDotProduct")]
    nodes = sorted(graph.of(*fused, *_SOFTMAXES), key=lambda node: node.order)
    del nodes[_MOST_LAYERS:-_MOST_LAYERS]
    layers = []
    for node in nodes:
        if node.operation in _SOFTMAXES:
            layers.append(_read_softmax(node, length))
        else:
            layers.append(_read_fused(node, length))
    return [layer for layer in layers if layer is not None]


def _read_softmax(softmax: Node, length: int) -> Attention | None:
    weights = softmax.saved("result")
    if weights is None or weights.dim() <= 2 or weights.shape[-2:] != (length, length):
        return None
    found = _of_mask(weights, blocked=0, is_causal=False)
    return Attention(found.is_causal, found.hides_keys or _masks_weights(softmax.consumer, weights))


def _masks_weights(consumer: Node, weights: Tensor) -> bool:
    if consumer.operation != "Mul":
        return consumer.operation == "MaskedFill"
    factor = consumer.saved("other")
    return factor is not None and factor.shape != weights.shape  # Unlike the mask of dropout, it is broadcast.


def _read_fused(node: Node, length: int) -> Attention | None:
    query = node.saved("query")
    key = node.saved("key")
    if query is None or key is None or not query.shape[-2] == key.shape[-2] == length:
        return None
    is_causal = bool(node.setting("is_causal"))
    for name in ("attn_mask", "attn_bias"):
        mask = node.saved(name)
        if mask is not None:
            return _of_mask(mask.expand(*mask.shape[:-2], length, length), _BLOCKED, is_causal)
    return Attention(is_causal, hides_keys=False)


def _of_mask(values: Tensor, blocked: float, is_causal: bool) -> Attention:
    """Judge a mask by three diagonals and two rows, since comparing the whole would copy it.

    A position that is itself padding may attend evenly to all, so neither the first nor the last row alone will do.
    """
    diagonals = [values.diagonal(offset, -2, -1) for offset in (1, -1, 0)]
    lines = [*diagonals, values[..., 0, :], values[..., -1, :]]
    ends = list(itertools.accumulate(line.shape[-1] for line in lines[:-1]))
    is_blocked = as_array(torch.cat(lines, -1)) <= blocked
    later, earlier, own, first_row, last_row = np.split(is_blocked, ends, -1)
    is_causal = is_causal or bool((later & ~earlier).sum(-1).mean() > _EDGES)
    hides_keys = own.any() or last_row.any() or (first_row.any() and not is_causal)
    return Attention(is_causal, bool(hides_keys))


def reads_forwards(graph: Graph) -> bool:
    """Return whether the model is one stack of recurrent layers that reads from the first position to the last."""
    layers = graph.of(*operations.RECURRENT)
    return bool(layers) and all(map(_is_plain_reader, layers))


def _is_plain_reader(layer: Node) -> bool:
    last_operand = layer.operands[-1]
    has_initial_state = bool(last_operand) and last_operand.operation != operations.LEAF
    if has_initial_state or layer.setting("bidirectional"):
        return False
    user = layer.user(*operations.DROPOUTS)
    # An encoder hands on only its last position.
    return user.operation in operations.PRODUCTS and _rows(user) == _rows(layer)


def _rows(node: Node) -> int:
    return math.prod(node.shape[:-1])


def may_shift(graph: Graph) -> bool:
    """Return whether the sequence may be cut, padded or joined right after its embedding, or right before the loss."""
    embeddings = graph.of(*operations.EMBEDDINGS)[:_MOST_LAYERS]
    if not embeddings or any(map(_is_shifted_after, embeddings)):
        return True
    return any(map(_is_shifted_before, graph.of(*operations.CLASSIFICATION)[:1]))


def _is_shifted_after(embedding: Node) -> bool:
    for node in embedding.consumers(_MOST_HOPS):
        if node.operation in _SHIFTS or (node.operation == "Slice" and _cuts(node)):
            return True
        if node.operation in (*operations.PRODUCTS, *operations.NORMS):
            break
    return False


def _cuts(slicing: Node) -> bool:
    """Return whether the slice leaves anything out."""
    positions = range(slicing.setting("self_sym_sizes")[slicing.setting("dim")])
    return positions[slicing.setting("start") : slicing.setting("end") : slicing.setting("step")] != positions


def _is_shifted_before(loss: Node) -> bool:
    node = loss
    for _ in range(_MOST_HOPS):
        if node.operation == "Addmm":  # Its first operand is the bias.
            node = node.operands[1]
        else:
            node = node.first
        if node.operation in _SHIFTS:
            return True
        if node.operation in (*operations.NORMS, *operations.RECURRENT, "Add", "Mul"):
            break
    return False
