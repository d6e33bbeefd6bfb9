"""Tells a branch of a model that is switched off from one whose result is lost."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator
from typing import Any

from torch import Tensor, nn

from mlflow_doctor.collect.loop.values import attributes
from mlflow_doctor.dry_run.experiments.replay import OutOfTime, Replay
from mlflow_doctor.dry_run.trace.graph import keys_of
from mlflow_doctor.dry_run.trace.operations import OperationGraph
from mlflow_doctor.dry_run.trace.tensors import fingerprint

_MOST_SETTINGS = 64
_PRODUCTS = ("mul", "mul_", "rmul", "imul", "multiply")


def is_zero(tensor: Tensor) -> bool:
    found = fingerprint(tensor)
    return found is not None and not any(found.projections)


def is_multiplied_by_zero(graph: OperationGraph[bool], branch: list[int], from_data: list[int]) -> bool:
    """Return whether a product on the branch is zero, though none of its factors that come from the data is.

    The graph's summaries are those of `is_zero`.
    """
    zeros = {number for number in from_data if graph.nodes[number].summary}
    products = (graph.nodes[number] for number in branch if number in zeros)
    return any(node.name in _PRODUCTS and zeros.isdisjoint(node.parents) for node in products)


def is_used_under_another_setting(replay: Replay, graph: OperationGraph[bool], branch: list[int]) -> bool:
    """Return whether the model passes the branch on, once any one of its settings is turned round."""
    keys = keys_of(graph.nodes)
    lost = {keys[number] for number in branch if graph.nodes[number].is_from_weights}
    for table, name in itertools.islice(_settings(replay), _MOST_SETTINGS):
        replay.restore_state()
        value = table[name]
        dict.__setitem__(table, name, _opposite(value))  # A configuration may refuse to be changed.
        try:
            if _passes_on(replay, lost):
                return True
        except OutOfTime:
            return False
        finally:
            dict.__setitem__(table, name, value)
    return False


def _passes_on(replay: Replay, lost: set[Hashable]) -> bool:
    """Return whether a pass ends on something that is computed from the nodes with those keys."""
    graph: OperationGraph[None] = OperationGraph(replay.steps.places, summarise=lambda tensor: None)
    try:
        end = replay.run(training=True, with_loss=False, keep_state=True, mode=graph).output_node
    except OutOfTime:
        raise
    except Exception:  # The next layer was built for the other setting, and may be too narrow for the branch.
        end = max((number for number, node in enumerate(graph.nodes) if node.parents), default=None)
    branch = [number for number, key in enumerate(keys_of(graph.nodes)) if key in lost]
    return end not in branch and end in graph.descendants(branch)


def _settings(replay: Replay) -> Iterator[tuple[dict[Any, Any], Any]]:
    """Yield each flag, word or zero that a model is called with or holds, as a dictionary and its key there."""
    tables = [call.arguments[1] for call in replay.recording.calls if call.models]
    tables += [vars(each) for each in replay.recording.modes if not type(each).__module__.startswith("torch.")]
    held = [each for table in tables for each in table.values() if not isinstance(each, nn.Module | Tensor)]
    tables += [each if isinstance(each, dict) else attributes(each) for each in held]  # These may be configurations.
    for table in {id(each): each for each in tables}.values():
        for name, value in list(table.items()):
            if name != "training" and not str(name).startswith("_") and _opposite(value) is not None:
                yield table, name


def _opposite(value: object) -> object:
    """Return a value that sends a test of this one the other way, or None if it is no switch."""
    if isinstance(value, bool):
        return not value
    if isinstance(value, str):
        return _OtherWord(value)
    if isinstance(value, int | float) and value == 0:
        return value + 1
    return None


class _OtherWord(str):
    """Equals every word but its own, since we do not know which others the model tests for."""

    __eq__ = str.__ne__
    __ne__ = str.__eq__
    __hash__ = str.__hash__
