"""Finds a loss in which broadcasting sets each prediction against every target in the batch.

Such a loss is a plain sum over all pairs of one error, so every prediction is drawn to the same value. A loss that is
meant to be pairwise breaks that symmetry: it masks or weighs the pairs, takes a hinge, a minimum or a softmax of them,
or has another term that pushes the predictions apart. Whatever is not understood here is taken to be meant.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from mlflow_doctor.collect.probe.autograd.graph import RESHAPES, Graph, inputs, operation, saved, shape_of, unreshaped
from mlflow_doctor.collect.probe.facts import spread

Shape = tuple[int, ...]

_BUILT_IN = ("MseLoss", "SmoothL1Loss", "HuberLoss", "BinaryCrossEntropyWithLogits")
_ERRORS = ("Pow", "Abs", "Cosh")
_NORMS = ("LinalgVectorNorm", "Norm")
_SUMS = frozenset({"Mean", "Sum", "Nansum", "Stack", "Cat", "View", "Squeeze"})
_SCALINGS = frozenset({"Mul", "Div", "Neg", "ToCopy"})
_MONOTONE = frozenset({"Add", "Sub", "Rsub", "Sqrt", "Log", "Log1p", "Minimum", "Maximum"}) | _SCALINGS
_TURNS = ("Unsqueeze", "T", "Transpose", "Permute")
_HARMLESS_USES = ("Pow", "Abs", "Mean", "Sum")
_MOST_VISITS, _MOST_VISITS_ONCE_FOUND = 32, 4096
_CORNER = 32


@dataclass(frozen=True)
class Crossing:
    node: Any
    """The operation that broadcasts."""
    prediction: Any
    own: Shape
    result: Shape


@dataclass(frozen=True)
class _Route:
    """How a node counts towards the loss: as this input of a consumer, which has a route of its own."""

    consumer: Any
    position: int
    onward: _Route | None


def accidental_crossing(graph: Graph) -> Crossing | None:
    found: list[Crossing] = []
    for crossing, error, route in _crossings(graph):
        sign = _sign(route)
        if error is None:
            found += [crossing] if sign and _is_outer_product(crossing, route) else []
        elif sign < 0 or _pairs_predictions(crossing):
            return None  # it pushes predictions apart, which is what makes sense of the other terms
        elif sign and _is_accident(crossing, error):
            found.append(crossing)
    return next((each for each in found if not _may_be_spread_elsewhere(graph, each, found)), None)


def _crossings(graph: Graph) -> Iterator[tuple[Crossing, Any, _Route | None]]:
    """Each with the error that is taken of it, or None for a product. A usual loss ends this at its first node."""
    stack: list[tuple[Any, _Route | None]] = [(root, None) for root in graph.roots]
    seen, visits, most = set(), 0, _MOST_VISITS
    while stack and visits < most:
        node, route = stack.pop()
        name = operation(node)
        if node in seen or not (name in _MONOTONE or name in _SUMS or name in (*_BUILT_IN, *_ERRORS, *_NORMS)):
            continue
        seen.add(node)
        shape, operands = shape_of(node), inputs(node)
        visits += bool(shape) or name != "Add"  # a penalty for each parameter may make a long chain of these
        is_square = _is_square(shape)
        is_self_product = name == "Mul" and len(operands) == 2 and operands[0] is operands[1]
        met = None
        if name in _BUILT_IN:
            met = _crossed(node), node, route
        elif name in _NORMS or (is_square and (name in _ERRORS or is_self_product)):
            met = _beneath(node, route)
        elif is_square and name == "Mul" and (product := _crossed(node)):
            met = product, None, route
        elif name in _MONOTONE or not shape or (name in _SUMS and not is_square):
            below = [(child, position) for position, (child, _) in enumerate(node.next_functions) if child is not None]
            if is_square and name in ("Mul", "Div"):
                below = [each for each in below if _is_square(shape_of(each[0]))]
            stack += [(child, _Route(node, position, route)) for child, position in reversed(below)]
        if met is not None and met[0] is not None:
            most = _MOST_VISITS_ONCE_FOUND
            yield met[0], met[1], met[2]


def _beneath(error: Any, route: _Route | None) -> tuple[Crossing | None, Any, _Route | None]:
    """The difference that an error is taken of, with the innermost error, as in `((a - b) / scale).abs() ** 2`."""
    node = inputs(error)[0]
    while (name := operation(node)) in _ERRORS or name in _SCALINGS:
        if name in _ERRORS:
            error = node
        elif not _weight(node, 0 if node.next_functions[0][0] is not None else 1):
            break
        node = inputs(node)[0]
    return _crossed(node) if operation(node) in ("Sub", "Rsub") else None, error, route


def _is_square(shape: Shape) -> bool:
    return len(shape) > 1 and 1 < shape[0] == shape[1]


def _axis(own: Shape, result: Shape) -> int | None:
    """Which of the result's two batch dimensions an operand of this shape runs along, if it is only one."""
    if own == (result[0], 1, *result[2:]):
        return 0
    return 1 if own in (result[1:], (1, *result[1:])) else None


def _unexpanded(node: Any) -> Any:
    return inputs(node)[0] if operation(node) == "Expand" else node


def _crossed(node: Any) -> Crossing | None:
    operands = inputs(node)
    result = shape_of(operands[0] if operation(node) in _BUILT_IN else node)
    if not _is_square(result):
        return None
    operands = [_unexpanded(each) for each in operands]
    axes = {_axis(shape_of(each), result) for each in operands}
    if None in axes or len(axes) < len(operands):
        return None
    return Crossing(node, operands[0], shape_of(operands[0]), result)


