"""What the graph shows of how the loss is computed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from mlflow_doctor.collect.probe.facts import FactBook
from mlflow_doctor.collect.probe.graph import (
    PRODUCTS,
    RESHAPES,
    Graph,
    inputs,
    operation,
    saved,
    saved_by_compiled,
    shape_of,
    source,
    weight_before,
)
from mlflow_doctor.collect.probe.tensors import dtype_name

Namer = Callable[[Any], list[str]]

CLASSIFICATION = ("NllLoss", "NllLoss2D")
REGRESSION = ("MseLoss", "SmoothL1Loss", "HuberLoss")
WITH_TARGET = (*CLASSIFICATION, *REGRESSION, "BinaryCrossEntropy", "BinaryCrossEntropyWithLogits", "SoftMarginLoss")
_NO_REDUCTION = 0


def note_loss(graph: Graph, loss: float | None, book: FactBook, name: Namer, location: str) -> None:
    _note_activation(graph, book, name, location)
    _note_shapes(graph, book, name, location)
    _note_labels(graph, loss, book, location)
    _note_dtypes(graph, book)


def _note_activation(graph: Graph, book: FactBook, name: Namer, location: str) -> None:
    takers = graph.of("LogSoftmax", "BinaryCrossEntropyWithLogits")
    takers += [node for node in graph.of("Softmax") if operation(graph.consumer.get(node)) == "Log"]
    for node in takers:
        if activation := _activation_before(node):
            book.note("loss_input", activation, names=name(weight_before(node, 8)), location=location)
            return
    if takers or not graph.is_partial:
        book.note("loss_input", "logits")


def _activation_before(node: Any) -> str | None:
    before = source(node)
    if before is None:
        return None
    if operation(node) == "BinaryCrossEntropyWithLogits":
        return "sigmoid" if operation(before) == "Sigmoid" else None
    if operation(before) == "Softmax":
        return "softmax" if _classes(before) == _classes(node) else None
    return "softmax" if operation(before) == "CompiledFunction" and _saved_its_softmax(before, node) else None


def _classes(softmax: Any) -> int:
    shape = shape_of(softmax)
    dimension = softmax._saved_dim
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


def _note_shapes(graph: Graph, book: FactBook, name: Namer, location: str) -> None:
    pairings = [(node, _crossed_by_loss(node)) for node in graph.of(*REGRESSION)]
    pairings += [(node, _crossed_by_hand(graph, node)) for node in graph.of("Sub", "Rsub")]
    for node, shapes in pairings:
        if shapes:
            detail = f"predictions of shape {list(shapes[0])} were broadcast to {list(shapes[1])}"
            book.note("loss_shapes", "crossed", names=name(weight_before(node)), location=location, detail=detail)
            return
    if graph.of(*WITH_TARGET) or not graph.is_partial:
        book.note("loss_shapes", "paired")


def _crossing(prediction: Any, result: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """The prediction's own shape and the result's, if broadcasting gave the result a second batch dimension."""
    if prediction is None or len(result) < 2 or not 1 < result[0] == result[1]:
        return None
    own = tuple(prediction._saved_self_sym_sizes) if operation(prediction) == "Expand" else shape_of(prediction)
    return (own, result) if own in (result[1:], (result[0], 1, *result[2:]), (1, *result[1:])) else None


def _crossed_by_loss(node: Any) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    target = saved(node, "target")
    if target is None or node._saved_reduction == _NO_REDUCTION:  # what follows may weigh the pairs on purpose
        return None
    both_were_broadcast = 0 in target.stride()[:2]
    return _crossing(inputs(node)[0], tuple(target.shape)) if both_were_broadcast else None


def _crossed_by_hand(graph: Graph, difference: Any) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """`((prediction - target) ** 2).mean()`. Pairwise losses differ: they unsqueeze, weigh, or train both sides."""
    error = graph.consumer.get(difference)
    total = graph.consumer.get(error)
    operands = inputs(difference)
    is_error = operation(error) in ("Pow", "Abs") or (operation(error) == "Mul" and inputs(error) == [difference] * 2)
    if not is_error or operation(total) not in ("Mean", "Sum") or len(operands) != 1:
        return None
    shapes = None if shape_of(total) else _crossing(operands[0], shape_of(difference))
    values = saved(error, "self")
    if shapes is None or values is None or operation(operands[0]) == "Unsqueeze":
        return None
    # With as many outputs as examples, the target may really be square. Crossed, each entry is a[i] - b[j].
    corner = values[:4, :4].float()
    residue = corner - corner[:1] - corner[:, :1] + corner[:1, :1]
    return shapes if bool(residue.abs().max() <= 0.02 * corner.abs().max()) else None


def _note_labels(graph: Graph, loss: float | None, book: FactBook, location: str) -> None:
    targets = [(saved(node, "target"), node._saved_ignore_index) for node in graph.of(*CLASSIFICATION)[:8]]
    if not targets or any(target is None for target, _ in targets):
        if not graph.is_partial:
            book.note("labels", "not used")
        return
    targets = [(target, index - 2**64 if index >= 2**63 else index) for target, index in targets]
    # With other terms in the loss, a batch without labels still teaches something.
    is_void = loss is None or loss == 0 or loss != loss
    if is_void and all(bool(torch.all(target == index)) for target, index in targets):
        detail = f"all {targets[0][0].numel():,} labels equal ignore_index ({targets[0][1]})"
        book.note("labels", "all ignored", location=location, detail=detail)
    else:
        book.note("labels", "present")


def _note_dtypes(graph: Graph, book: FactBook) -> None:
    def dtypes(nodes: list[Any]) -> str:
        return " and ".join(sorted({dtype_name(node._input_metadata[0].dtype) for node in nodes}))

    if not graph.is_partial and (products := graph.of(*PRODUCTS)):
        book.note("compute_dtype", dtypes(products))
    outputs = []
    for node in graph.of(*WITH_TARGET)[:8]:
        node = node.next_functions[0][0]
        while node is not None and operation(node) in (*RESHAPES, "LogSoftmax", "Expand"):
            node = node.next_functions[0][0]
        outputs += [] if node is None else [node]
    if outputs:
        book.note("output_dtype", dtypes(outputs))
