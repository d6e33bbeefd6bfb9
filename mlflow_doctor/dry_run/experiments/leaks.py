"""Measures whether a change of the input reaches outputs that should not depend on it, and finds where."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.experiments import RECURRENT, Leak
from mlflow_doctor.dry_run.experiments.layouts import Watch
from mlflow_doctor.dry_run.experiments.passes import NOTICEABLE, Changes, Pass, difference, differences
from mlflow_doctor.dry_run.experiments.recording import Input
from mlflow_doctor.dry_run.experiments.replay import OutOfTime, Replay
from mlflow_doctor.dry_run.trace.fingerprint import Fingerprint, distance
from mlflow_doctor.dry_run.trace.graph import WEIGHT, Node, ancestors, departure, twins_in
from mlflow_doctor.dry_run.trace.operations import OperationGraph
from mlflow_doctor.dry_run.trace.tensors import fingerprint

Watched = list[Fingerprint | None]
"""The fingerprint of a whole tensor, and then that of its watched places under each layout."""
_REDUCTIONS = ("mean", "sum", "std", "var", "max", "min", "amax", "amin", "median", "norm")
_SHARE_OF_NOISE = 0.1
"""Where an unchanged pass moves by this share of a difference, only a gradient can show that the change caused it."""


def measure(
    replay: Replay, changes: Changes, watch: Watch, training: bool = False, merging: Sequence[str] = ()
) -> Leak | None:
    """Return None if the output has no known layout. The layout with the least difference is taken as the true one.

    `merging` names the operations that count as reductions when their result has lost the watched dimension.
    """
    before = replay.baseline
    if training:
        before = replay.run(training=True, with_loss=False)
    after = replay.run(changes, training=training, with_loss=False)
    if after.output.shape != before.output.shape or not before.output.dim():
        return None

    changed = differences(before.output, after.output)
    masks = [mask.to(changed.device).expand(changed.shape) for mask in watch(changed.shape) if mask.any()]
    if not masks:
        return None
    mask = min(masks, key=lambda each: float((changed * each).max()))
    leak = Leak(
        difference=float((changed * mask).max()),
        share=float(((changed > NOTICEABLE) & mask).sum() / mask.sum()),
        precision=replay.precision,
    )
    if leak.difference <= NOTICEABLE or training:
        return leak

    leak.gradient = _gradient(replay, changes, after, mask)
    if not leak.gradient and _noise(replay) > _SHARE_OF_NOISE * leak.difference:
        if leak.gradient is None:
            raise NotChecked("two passes differ even with the same input and the same seed")
        return Leak(difference=0.0, share=0.0, precision=replay.precision)
    with contextlib.suppress(OutOfTime):  # The leak is known even without its place.
        _locate(leak, replay, changes, watch, [*_REDUCTIONS, *merging])
    return leak


def _noise(replay: Replay) -> float:
    """Return how far the output moves with no change at all, as it does if the model has a generator of its own."""
    return difference(replay.baseline.output, replay.run(with_loss=False).output)


def changes_output(replay: Replay, changes: Changes) -> bool:
    return difference(replay.baseline.output, replay.run(changes, with_loss=False).output) > NOTICEABLE


def worst(leaks: Sequence[Leak]) -> Leak:
    return max(leaks, key=lambda leak: (leak.gradient or 0.0, leak.difference))


def _gradient(replay: Replay, changes: Changes, after: Pass, mask: Tensor) -> float | None:
    """Return the gradient from the watched outputs to the changed part, or None if it cannot be computed.

    Rounding, and experts with a limited capacity, change an output without giving it a gradient.
    """
    try:
        with _for_gradients_of_inputs(replay):
            found = replay.run(gradients=True, with_loss=False)
            if not found.output.requires_grad:
                return None
            # `torch.autograd.grad` cannot pass through a reentrant checkpoint.
            found.output.backward(torch.randn_like(found.output) * mask)
    except (RuntimeError, ValueError):  # There is no memory for it, or an operation has no derivative.
        return None

    shares = []
    for key, source in found.sources.items():
        where = _changed_places(key, changes, found, after)
        if source.grad is not None and where is not None and where.any():
            sizes = source.grad.nan_to_num(0.0, 0.0, 0.0).abs()
            shares.append(float(sizes[where].max() / sizes.max().clamp(min=1e-30)))
    return max(shares, default=None)


@contextlib.contextmanager
def _for_gradients_of_inputs(replay: Replay) -> Iterator[None]:
    trained = [each for each in replay.recording.weights if each.requires_grad]
    used_cudnn = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = False  # Its recurrent layers have no backward pass in eval mode.
    try:
        for weight in trained:
            weight.requires_grad_(False)
        with torch.enable_grad():
            yield
    finally:
        torch.backends.cudnn.enabled = used_cudnn
        for weight in trained:
            weight.requires_grad_(True)


def _changed_places(key: Input | int, changes: Changes, before: Pass, after: Pass) -> Tensor | None:
    if isinstance(key, Input):
        return changes.get(key, key.value) != key.value
    if key < len(after.lookups) and after.lookups[key].ids.shape == before.lookups[key].ids.shape:
        return after.lookups[key].ids != before.lookups[key].ids
    return None


def _locate(leak: Leak, replay: Replay, changes: Changes, watch: Watch, reductions: Sequence[str]) -> None:
    """Note the first operation that passes the change on to watched places, however its result is laid out."""
    before, _ = _watched_graph(replay, {}, watch)
    after, output = _watched_graph(replay, changes, watch)
    if output is None:
        return
    twins = twins_in(before, after)

    def has_leaked(number: int) -> bool | None:
        node = after[number]
        twin = twins[number]
        if not node.parents:
            return False
        if twin is None or node.summary is None:
            return None
        whole, *layouts = [distance(*pair) > NOTICEABLE for pair in zip(node.summary, twin, strict=True)]
        if not whole:
            return False
        if not layouts:
            # After a reduction over the watched dimension, the changed part can no longer be told from the rest.
            had_layout = any(len(after[parent].summary or ()) > 1 for parent in node.parents)
            return (had_layout and node.name in reductions) or None
        return all(layouts)

    first = next(iter(departure(after, output, has_leaked)), output)
    leak.operation = after[first].name
    leak.place = after[first].place
    earlier = ancestors(lambda number: after[number].parents, first, lambda number: has_leaked(number) is False)
    leak.is_through_final_state = any(_is_final_state(after[number]) for number in earlier)
    operands = [after[parent] for node in after[first : output + 1] for parent in node.parents]
    leak.is_after_layers = not any(each.name == WEIGHT and math.prod(each.shape) > 1 for each in operands)


def _is_final_state(node: Node[Watched]) -> bool:
    """Return whether a recurrent layer's result has no watched places, and is no packed sequence either."""
    return node.name in RECURRENT and len(node.shape) == 3 and len(node.summary or ()) == 1


def _watched_graph(replay: Replay, changes: Changes, watch: Watch) -> tuple[list[Node[Watched]], int | None]:
    def summarise(tensor: Tensor) -> Watched | None:
        if tensor.layout != torch.strided or not tensor.dim() or not tensor.numel():
            return None
        masks = [mask.to(tensor.device) for mask in watch(tensor.shape)]
        return [fingerprint(tensor), *(fingerprint(tensor.where(mask, 0)) for mask in masks)]

    graph = OperationGraph(replay.steps.places, summarise)
    found = replay.run(changes, with_loss=False, mode=graph)
    return graph.nodes, found.output_node
