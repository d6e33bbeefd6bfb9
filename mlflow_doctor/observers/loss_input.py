"""Finds probabilities that are given to a loss which expects logits, or their logarithm."""

from __future__ import annotations

from collections.abc import Iterator

from mlflow_doctor import events
from mlflow_doctor.core.evidence.questions import LARGEST_LOG_PROBABILITY, LOSS_INPUT, LossInput
from mlflow_doctor.observing import (
    BATCH_ELEMENTS,
    LOSSES,
    Graph,
    LoopObserver,
    Node,
    listen,
    operations,
    readable,
    sample,
)

_NO_REDUCTION = 0
_ROWS_COMPARED = 8


class LossActivation(LoopObserver):
    """Counts what was last done to the scores that each sampled loss is given."""

    measures = (LOSS_INPUT, LARGEST_LOG_PROBABILITY)

    @listen(events.LossComputed)
    def read_log_probabilities(self, event: events.LossComputed) -> None:
        argument = LOSSES[event.function].logarithms
        if not argument or not event.for_training or event.arguments["reduction"] == "none":
            return
        given = event.arguments[argument]
        scores = readable(given)
        if scores is not None and given.requires_grad:  # Otherwise it is a teacher's, or only logged.
            largest = float(sample([scores], BATCH_ELEMENTS).max())
            self.count(
                LARGEST_LOG_PROBABILITY, "measured", event.function, location=self.loop.user_line(), measure=largest
            )

    @listen(events.GraphWalked)
    def examine(self, event: events.GraphWalked) -> None:
        graph = event.graph
        found = next(_activations_before_losses(graph), None)
        if found is not None:
            answer, node = found
            names = self.loop.names_of(node.weight_before())
            self.count(LOSS_INPUT, answer, names=names, location=self.loop.loss_line("classes", "binary"))
        elif not graph.is_partial or graph.of("LogSoftmax", "BinaryCrossEntropyWithLogits"):
            self.count(LOSS_INPUT, LossInput.LOGITS)


def _activations_before_losses(graph: Graph) -> Iterator[tuple[LossInput, Node]]:
    if graph.of("Softmax", "Sigmoid", "Relu", operations.COMPILED):
        yield from _before_softmaxes(graph)
        yield from _before_sigmoids(graph)
        yield from _before_likelihoods(graph)


def _before_softmaxes(graph: Graph) -> Iterator[tuple[LossInput, Node]]:
    for node in _log_softmaxes(graph):
        before = _input(node)
        scores_labels = node.user("Log").operation in operations.CLASSIFICATION
        is_twice = before.operation == "Softmax" and (scores_labels or _classes(before) == _classes(node))
        if is_twice or (before.operation == operations.COMPILED and _saved_its_softmax(before, node)):
            yield LossInput.SOFTMAX, node
        elif before.operation == "Sigmoid" and scores_labels:
            yield LossInput.SIGMOID_INTO_SOFTMAX, node
    for node in graph.of("LogSoftmax"):
        scores_labels = node.user().operation in operations.CLASSIFICATION
        if scores_labels and node.source.operation == "Relu" and node.source.source.weight() is not None:
            yield LossInput.RELU, node


def _before_sigmoids(graph: Graph) -> Iterator[tuple[LossInput, Node]]:
    sigmoids = [loss.source for loss in graph.of("BinaryCrossEntropy") if loss.source.operation == "Sigmoid"]
    for node in (*graph.of("BinaryCrossEntropyWithLogits"), *sigmoids):
        before = _input(node)
        if before.operation == "Sigmoid":
            yield LossInput.SIGMOID, node
        elif before.operation == "Softmax":
            yield LossInput.SOFTMAX_INTO_SIGMOID, node


def _before_likelihoods(graph: Graph) -> Iterator[tuple[LossInput, Node]]:
    for node in graph.of(*operations.CLASSIFICATION):
        # Left unreduced or added to, it is how focal and noise-robust losses pick the true class's probability.
        if node.source.operation == "Softmax" and node.setting("reduction") != _NO_REDUCTION and _is_whole_loss(node):
            yield LossInput.SOFTMAX_INTO_NLL, node


def _log_softmaxes(graph: Graph) -> Iterator[Node]:
    """Yield each log-softmax, however it is taken. `Categorical(logits=...)` subtracts a logsumexp."""
    yield from graph.of("LogSoftmax")
    yield from (node for node in graph.of("Softmax") if node.consumer.operation == "Log")
    yield from (node for node in graph.of("Logsumexp") if node.consumer.operation == "Sub")


def _input(node: Node) -> Node:
    """Return what computed the input, looking through a temperature."""
    before = node.source
    if before.source.operation in ("Softmax", "Sigmoid") and _only_shrinks(before):
        return before.source
    return before


def _only_shrinks(node: Node) -> bool:
    """Return whether it scales by a constant of at most 1. A larger one makes logits of a bounded score."""
    if node.operation not in ("Mul", "Div") or len(node.inputs) > 1:
        return False
    factor = node.saved("other")
    if factor is None or factor.dim():
        return False
    if node.operation == "Div":
        return float(factor) >= 1
    return 0 < float(factor) <= 1


def _is_whole_loss(term: Node) -> bool:
    """Return whether the loss is this term alone, however it is scaled."""
    return all(node.operation in ("Mul", "Div", "ToCopy") and len(node.inputs) <= 1 for node in term.consumers())


def _classes(softmax: Node) -> int:
    if softmax.operation == "Logsumexp":
        shape = softmax.first.shape
        dimension = (softmax.setting("dim") or (0,))[0]
    else:
        shape = softmax.shape
        dimension = softmax.setting("dim")
    if not shape:
        return 1
    return shape[dimension]


def _saved_its_softmax(compiled: Node, log_softmax: Node) -> bool:
    """Return whether the region saved probabilities that give the very result that is seen outside it."""
    result = log_softmax.saved("result")
    if result is None or result.dim() != 2 or log_softmax.operation != "LogSoftmax":
        return False
    for saved in compiled.all_saved():
        if saved.numel() != result.numel() or not saved.is_floating_point() or not saved.is_contiguous():
            continue
        rows = saved.view(result.shape)[:_ROWS_COMPARED].float()
        are_probabilities = bool(rows.min() >= 0) and bool((rows.sum(1) - 1).abs().max() < 0.02)
        gap = (rows.log_softmax(1) - result[:_ROWS_COMPARED].float()).abs().max()
        if are_probabilities and bool(gap < (rows.max() - rows.min()) / 20):
            return True
    return False
