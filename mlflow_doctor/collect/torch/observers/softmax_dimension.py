"""Finds a softmax that feeds the loss and does not run over the classes."""

from __future__ import annotations

from mlflow_doctor.collect.loop import events
from mlflow_doctor.collect.loop.observer import listen
from mlflow_doctor.collect.torch.graph import CLASSIFICATION, WITH_TARGET, Node
from mlflow_doctor.collect.torch.loop import TorchObserver
from mlflow_doctor.core.evidence.questions import SOFTMAX_AXIS, SoftmaxAxis

_LAST_FEW, _MOST_HOPS = 8, 12


class SoftmaxDimension(TorchObserver):
    measures = (SOFTMAX_AXIS,)

    @listen(events.GraphWalked)
    def examine(self, event: events.GraphWalked) -> None:
        softmaxes = [*event.graph.of("Softmax")[:_LAST_FEW], *event.graph.of("LogSoftmax")[:_LAST_FEW]]
        # Contrastive losses and Sinkhorn normalise a matrix of similarities, which is no layer's output.
        outputs = [node for node in softmaxes if node.shape and _layer(node).weight() is not None]
        for node in outputs:
            is_alone = sum(_layer(each) is _layer(node) for each in outputs) == 1
            if (axis := _axis(node, is_alone)) is not SoftmaxAxis.CLASSES:
                names, location = self.loop.names_of(_layer(node).weight()), self.loop.user_line()
                self.count(
                    SOFTMAX_AXIS, axis, names=names, location=location, shape=list(node.shape), dim=node.setting("dim")
                )
                return
        if softmaxes:
            self.count(SOFTMAX_AXIS, SoftmaxAxis.CLASSES)


def _layer(softmax: Node) -> Node:
    node = softmax.source
    if node.operation in ("Mul", "Div", "NativeDropout") and len(node.inputs) == 1:  # Dropout, or a temperature.
        node = node.source
    return node.source if node.operation in ("Relu", "Tanh", "Sigmoid", "Softmax") else node


def _weighs_another_layer(softmax: Node) -> bool:
    """A mixture with one component has a softmax over one unit, and learns through that component."""
    node, own = softmax, _layer(softmax).weight()
    for _ in range(_MOST_HOPS):
        if not (node := node.consumer).shape:
            break
        if any((weight := each.weight_before()) is not None and weight is not own for each in node.inputs):
            return True
    return False


def _axis(softmax: Node, is_alone: bool) -> SoftmaxAxis:
    """`is_alone` says that no other softmax is taken of the same scores."""
    shape, dimension = softmax.shape, softmax.setting("dim") % len(softmax.shape)
    if shape[dimension] == 1 and len(shape) > 1 and dimension:
        is_pooling = len(shape) > 2 and dimension < len(shape) - 1  # A sequence may have one element.
        is_wrong = softmax.feeds_the_loss() and not is_pooling and not _weighs_another_layer(softmax)
        return SoftmaxAxis.ONE_UNIT if is_wrong else SoftmaxAxis.CLASSES
    scores_end = softmax.consumer if softmax.consumer.operation == "Add" else softmax
    scores_end = scores_end if len(scores_end.inputs) == 1 else softmax  # A constant keeps a logarithm finite.
    loss = scores_end.user("Log", "LogSoftmax", "Clamp")
    if loss.operation in CLASSIFICATION and len(scores := loss.first.shape) > 1:
        is_wrong = shape[dimension] != scores[1] or (dimension == 0 and shape == scores and softmax.consumer is loss)
    else:  # A ranking loss normalises one score for each item of a list.
        # `kl_div`, soft labels and a cross-entropy that is written out multiply the logarithms by their targets.
        is_logarithm = "Log" in softmax.operation or scores_end.user("Clamp").operation == "Log"
        is_weighted = is_logarithm and loss.operation == "Mul" and len(loss.inputs) == 1 and loss.shape == shape
        is_loss = loss.operation in WITH_TARGET or (is_weighted and is_alone and softmax.feeds_the_loss())
        is_wrong = is_loss and dimension == 0 and len(shape) == 2 and shape[1] > 1
    return SoftmaxAxis.OTHER if is_wrong else SoftmaxAxis.CLASSES
