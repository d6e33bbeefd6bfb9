"""Finds a loss in which broadcasting sets each prediction against every target in the batch.

Such a loss is a plain sum over all pairs. One that is meant to be pairwise masks or weighs the pairs, takes a hinge or
a minimum of them, or uses the predictions in another term too. Whatever is not understood here is taken to be meant.
"""

from __future__ import annotations

import itertools

import torch

from mlflow_doctor import events
from mlflow_doctor.core.evidence.questions import LOSS_SHAPES, Pairing
from mlflow_doctor.observing import NO_NODE, Graph, LoopObserver, Node, listen, operations

_BUILT_IN = (*operations.REGRESSION, "BinaryCrossEntropyWithLogits")
"""Torch's losses that broadcast their input against their target."""
_DIFFERENCES = ("Sub", "Rsub")
_ERRORS = ("Pow", "Abs", "LinalgVectorNorm", "Norm")
_SUMS = ("Mean", "Sum", "Nansum")
_ARITHMETIC = ("Sqrt", "Add", "Sub", "Minimum", "Mul", "Div", "Neg")
_PASSING = frozenset({*_ERRORS, *_SUMS, *_ARITHMETIC, "ToCopy", "Stack", "Cat", "View", "Squeeze"})
_TURNS = ("Unsqueeze", "T", "Transpose", "Permute")
_MOST_CANDIDATES = 64
_CORNER = 32


class LossShapes(LoopObserver):
    """Counts whether each sampled loss pairs its predictions with their own targets."""

    measures = (LOSS_SHAPES,)

    def __init__(self) -> None:
        self._loaded_shapes: set[tuple[int, ...]] = set()
        """Those of the fields of the DataLoader's latest sampled batch."""

    @listen(events.BatchFetched)
    def read_shapes(self, event: events.BatchFetched) -> None:
        if event.for_training:
            self._loaded_shapes = {tuple(tensor.shape) for tensor in event.record.readable_fields().values()}

    @listen(events.GraphWalked)
    def examine(self, event: events.GraphWalked) -> None:
        graph = event.graph
        crossed = _plain_sums_over_pairs(graph)
        for node, prediction in crossed.items():
            if _is_unintended(graph, node, crossed):
                self.count(
                    LOSS_SHAPES,
                    Pairing.BROADCAST,
                    names=self.loop.names_of(node.weight_before()),
                    location=self._line_of(node),
                    own=list(prediction.shape),
                    result=list(_paired_shape(node)),
                    may_be_meant=self._may_be_meant(node, prediction),
                )
                return
        if not graph.is_partial or graph.of(*operations.WITH_TARGET):
            self.count(LOSS_SHAPES, Pairing.PAIRED)

    def _may_be_meant(self, node: Node, prediction: Node) -> bool:
        """Return whether it may be the mean distance between two sets, as in `(a - b.T).abs().mean()`.

        The graph does not show how a constant got its shape. A target that the DataLoader gives in a shape that
        crosses the prediction's has not been turned on purpose.
        """
        is_distance = node.operation in _DIFFERENCES and node.consumer.operation == "Abs"
        if not is_distance or _is_torchs_own(node) or len(node.inputs) > 1:
            return False
        rows, _, *rest = node.shape
        crossing = {(rows, *rest), (rows, 1, *rest)} - {prediction.shape}
        return crossing.isdisjoint(self._loaded_shapes)

    def _line_of(self, node: Node) -> str:
        if _is_torchs_own(node):
            return self.loop.loss_line("regression", "binary")
        return self.loop.user_line()


def _is_torchs_own(node: Node) -> bool:
    """Return whether one of torch's losses made the pairs. Those expand both sides, and warn that they do."""
    return node.inputs[0].operation == "Expand"


def _plain_sums_over_pairs(graph: Graph) -> dict[Node, Node]:
    """Return the operations that make such pairs, each with its prediction."""
    crossed = {}
    for name in (*_BUILT_IN, *_DIFFERENCES, "Mul"):
        for node in graph.of(name)[:_MOST_CANDIDATES]:
            if not all(later.operation in _PASSING for later in node.consumers()):
                continue
            prediction = _broadcast_prediction(node)
            if prediction and _is_plain_sum(node):
                crossed[node] = prediction
    return crossed


def _paired_shape(node: Node) -> tuple[int, ...]:
    """Return the shape in which the operation's two sides meet."""
    if node.operation in _BUILT_IN and node.inputs:
        return node.inputs[0].shape
    return node.shape


