"""What the graph shows of how the loss is computed."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from mlflow_doctor.collect.probe.autograd.activations import misplaced_activation
from mlflow_doctor.collect.probe.autograd.crossings import accidental_crossing
from mlflow_doctor.collect.probe.autograd.graph import (
    CLASSIFICATION,
    PRODUCTS,
    RESHAPES,
    WITH_TARGET,
    Graph,
    operation,
    saved,
    weight_before,
)
from mlflow_doctor.collect.probe.facts import FactBook
from mlflow_doctor.collect.probe.tensors import dtype_name

Namer = Callable[[Any], list[str]]

_MEAN = 1


def note_loss(graph: Graph, loss: float | None, book: FactBook, name: Namer, location: str) -> None:
    """Each part leans on other private APIs, so one that this torch lacks must not cost the rest."""
    with book.attempt("loss"):
        _note_activation(graph, book, name, location)
    with book.attempt("loss"):
        _note_shapes(graph, book, name, location)
    with book.attempt("loss"):
        _note_labels(graph, loss, book, location)
    with book.attempt("loss"):
        _note_dtypes(graph, book)


def _note_activation(graph: Graph, book: FactBook, name: Namer, location: str) -> None:
    if found := misplaced_activation(graph):
        book.note("loss_input", found[0], names=name(weight_before(found[1], 8)), location=location)
    elif not graph.is_partial or graph.of("LogSoftmax", "BinaryCrossEntropyWithLogits"):
        book.note("loss_input", "logits")


def _note_shapes(graph: Graph, book: FactBook, name: Namer, location: str) -> None:
    if found := accidental_crossing(graph):
        detail = f"predictions of shape {list(found.own)} were broadcast to {list(found.result)}"
        book.note("loss_shapes", "crossed", names=name(weight_before(found.node)), location=location, detail=detail)
    elif not graph.is_partial or graph.of(*WITH_TARGET):
        book.note("loss_shapes", "paired")


def _note_labels(graph: Graph, loss: float | None, book: FactBook, location: str) -> None:
    nodes = graph.of(*CLASSIFICATION)[:8]
    targets = [(saved(node, "target"), node._saved_ignore_index) for node in nodes]
    if not targets or any(target is None for target, _ in targets):
        if not graph.is_partial:
            book.note("labels", "not used")
        return
    targets = [(target, index - 2**64 if index >= 2**63 else index) for target, index in targets]
    is_void = loss is None or loss == 0 or loss != loss
    # A mean over no labels is NaN, and a sum is 0, so most losses show that there are some without a look.
    has_labels = not is_void and any(node._saved_reduction == _MEAN or node in graph.roots for node in nodes)
    if has_labels or not all(bool(torch.all(target == index)) for target, index in targets):
        book.note("labels", "present")
        return
    detail = f"all {targets[0][0].numel():,} labels equal ignore_index ({targets[0][1]})"
    if is_void or loss is None:
        book.note("labels", "all ignored", location=location, detail=detail)
    else:
        scores = nodes[0].next_functions[0][0]._input_metadata[nodes[0].next_functions[0][1]].shape
        chance = math.log(max(2, scores[min(1, len(scores) - 1)]))
        book.note("labels", "only other terms", location=location, detail=detail, measure=abs(loss) / chance)


def _note_dtypes(graph: Graph, book: FactBook) -> None:
    def dtypes(nodes: list[Any]) -> str:
        return " and ".join(sorted(map(dtype_name, {node._input_metadata[0].dtype for node in nodes})))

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
