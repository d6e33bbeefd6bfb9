"""Measures whether a change of the input reaches outputs that should not depend on it, and finds where."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from mlflow_doctor.core.evidence.experiments import Leak
from mlflow_doctor.dry_run.experiments.recording import Input
from mlflow_doctor.dry_run.experiments.replay import Changes, OutOfTime, Pass, Replay, difference, differences

Watch = Callable[[Sequence[int]], list[Any]]
"""For a tensor of this shape: the places that must not change, as a mask for each way in which it may be laid out."""
NOTICEABLE = 1e-5
"""Rounding in float32 stays below this."""


def by_position(watched: Any) -> Watch:
    """`watched` has a row for each sequence. The batch may come first or second, and the two may be flattened."""

    def watch(shape: Sequence[int]) -> list[Any]:
        masks = [watched, watched.T, watched[:, :-1], watched.T[:-1]]
        found = [mask for mask in masks if mask.shape == tuple(shape[:2])]
        found += [mask.flatten() for mask in masks if mask.numel() == shape[0]]
        return found or [watched[:, None]] * (tuple(shape[::2]) == watched.shape and len(shape) == 3)

    return watch


def other_tokens(ids: Any, where: Any, vocabulary: int) -> Any:
    return torch.where(where.to(ids.device), (ids + 1) % vocabulary, ids)


def measure(replay: Replay, changes: Changes, watch: Watch, training: bool = False) -> Leak | None:
    """None if the output has no known layout. The layout with the least difference is taken to be the true one."""
    before = replay.run(training=True, with_loss=False) if training else replay.baseline
    after = replay.run(changes, training=training, with_loss=False)
    if after.output.shape != before.output.shape:
        return None
    changed = differences(before.output, after.output)
    masks = [_spread(mask, changed) for mask in watch(changed.shape) if mask.any()]
    if not masks:
        return None
    mask = min(masks, key=lambda each: float((changed * each).max()))
    share = float(((changed > NOTICEABLE) & mask).sum() / mask.sum())
    leak = Leak(float((changed * mask).max()), share, precision=replay.precision)
    if leak.difference > NOTICEABLE and not training:
        leak.gradient = _gradient(replay, changes, after, mask)
        leak.module = _first_module(replay, changes, watch)
    return leak


def changes_output(replay: Replay, changes: Changes) -> bool:
    return difference(replay.baseline.output, replay.run(changes, with_loss=False).output) > NOTICEABLE


def worst(leaks: Sequence[Leak]) -> Leak:
    return max(leaks, key=lambda leak: (leak.gradient, leak.difference))


def _spread(mask: Any, tensor: Any) -> Any:
    return mask.to(tensor.device).reshape(*mask.shape, *[1] * (tensor.dim() - mask.dim())).expand(tensor.shape)


def _gradient(replay: Replay, changes: Changes, after: Pass, mask: Any) -> float:
    """Rounding, and experts with a limited capacity, change an output without giving it a gradient."""
    try:
        with torch.enable_grad(), torch.backends.cudnn.flags(enabled=False):  # Its RNNs have no backward in eval mode.
            found = replay.run(gradients=True, with_loss=False)
            direction = torch.randn_like(found.output) * mask
            gradients = torch.autograd.grad(found.output, list(found.sources.values()), direction, allow_unused=True)
    except (RuntimeError, ValueError):  # The output has no gradient, or there is no memory for one.
        return 0.0
    shares = [0.0]
    for key, gradient in zip(found.sources, gradients, strict=True):
        if isinstance(key, Input):
            where = changes.get(key, key.value) != key.value
        elif key < len(after.lookups) and after.lookups[key].ids.shape == found.lookups[key].ids.shape:
            where = after.lookups[key].ids != found.lookups[key].ids
        else:
            continue
        if gradient is not None and where.any() and (sizes := gradient.nan_to_num(0.0, 0.0, 0.0).abs()).any():
            shares.append(float(sizes[where].max() / sizes.max()))
    return max(shares)


def _first_module(replay: Replay, changes: Changes, watch: Watch) -> str:
    try:
        before, after = _activations(replay, {}, watch), _activations(replay, changes, watch)
    except OutOfTime:
        return ""
    for (module, old, masks), (_, new, _) in zip(before, after, strict=False):
        changed = differences(old, new) if old.shape == new.shape else None
        if changed is not None and all((changed * _spread(mask, changed)).max() > NOTICEABLE for mask in masks):
            return "" if module is None else replay.name_of(module)
    return replay.name_of(replay.models[-1])


def _activations(replay: Replay, changes: Changes, watch: Watch) -> list[tuple[Any, Any, list[Any]]]:
    """Each is reduced to its first two dimensions, so that those of a large model fit in memory."""
    found = []

    def visit(tensor: Any, module: Any) -> None:
        masks = watch(tensor.shape) if tensor.is_floating_point() and tensor.dim() and tensor.numel() else []
        if masks and all(mask.dim() <= 2 for mask in masks):
            values = tensor.float().reshape(*tensor.shape[:2], -1)
            weights = torch.arange(values.shape[-1], device=values.device).cos()
            found.append((module, (values * weights).sum(-1), masks))

    with replay.tracing_modules(visit):
        replay.run(changes, with_loss=False)
    return found
