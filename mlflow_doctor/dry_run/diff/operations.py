"""Finds the operation at which the graphs of two runs part.

An operation is recognised by its result and not by its place, so functions may be renamed, split and reordered.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mlflow_doctor.dry_run.trace.fingerprint import Fingerprint, distance
from mlflow_doctor.dry_run.trace.graph import Node, ancestors, departure, keys_of, twins_in
from mlflow_doctor.dry_run.trace.reading import Trace
from mlflow_doctor.dry_run.trace.records import Result

Nodes = Sequence[Node[Result]]
_MARGIN = 6.0
_LEAST_ROUNDING = 1e-6


@dataclass
class Graph:
    """One run's operations, with what each is recognised by."""

    nodes: Nodes
    values: list[list[Fingerprint]]
    """For each node, the fingerprints under which another run may have its result."""
    roundings: list[float]
    """For each node, what rounding does to its result."""
    roots: list[int]

    @classmethod
    def of(cls, nodes: Nodes, roots: list[int], nudged: Nodes = (), usual_rounding: float = 0.0) -> Graph:
        """Build a graph. What comes from the weights, and has no twin in the nudged run, gets the usual rounding."""
        values = [[node.summary.whole] if node.summary and node.summary.whole else [] for node in nodes]
        roundings = []
        for node, twin in zip(nodes, twins_in(nudged, nodes), strict=True):
            rounding = usual_rounding if node.is_from_weights else 0.0
            if twin is not None and node.summary is not None and node.parents and node.is_from_weights:
                rounding = max(distance(node.summary.whole, twin.whole), usual_rounding / 10)
            roundings.append(max(rounding, _LEAST_ROUNDING))
        return cls(nodes, values, roundings, roots)

    @classmethod
    def of_update(cls, trace: Trace, number: int, nudged: Trace | None = None, usual_rounding: float = 0.0) -> Graph:
        update = trace.updates[number]
        roots = [each.node for each in update.backwards if each.node is not None]
        twins: Nodes = []
        if nudged and number < len(nudged.updates):
            twins = nudged.updates[number].graph
        return cls.of(update.graph, roots, twins, usual_rounding)

    def over_all_parts(self, trace: Trace, number: int) -> Graph:
        """Return the graph of the first backward pass, with each result summed over all passes and ranks.

        What has a row for each sample then adds up to the same, however the step's rows were split. Any other result
        is the same in each part or is a mean, so the mean over the parts is given too.
        """
        parts: defaultdict[Hashable, list[Fingerprint]] = defaultdict(list)
        for update in trace.on_every_rank(number):
            ends = [each.node + 1 for each in update.backwards if each.node is not None]
            for start, end in zip([0, *ends], ends, strict=False):
                nodes = update.graph[start:end]
                for key, node in zip(keys_of(nodes), nodes, strict=True):
                    if node.summary and node.summary.pooled:
                        parts[key].append(node.summary.pooled)

        first_pass = self.nodes[: self.roots[0] + 1] if self.roots else []
        values = [_sum_and_mean(parts[key]) for key in keys_of(first_pass)]
        return replace(self, nodes=first_pass, values=values, roots=self.roots[:1])


class Matcher:
    """Says whether a result is one that a graph has too."""

    def __init__(self, fingerprints: Sequence[Sequence[Fingerprint]], roundings: Sequence[float]) -> None:
        by_shape: defaultdict[tuple[int, ...], list[tuple[float, ...]]] = defaultdict(list)
        for own, rounding in zip(fingerprints, roundings, strict=False):
            for each in own:
                by_shape[each.shape].append((*each.projections, rounding))
        self._by_shape = {shape: np.array(rows) for shape, rows in by_shape.items()}

    def has(self, fingerprint: Fingerprint, rounding: float) -> bool:
        rows = self._by_shape.get(fingerprint.shape)
        if rows is None:
            return False
        known = rows[:, :-1]
        apart = np.linalg.norm(known - fingerprint.projections, axis=1)
        size = np.maximum(np.linalg.norm(known, axis=1), np.linalg.norm(fingerprint.projections))
        return bool((apart <= _MARGIN * np.maximum(rows[:, -1], rounding) * size).any())


def departures(graph: Graph, other: Graph, roots: Sequence[int]) -> list[int]:
    """Return the nodes whose results the other graph lacks, on the way to the first root that has any."""
    matcher = Matcher(other.values, other.roundings)

    def differs(number: int) -> bool | None:
        values = graph.values[number]
        if not values:
            return None
        if not any(matcher.has(each, graph.roundings[number]) for each in values):
            return True
        # One number may agree by chance, or because a head that is still zero gives the same loss for any input.
        if values[0].size == 1 and number in roots:
            return None
        return False

    for root in roots:
        departed = departure(graph.nodes, root, differs)
        if departed:
            return departed
    return []


def gradient_departure(graph: Graph, other: Graph, weight_node: int) -> int | None:
    """Return the last operation behind the weight whose backward pass gave a gradient that the other graph lacks."""
    gradients = [[node.gradient] if node.gradient else [] for node in other.nodes]
    matcher = Matcher(gradients, [max(other.roundings)] * len(gradients))
    users: defaultdict[int, list[int]] = defaultdict(list)
    for number, node in enumerate(graph.nodes):
        for parent in node.parents:
            users[parent].append(number)

    def agrees(number: int) -> bool:
        gradient = graph.nodes[number].gradient
        return gradient is not None and matcher.has(gradient, 0.0)

    leads_to_loss = _leading_to_loss(graph)
    behind_weight = ancestors(users.__getitem__, weight_node, lambda each: each not in leads_to_loss)
    other_cuts = Matcher([other.values[each] for each in _cuts(other)], [max(other.roundings)] * len(other.nodes))
    for number in _cuts(graph):
        if number in behind_weight and not any(other_cuts.has(each, 0.0) for each in graph.values[number]):
            return number

    differing = ancestors(users.__getitem__, weight_node, lambda each: each not in leads_to_loss or agrees(each))
    computed = [each for each in differing if graph.nodes[each].parents and graph.nodes[each].has_gradient]
    if not computed:
        return None
    # A tensor's gradient comes from the operations that use it.
    return next((user for user in users[computed[-1]] if user in leads_to_loss), computed[-1])


def _cuts(graph: Graph) -> list[int]:
    """Return the operations that pass a value on to the loss and no gradient back, as `detach` does."""
    found = []
    for number in sorted(_leading_to_loss(graph)):
        node = graph.nodes[number]
        if not node.has_gradient and any(graph.nodes[parent].has_gradient for parent in node.parents):
            found.append(number)
    return found


def _leading_to_loss(graph: Graph) -> set[int]:
    return {each for root in graph.roots for each in ancestors(_parents(graph), root, lambda number: False)}


def is_forward_exact(baseline: Trace, run: Trace, number: int) -> bool:
    """Whether all that leads to the run's loss was computed by the baseline too, as far as the graphs can tell."""
    known = {node.summary.whole for node in baseline.updates[number].graph if node.summary}
    graph = Graph.of_update(run, number)
    return all(value in known for each in _leading_to_loss(graph) for value in graph.values[each])


def _parents(graph: Graph) -> Callable[[int], Sequence[int]]:
    return lambda number: graph.nodes[number].parents


def _sum_and_mean(parts: list[Fingerprint]) -> list[Fingerprint]:
    if not parts or len({each.size for each in parts}) > 1:
        return []
    total = sum(parts[1:], start=parts[0])
    return [total, total.scaled(1 / len(parts))]