def _routes(route: _Route | None) -> Iterator[_Route]:
    while route is not None:
        yield route
        route = route.onward


def _sign(route: _Route | None) -> int:
    """Whether the loss rises or falls with the node; 0 if its pairs are weighed, or that cannot be told."""
    sign = 1
    for step in _routes(route):
        name = operation(step.consumer)
        if name in _SCALINGS:
            sign *= _weight(step.consumer, step.position)
        elif (name, step.position) in (("Sub", 1), ("Rsub", 0)):
            sign = -sign
    return sign


def _weight(scaling: Any, position: int) -> int:
    """The sign of what this input is multiplied by; 0 if that differs from pair to pair."""
    name = operation(scaling)
    if name in ("Neg", "ToCopy"):
        return -1 if name == "Neg" else 1
    if name == "Div" and position:
        return 0
    factor = saved(scaling, "self" if position else "other")
    if factor is None:
        return 0
    result = shape_of(scaling)
    if _is_square(result) and 0 not in factor.expand(result).stride()[:2]:
        return 0
    return int(factor.sum().sign().nan_to_num())


def _is_turned(prediction: Any, result: Shape) -> bool:
    """Whether it was unsqueezed or transposed, as one does to make pairs."""
    if shape_of(prediction) == (1, *result[1:]):
        return True
    while operation(prediction) in _SCALINGS:
        prediction = inputs(prediction)[0]
    return operation(prediction) in _TURNS


def _pairs_predictions(crossing: Crossing) -> bool:
    operands = [_unexpanded(each) for each in inputs(crossing.node)]
    if len(operands) < 2:
        return False
    is_shaped = any(_is_turned(each, crossing.result) or operation(each) in ("View", "Reshape") for each in operands)
    return is_shaped or unreshaped(operands[0]) is unreshaped(operands[1])


def _is_by_torch(crossing: Crossing) -> bool:
    """Torch's own losses expand both sides first, and warn that they do."""
    return operation(inputs(crossing.node)[0]) == "Expand"


def _is_accident(crossing: Crossing, error: Any) -> bool:
    if _is_turned(crossing.prediction, crossing.result) and not _is_by_torch(crossing):
        return False
    if len(inputs(crossing.node)) == 2:
        return True
    across = 1 if _axis(crossing.own, crossing.result) == 0 else 0
    is_built_in = operation(error) in _BUILT_IN
    values = saved(error, "target" if is_built_in and error.next_functions[0][0] is not None else "self")
    if values is None or tuple(values.shape) != crossing.result:
        return False
    if is_built_in and 0 in values.stride()[:2]:
        return values.stride(across) != 0
    return _is_made_of_vectors(values, across)


def _is_made_of_vectors(values: Any, across: int) -> bool:
    """With as many outputs as examples a target may really be square. Crossed, it is `a[i] + b[i] * c[j] + d[j]`."""
    corner = values[:_CORNER, :_CORNER]
    corner = corner.reshape(*corner.shape[:2], 1) if corner.dim() == 2 else corner
    while corner.dim() > 3:
        corner = corner.select(2, corner.shape[2] // 2)
    corner = corner[..., spread(range(corner.shape[2]), 16)].cpu().double()
    noise = 4 * max(torch.finfo(values.dtype).eps, 1e-5) * float(corner.abs().max())
    if not float((corner - corner.narrow(across, 0, 1)).abs().max()) > noise:
        return False  # each prediction meets one value, however often
    residue = corner - corner[:1] - corner[:, :1] + corner[:1, :1]
    if values.dim() == 2 and len(corner) >= 6 and float(residue.abs().max()) > noise:
        row, column = divmod(int(residue.abs().argmax()), len(residue))
        residue = residue - residue[:, column, None] * residue[None, row] / residue[row, column]
    return float(residue.abs().max()) <= noise


def _is_outer_product(crossing: Crossing, route: _Route | None) -> bool:
    """`(log_probability * advantage).mean()`, of `[N, 1]` and `[N]`, is only the product of their means."""
    is_first = crossing.node.next_functions[0][0] is not None
    factor = saved(crossing.node, "other" if is_first else "self")
    if factor is None or len(inputs(crossing.node)) > 1 or _is_turned(crossing.prediction, crossing.result):
        return False
    column, flat = (crossing.result[0], 1, *crossing.result[2:]), crossing.result[1:]
    curves = [step.consumer for step in _routes(route) if operation(step.consumer) in ("Sqrt", "Log", "Log1p")]
    return {crossing.own, tuple(factor.shape)} == {column, flat} and not any(map(shape_of, curves))


def _may_be_spread_elsewhere(graph: Graph, crossing: Crossing, accidents: list[Crossing]) -> bool:
    """A difference does not save its operands' shapes, so `a - b.T` looks like `a - b`. The other terms must tell."""
    if operation(crossing.node) == "Mul" or _is_by_torch(crossing):
        return False
    if graph.of("Cdist", "Pdist", "EuclideanDist"):
        return True
    origin, known = unreshaped(crossing.prediction), {each.node for each in accidents}
    return any(
        node not in known and any(unreshaped(each) is origin for each in inputs(node))
        for name, nodes in graph.nodes.items()
        if name not in RESHAPES and name not in _HARMLESS_USES
        for node in nodes
    )
