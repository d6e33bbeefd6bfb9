"""Whether a stopped run's weights are worth a checkpoint."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn

NOT_SAVED = "The weights are no longer finite, so no checkpoint is saved."


def weights_are_finite(model: nn.Module) -> bool:
    """Return whether every weight is finite. Of a sharded model, only this rank's shards are read."""
    for weight in model.parameters():
        shard = weight
        if hasattr(weight, "to_local"):
            shard = weight.to_local()
        has_floats = shard.is_floating_point() and not shard.is_meta
        if has_floats and not shard.isfinite().all():
            return False
    return True
