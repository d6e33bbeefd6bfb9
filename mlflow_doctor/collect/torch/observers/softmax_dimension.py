"""Finds a softmax that feeds the loss and does not run over the classes."""

from __future__ import annotations

from mlflow_doctor.collect.loop import events
from mlflow_doctor.collect.loop.observer import listen
from mlflow_doctor.collect.torch.graph import CLASSIFICATION, WITH_TARGET, Node
from mlflow_doctor.collect.torch.loop import TorchObserver
from mlflow_doctor.core.evidence.questions import SOFTMAX_AXIS, SoftmaxAxis

_LAST_FEW = 8


class SoftmaxDimension(TorchObserver):
    measures = (SOFTMAX_AXIS,)

    @listen(events.GraphWalked)
    def examine(self, event: events.GraphWalked) -> None:
        softmaxes = [*event.graph.of("Softmax")[:_LAST_FEW], *event.graph.of("LogSoftmax")[:_LAST_FEW]]
        # Contrastive losses and Sinkhorn normalise a matrix of similarities, which is no layer's output.
        outputs = [node for node in softmaxes if node.shape and _layer(node).weight() is not None]
        for node in outputs:
            if (axis := _axis(node)) is not SoftmaxAxis.CLASSES:
                names, location = self.loop.names_of(_layer(node).weight()), self.loop.user_line()
                self.count(
                    SOFTMAX_AXIS, axis, names=names, location=location, shape=list(node.shape), dim=node.setting("dim")
                )
                return
        if softmaxes:
            self.count(SOFTMAX_AXIS, SoftmaxAxis.CLASSES)


def _layer(softmax: Node) -> Node:
    node = softmax.source
    return node.source if node.operation in ("Relu", "Tanh", "Sigmoid", "Softmax") else node


def _axis(softmax: Node) -> SoftmaxAxis:
    shape, dimension = softmax.shape, softmax.setting("dim") % len(softmax.shape)
    if shape[dimension] == 1 and len(shape) > 1 and dimension:
        is_pooling = len(shape) > 2 and dimension < len(shape) - 1  # A sequence may have one element.
        return SoftmaxAxis.ONE_UNIT if softmax.feeds_the_loss() and not is_pooling else SoftmaxAxis.CLASSES
    loss = softmax.user("Log", "LogSoftmax", "Clamp")
    if loss.operation in CLASSIFICATION and len(scores := loss.first.shape) > 1:
        is_wrong = shape[dimension] != scores[1] or (dimension == 0 and shape == scores and softmax.consumer is loss)
    else:  # A ranking loss normalises one score for each item of a list.
        is_wrong = loss.operation in WITH_TARGET and dimension == 0 and len(shape) == 2 and shape[1] > 1
    return SoftmaxAxis.OTHER if is_wrong else SoftmaxAxis.CLASSES
