"""The operations of a pass as a graph, and the search in it for where a difference began."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from mlflow_doctor.core.evidence.experiments import Place
from mlflow_doctor.dry_run.trace.fingerprint import Fingerprint

Summary = TypeVar("Summary")
GIVEN = "given"
"""The name of a node for a tensor that no traced operation made."""
WEIGHT = "weight"


@dataclass
class Node(Generic[Summary]):
    """One tensor. A node comes after its parents."""

    name: str
    """The name of the function that made it, or GIVEN, or WEIGHT."""
    place: Place
    shape: tuple[int, ...]
    summary: Summary | None
    parents: list[int] = field(default_factory=list)
    is_from_weights: bool = False
    has_gradient: bool = False
    gradient: Fingerprint | None = None


def keys_of(nodes: Sequence[Node[Summary]]) -> list[Hashable]:
    """Return a key for each node, by which it is found again in another pass over the same code.

    Its number would not do, since a cast or a copy may make a node in one pass and none in the other.
    """
    counts: Counter[Hashable] = Counter()
    keys: list[Hashable] = []
    for node in nodes:
        kind = (node.name, *node.place.lines, node.place.library_line, node.place.module)
        counts[kind] += 1
        keys.append((kind, counts[kind]))
    return keys


def twins_in(others: Sequence[Node[Summary]], nodes: Sequence[Node[Summary]]) -> list[Summary | None]:
    """Return, for each of the nodes, the summary of the same operation among the others, if it has the same shape."""
    by_key = dict(zip(keys_of(others), others, strict=True))
    summaries: list[Summary | None] = []
    for key, node in zip(keys_of(nodes), nodes, strict=True):
        twin = by_key.get(key)
        if twin is not None and twin.shape == node.shape:
            summaries.append(twin.summary)
        else:
            summaries.append(None)
    return summaries


def ancestors(parents_of: Callable[[int], Sequence[int]], last: int, stops_at: Callable[[int], bool]) -> list[int]:
    """Return the nodes that lead to `last`, in their order, without those at or behind which the search stops."""
    found: set[int] = set()
    waiting = [last]
    while waiting:
        number = waiting.pop()
        if number not in found and not stops_at(number):
            found.add(number)
            waiting += parents_of(number)
    return sorted(found)


def departure(nodes: Sequence[Node[Summary]], last: int, differs: Callable[[int], bool | None]) -> list[int]:
    """Return the nodes that differ and pass their difference on to `last`, the earliest first.

    `differs` gives None where it cannot tell. A difference that vanishes again, as when the same thing is computed in
    another order, is left out, because the search stops at each node that agrees.
    """
    on_the_way = ancestors(lambda number: nodes[number].parents, last, lambda number: differs(number) is False)
    return [number for number in on_the_way if differs(number)]
