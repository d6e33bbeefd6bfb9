"""Finds a loss in which broadcasting sets each prediction against every target in the batch.

Such a loss is a plain sum over all pairs. One that is meant to be pairwise masks or weighs the pairs, takes a hinge or
a minimum of them, or uses the predictions in another term too. Whatever is not understood here is taken to be meant.
"""

from __future__ import annotations

import torch

from mlflow_doctor.collect.loop import events
from mlflow_doctor.collect.loop.observer import listen
from mlflow_doctor.collect.torch.graph import NO_NODE, WITH_TARGET, Graph, Node
from mlflow_doctor.collect.torch.loop import TorchObserver
from mlflow_doctor.core.evidence.questions import LOSS_SHAPES, Pairing

_BUILT_IN = ("MseLoss", "SmoothL1Loss", "HuberLoss", "BinaryCrossEntropyWithLogits")
_ERRORS = ("Pow", "Abs", "LinalgVectorNorm", "Norm")
_SUMS = ("Mean", "Sum", "Nansum")
_PASSING = frozenset(
    {
        *_ERRORS,
        *_SUMS,
        "Sqrt",
        "Add",
        "Sub",
        "Minimum",
        "Mul",
        "Div",
        "Neg",
        "ToCopy",
        "Stack",
        "Cat",
        "View",
        "Squeeze",
    }
)
_TURNS = ("Unsqueeze", "T", "Transpose", "Permute")
_MOST_CANDIDATES, _CORNER = 64, 32


class LossShapes(TorchObserver):
    measures = (LOSS_SHAPES,)

    @listen(events.GraphWalked)
    def examine(self, event: events.GraphWalked) -> None:
        graph: Graph = event.graph
        candidates = [node for name in (*_BUILT_IN, "Sub", "Rsub", "Mul") for node in graph.of(name)[:_MOST_CANDIDATES]]
        crossed = {node: found for node in candidates if (found := _broadcast_prediction(node))}
        plain = {node: prediction for node, prediction in crossed.items() if _is_plain_sum(node)}
        for node, prediction in plain.items():
            if _is_unintended(graph, node, prediction, plain):
                result = node.inputs[0] if node.operation in _BUILT_IN else node
                self.count(
                    LOSS_SHAPES, Pairing.BROADCAST, names=self.loop.names_of(node.weight_before()),
                    location=self.loop.user_line(), own=list(prediction.shape), result=list(result.shape),
                )  # fmt: skip
                return
        if not graph.is_partial or graph.of(*WITH_TARGET):
            self.count(LOSS_SHAPES, Pairing.PAIRED)


def _broadcast_prediction(node: Node) -> Node:
    """The operand, if it runs along one side of a square result and whatever it meets runs along the other."""
    result = node.inputs[0].shape if node.operation in _BUILT_IN and node.inputs else node.shape
    if not _is_square(result):
        return NO_NODE
    sides = {(result[0], 1, *result[2:]): 0, result[1:]: 1}
    operands = [each.first if each.operation == "Expand" else each for each in node.inputs]
    axes = [sides.get(each.shape) for each in operands]
    if None in axes or len(set(axes)) < len(axes) or len({each.unreshaped() for each in operands}) < len(operands):
        return NO_NODE
    if len(operands) == 1 and node.operation not in ("Sub", "Rsub"):  # A difference does not save the other side.
        other = node.saved("self" if not node.first else "other" if node.operation == "Mul" else "target")
        strides = other.expand(result).stride() if other is not None and other.dim() else (0, 0)
        if strides[axes[0] or 0] or not strides[1 - (axes[0] or 0)]:
            return NO_NODE
    return operands[0]


def _is_square(shape: tuple[int, ...]) -> bool:
    return len(shape) > 1 and 1 < shape[0] == shape[1]


def _is_plain_sum(start: Node) -> bool:
    """Whether the loss rises with one error of it, or with the product itself, and weighs each pair alike."""
    node, has_error, is_shifted, sign = start, start.operation not in ("Sub", "Rsub"), False, 1
    while (user := node.consumer).operation in _PASSING:
        if user.inputs == [node, node] or (user.operation in _ERRORS and _is_square(node.shape)):
            if is_shifted:
                return False
            has_error, sign = True, 1
        elif user.operation in ("Mul", "Div") and _is_square(user.shape):
            weight = user.saved("other" if user.first is node else "self")
            if weight is None or 0 not in weight.expand(user.shape).stride()[:2]:
                return False
        is_shifted |= user.operation in ("Add", "Sub")
        sign *= -1 if user.operation == "Neg" or (user.operation == "Sub" and user.first is not node) else 1
        node = user
    return has_error and not user and (sign > 0 or start.operation == "Mul")


def _is_unintended(graph: Graph, node: Node, prediction: Node, plain: dict[Node, Node]) -> bool:
    """To make pairs on purpose one adds an axis, and usually has another term that pushes the predictions apart."""
    origin = prediction.unreshaped()
    users = [each for nodes in graph.nodes.values() for each in nodes if each.unreshaped() is each]
    others = [each for each in users if each not in plain and any(own.unreshaped() is origin for own in each.inputs)]
    if any(_is_square(each.shape) and each.consumer not in plain for each in others):
        return False
    if node.inputs[0].operation == "Expand":  # Torch's own losses expand both sides, and warn that they do.
        return True
    if prediction.operation in _TURNS or graph.of("Cdist", "Pdist", "EuclideanDist"):
        return False
    if node.operation == "Mul":
        return True
    is_used_elsewhere = any(each.operation not in (*_ERRORS, *_SUMS) for each in others)
    return not is_used_elsewhere and (len(node.inputs) > 1 or _is_difference_of_vectors(node, prediction))


def _is_difference_of_vectors(difference: Node, prediction: Node) -> bool:
    """With as many outputs as examples, a target may really be square. Broadcast, the result is `a[i] - b[j]`."""
    values = difference.consumer.saved("self")
    if values is None or tuple(values.shape) != difference.shape:
        return False
    corner = values[(slice(_CORNER), slice(_CORNER), *[0] * (values.dim() - 2))].cpu().double()
    noise = 4 * max(torch.finfo(values.dtype).eps, 1e-5) * float(corner.abs().max())
    across = int(len(prediction.shape) == values.dim())
    meets_several = float((corner - corner.narrow(across, 0, 1)).abs().max()) > noise
    return meets_several and float((corner - corner[:1] - corner[:, :1] + corner[:1, :1]).abs().max()) <= noise