def _broadcast_prediction(node: Node) -> Node:
    """Return the operand, if it runs along one side of a square result and whatever it meets runs along the other."""
    shape = _paired_shape(node)
    if not _is_square(shape):
        return NO_NODE
    axis_of_shape = {(shape[0], 1, *shape[2:]): 0, shape[1:]: 1}
    operands = list(map(_unexpanded, node.inputs))
    axes = [axis_of_shape[operand.shape] for operand in operands if operand.shape in axis_of_shape]
    origins = {operand.unreshaped() for operand in operands}
    if not len(operands) == len(set(axes)) == len(origins):
        return NO_NODE
    # A difference does not save the other side.
    if len(operands) == 1 and node.operation not in _DIFFERENCES and not _meets_constants_across(node, axes[0]):
        return NO_NODE
    return operands[0]


def _unexpanded(node: Node) -> Node:
    if node.operation == "Expand":
        return node.first
    return node


def _meets_constants_across(node: Node, axis: int) -> bool:
    """Return whether the side that is not in the graph is repeated along the axis, and varies along the other."""
    if not node.first:
        other = node.saved("self")
    elif node.operation == "Mul":
        other = node.saved("other")
    else:
        other = node.saved("target")
    if other is None or not other.dim():
        return False
    strides = other.expand(_paired_shape(node)).stride()
    return strides[axis] == 0 and strides[1 - axis] != 0


def _is_square(shape: tuple[int, ...]) -> bool:
    return len(shape) > 1 and 1 < shape[0] == shape[1]


def _is_plain_sum(start: Node) -> bool:
    """Return whether the loss rises with one error of it, or with the product itself, and weighs each pair alike."""
    has_error = start.operation not in _DIFFERENCES
    is_shifted = False
    sign = 1
    for node, user in itertools.pairwise([start, *start.consumers()]):
        if user.inputs == [node, node] or (user.operation in _ERRORS and _is_square(node.shape)):
            if is_shifted:
                return False
            has_error = True
            sign = 1
        elif user.operation in ("Mul", "Div") and _weighs_pairs(user, node):
            return False
        if user.operation in ("Add", "Sub"):
            is_shifted = True
        if user.operation == "Neg" or (user.operation == "Sub" and user.first is not node):
            sign = -sign
    return has_error and (sign > 0 or start.operation == "Mul")


def _weighs_pairs(product: Node, pairs: Node) -> bool:
    """Return whether the other factor may have a value of its own for each pair."""
    if not _is_square(product.shape):
        return False
    if product.first is pairs:
        weight = product.saved("other")
    else:
        weight = product.saved("self")
    return weight is None or 0 not in weight.expand(product.shape).stride()[:2]


def _is_unintended(graph: Graph, node: Node, crossed: dict[Node, Node]) -> bool:
    """Return whether the signs of intent are missing: an added axis, or a term that pushes the predictions apart."""
    prediction = crossed[node]
    others = [user for user in _users_of(prediction.unreshaped(), graph) if user not in crossed]
    if any(_is_square(user.shape) and user.consumer not in crossed for user in others):
        return False
    if _is_torchs_own(node):
        return True
    if prediction.operation in _TURNS or graph.of("Cdist", "Pdist", "EuclideanDist"):
        return False
    if node.operation == "Mul":
        return True
    if any(user.operation not in (*_ERRORS, *_SUMS) for user in others):
        return False
    return len(node.inputs) > 1 or _is_difference_of_vectors(node, prediction)


def _users_of(origin: Node, graph: Graph) -> list[Node]:
    """Return the operations that compute something from its result, however that was reshaped."""
    computing = graph.of(*(name for name in graph.nodes if name not in operations.RESHAPES))
    return [node for node in computing if any(operand.unreshaped() is origin for operand in node.inputs)]


def _is_difference_of_vectors(difference: Node, prediction: Node) -> bool:
    """Return whether the result is `a[i] - b[j]`. With as many outputs as examples, a target may really be square."""
    values = difference.consumer.saved("self")
    if values is None or tuple(values.shape) != difference.shape:
        return False
    first_of_other_axes = [0] * (values.dim() - 2)
    corner = values[(slice(_CORNER), slice(_CORNER), *first_of_other_axes)].cpu().double()
    noise = 4 * max(torch.finfo(values.dtype).eps, 1e-5) * float(corner.abs().max())
    across = int(len(prediction.shape) == values.dim())
    meets_several = float((corner - corner.narrow(across, 0, 1)).abs().max()) > noise
    interaction = corner - corner[:1] - corner[:, :1] + corner[:1, :1]
    return meets_several and float(interaction.abs().max()) <= noise
