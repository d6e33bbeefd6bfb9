"""Finds probabilities that are given to a loss which expects logits, or their logarithm."""

from __future__ import annotations

from collections.abc import Iterator

from mlflow_doctor.collect.loop import events
from mlflow_doctor.collect.loop.observer import listen
from mlflow_doctor.collect.torch.graph import CLASSIFICATION, COMPILED, Graph, Node
from mlflow_doctor.collect.torch.loop import TorchObserver
from mlflow_doctor.collect.torch.tensors import readable, sample
from mlflow_doctor.core.evidence.questions import LARGEST_LOG_PROBABILITY, LOSS_INPUT, LossInput

_NO_REDUCTION, _ELEMENTS = 0, 512
_TAKE_LOGARITHMS = {"nll_loss": "input", "kl_div": "input", "ctc_loss": "log_probs"}


class LossActivation(TorchObserver):
    measures = (LOSS_INPUT, LARGEST_LOG_PROBABILITY)

    @listen(events.LossComputed)
    def read_log_probabilities(self, event: events.LossComputed) -> None:
        given = event.arguments
        if event.for_training and (name := _TAKE_LOGARITHMS.get(event.function)) and given["reduction"] != "none":
            scores = readable(given[name])
            if scores is not None and given[name].requires_grad:  # Otherwise it is a teacher's, or only logged.
                largest, line = float(sample([scores], _ELEMENTS).max()), self.loop.user_line()
                self.count(LARGEST_LOG_PROBABILITY, "measured", event.function, location=line, measure=largest)

    @listen(events.GraphWalked)
    def examine(self, event: events.GraphWalked) -> None:
        graph = event.graph
        if found := next(_activations_before_losses(graph), None):
            names = self.loop.names_of(found[1].weight_before())
            self.count(LOSS_INPUT, found[0], names=names, location=self.loop.user_line())
        elif not graph.is_partial or graph.of("LogSoftmax", "BinaryCrossEntropyWithLogits"):
            self.count(LOSS_INPUT, LossInput.LOGITS)


def _activations_before_losses(graph: Graph) -> Iterator[tuple[LossInput, Node]]:
    if not graph.of("Softmax", "Sigmoid", "Relu", COMPILED):
        return
    for node in _log_softmaxes(graph):
        before, scores_labels = _input(node), node.user("Log").operation in CLASSIFICATION
        if (before.operation == "Softmax" and (scores_labels or _classes(before) == _classes(node))) or (
            before.operation == COMPILED and _saved_its_softmax(before, node)
        ):
            yield LossInput.SOFTMAX, node
        elif before.operation == "Sigmoid" and scores_labels:
            yield LossInput.SIGMOID_INTO_SOFTMAX, node
    for node in graph.of("LogSoftmax"):
        is_scored = node.user().operation in CLASSIFICATION
        if is_scored and node.source.operation == "Relu" and node.source.source.weight() is not None:
            yield LossInput.RELU, node
    sigmoids = [loss.source for loss in graph.of("BinaryCrossEntropy") if loss.source.operation == "Sigmoid"]
    for node in (*graph.of("BinaryCrossEntropyWithLogits"), *sigmoids):
        if (name := _input(node).operation) in ("Sigmoid", "Softmax"):
            yield LossInput.SIGMOID if name == "Sigmoid" else LossInput.SOFTMAX_INTO_SIGMOID, node
    for node in graph.of(*CLASSIFICATION):
        # Left unreduced or added to, it is how focal and noise-robust losses pick the true class's probability.
        if node.source.operation == "Softmax" and node.setting("reduction") != _NO_REDUCTION and _is_whole_loss(node):
            yield LossInput.SOFTMAX_INTO_NLL, node


def _log_softmaxes(graph: Graph) -> Iterator[Node]:
    """Each way to take one. `Categorical(logits=...)` subtracts a logsumexp."""
    yield from graph.of("LogSoftmax")
    yield from (node for node in graph.of("Softmax") if node.consumer.operation == "Log")
    yield from (node for node in graph.of("Logsumexp") if node.consumer.operation == "Sub")


def _input(node: Node) -> Node:
    """What computed the input, looking through a temperature. A scale above 1 makes logits of a bounded score."""
    before = node.source
    if before.operation not in ("Mul", "Div") or len(before.inputs) > 1:
        return before
    factor = before.saved("other") if before.source.operation in ("Softmax", "Sigmoid") else None
    if factor is None or factor.dim():
        return before
    return before.source if (float(factor) >= 1 if before.operation == "Div" else 0 < float(factor) <= 1) else before


def _is_whole_loss(node: Node) -> bool:
    """Whether the loss is this term alone, however it is scaled."""
    while node := node.consumer:
        if node.operation not in ("Mul", "Div", "ToCopy") or len(node.inputs) > 1:
            return False
    return True


def _classes(softmax: Node) -> int:
    shape, dimension = softmax.shape, softmax.setting("dim")
    if softmax.operation == "Logsumexp":
        shape, dimension = softmax.first.shape, dimension[0] if dimension else 0
    return shape[dimension] if shape else 1


def _saved_its_softmax(compiled: Node, log_softmax: Node) -> bool:
    """A region that ends in softmax saves the probabilities, and they give the very result that we see outside."""
    result = log_softmax.saved("result")
    if result is None or result.dim() != 2 or log_softmax.operation != "LogSoftmax":
        return False
    for each in compiled.all_saved():
        if each.numel() == result.numel() and each.is_floating_point() and each.is_contiguous():
            rows = each.view(result.shape)[:8].float()
            are_probabilities = bool(rows.min() >= 0) and bool((rows.sum(1) - 1).abs().max() < 0.02)
            gap = (rows.log_softmax(1) - result[:8].float()).abs().max()
            if are_probabilities and bool(gap < (rows.max() - rows.min()) / 20):
                return True
    return False
