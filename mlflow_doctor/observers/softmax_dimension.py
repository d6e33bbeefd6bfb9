"""Finds a softmax that feeds the loss and does not run over the classes."""

from __future__ import annotations

from collections import Counter

from mlflow_doctor import events
from mlflow_doctor.core.evidence.questions import SOFTMAX_AXIS, SoftmaxAxis
from mlflow_doctor.observing import LoopObserver, Node, listen, operations

_LAST_FEW = 8
_MOST_HOPS = 12


class SoftmaxDimension(LoopObserver):
    """Counts what the last few softmaxes of each sampled graph run over."""

    measures = (SOFTMAX_AXIS,)

    @listen(events.GraphWalked)
    def examine(self, event: events.GraphWalked) -> None:
        softmaxes = [*event.graph.of("Softmax")[:_LAST_FEW], *event.graph.of("LogSoftmax")[:_LAST_FEW]]
        # Contrastive losses and Sinkhorn normalise a matrix of similarities, which is no layer's output.
        outputs = [node for node in softmaxes if _layer(node).weight() is not None and node.shape]
        softmaxes_of_layer = Counter(map(_layer, outputs))
        for softmax in outputs:
            axis = _axis(softmax, is_alone=softmaxes_of_layer[_layer(softmax)] == 1)
            if axis is not SoftmaxAxis.CLASSES:
                self.count(
                    SOFTMAX_AXIS,
                    axis,
                    names=self.loop.names_of(_layer(softmax).weight()),
                    location=self.loop.loss_line("classes", "binary", "other"),
                    shape=list(softmax.shape),
                    dim=softmax.setting("dim"),
                )
                return
        if softmaxes:
            self.count(SOFTMAX_AXIS, SoftmaxAxis.CLASSES)


def _layer(softmax: Node) -> Node:
    """Return what computed the scores, looking through dropout or a temperature, and an activation."""
    node = softmax.source
    if node.operation in (*operations.DROPOUTS, "Div") and len(node.inputs) == 1:
        node = node.source
    if node.operation in ("Relu", "Tanh", "Sigmoid", "Softmax"):
        node = node.source
    return node


def _axis(softmax: Node, is_alone: bool) -> SoftmaxAxis:
    """Return what it runs over. `is_alone` says that no other softmax is taken of the same scores."""
    shape = softmax.shape
    dimension = softmax.setting("dim") % len(shape)
    if dimension > 0 and shape[dimension] == 1:
        is_pooling = dimension < len(shape) - 1  # A sequence may have one element.
        if softmax.feeds_the_loss() and not is_pooling and not _weighs_another_layer(softmax):
            return SoftmaxAxis.ONE_UNIT
    elif _misses_the_classes(softmax, dimension, is_alone):
        return SoftmaxAxis.OTHER
    return SoftmaxAxis.CLASSES


def _weighs_another_layer(softmax: Node) -> bool:
    """Return whether it weighs a mixture. With one component, that learns through the component."""
    own = _layer(softmax).weight()
    for node in softmax.consumers(_MOST_HOPS):
        if not node.shape:
            break
        weights = [operand.weight_before() for operand in node.inputs]
        if any(weight is not None and weight is not own for weight in weights):
            return True
    return False


def _misses_the_classes(softmax: Node, dimension: int, is_alone: bool) -> bool:
    shape = softmax.shape
    probabilities = softmax
    if softmax.consumer.operation == "Add" and len(softmax.consumer.inputs) == 1:  # A constant keeps a log finite.
        probabilities = softmax.consumer
    loss = probabilities.user("Log", "LogSoftmax", "Clamp")
    if loss.operation in operations.CLASSIFICATION and len(loss.first.shape) > 1:
        scores = loss.first.shape
        is_over_batch = dimension == 0 and shape == scores and softmax.consumer is loss
        return shape[dimension] != scores[1] or is_over_batch

    # A ranking loss normalises one score for each item of a list.
    if dimension != 0 or len(shape) != 2 or shape[1] == 1:
        return False
    # `kl_div`, soft labels and a cross-entropy that is written out multiply the logarithms by their targets.
    is_logarithm = softmax.operation == "LogSoftmax" or probabilities.user("Clamp").operation == "Log"
    is_weighted = is_logarithm and loss.operation == "Mul" and len(loss.inputs) == 1 and loss.shape == shape
    return loss.operation in operations.WITH_TARGET or (is_weighted and is_alone and softmax.feeds_the_loss())
