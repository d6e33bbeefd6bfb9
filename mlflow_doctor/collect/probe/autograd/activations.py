"""Finds probabilities that are given to a loss which expects logits, or their logarithm."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from mlflow_doctor.collect.probe.autograd.graph import (
    CLASSIFICATION,
    RESHAPES,
    Graph,
    inputs,
    operation,
    saved,
    saved_by_compiled,
    shape_of,
    source,
)

_NO_REDUCTION = 0


def misplaced_activation(graph: Graph) -> tuple[str, Any] | None:
    """What the loss is given, as the fact `loss_input` words it, and the node that takes it."""
    if "Softmax" not in graph.nodes and "Sigmoid" not in graph.nodes and not graph.is_compiled:
        return None
    for node in _softmaxes(graph):
        before = _feeder(node)
        if operation(before) == "Softmax" and (_scores_labels(graph, node) or _classes(before) == _classes(node)):
            return "softmax", node
        if operation(before) == "CompiledFunction" and _saved_its_softmax(before, node):
            return "softmax", node
        if operation(before) == "Sigmoid" and _scores_labels(graph, node):
            return "sigmoid before its softmax", node
    for node in _sigmoids(graph):
        if (name := operation(_feeder(node))) in ("Sigmoid", "Softmax"):
            return "sigmoid" if name == "Sigmoid" else "softmax before its sigmoid", node
    for node in graph.of(*CLASSIFICATION):
        # Left unreduced or added to, it is how focal and noise-robust losses pick the true class's probability.
        if operation(source(node)) == "Softmax" and node._saved_reduction != _NO_REDUCTION and _is_all(graph, node):
            return "softmax with no logarithm", node
    return None


def _softmaxes(graph: Graph) -> Iterator[Any]:
    """Each way to take a log-softmax. `Categorical(logits=...)` subtracts a logsumexp."""
    yield from graph.of("LogSoftmax")
    yield from (node for node in graph.of("Softmax") if operation(graph.consumer.get(node)) == "Log")
    yield from (node for node in graph.of("Logsumexp") if operation(graph.consumer.get(node)) == "Sub")


def _sigmoids(graph: Graph) -> Iterator[Any]:
    yield from graph.of("BinaryCrossEntropyWithLogits")
    yield from (node for loss in graph.of("BinaryCrossEntropy") if operation(node := source(loss)) == "Sigmoid")


def _feeder(node: Any) -> Any:
    """What computed the input, looking through a temperature. A scale above 1 makes logits of a bounded score."""
    before = source(node)
    if operation(before) not in ("Mul", "Div") or len(inputs(before)) > 1:
        return before
    earlier = source(before)
    factor = saved(before, "other") if operation(earlier) in ("Softmax", "Sigmoid") else None
    if factor is None or factor.dim():
        return before
    return earlier if (float(factor) >= 1 if operation(before) == "Div" else 0 < float(factor) <= 1) else before


def _scores_labels(graph: Graph, log_softmax: Any) -> bool:
    user = graph.consumer.get(log_softmax)
    while operation(user) in RESHAPES or operation(user) == "Log":
        user = graph.consumer.get(user)
    return operation(user) in CLASSIFICATION


def _is_all(graph: Graph, loss: Any) -> bool:
    """Whether the loss is this term alone, however it is scaled."""
    while (loss := graph.consumer.get(loss)) is not None:
        if operation(loss) not in ("Mul", "Div", "ToCopy") or len(inputs(loss)) > 1:
            return False
    return True


def _classes(softmax: Any) -> int:
    shape, dimension = shape_of(softmax), softmax._saved_dim
    if isinstance(dimension, tuple):  # a logsumexp
        shape, dimension = shape_of(inputs(softmax)[0]), dimension[0] if dimension else 0
    return shape[dimension - 2**64 if dimension >= 2**63 else dimension] if shape else 1  # it is stored unsigned


def _saved_its_softmax(compiled: Any, log_softmax: Any) -> bool:
    """A region that ends in softmax saves the probabilities, and they give the very result that we see outside."""
    result = saved(log_softmax, "result")
    if result is None or result.dim() != 2 or operation(log_softmax) != "LogSoftmax":
        return False
    for each in saved_by_compiled(compiled):
        if each.numel() == result.numel() and each.is_floating_point() and each.is_contiguous():
            rows = each.view(result.shape)[:8].float()
            are_probabilities = bool(rows.min() >= 0) and bool((rows.sum(1) - 1).abs().max() < 0.02)
            gap = (rows.log_softmax(1) - result[:8].float()).abs().max()
            if are_probabilities and bool(gap < (rows.max() - rows.min()) / 20):
                return True
    return False
