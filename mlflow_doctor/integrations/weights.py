"""Whether a stopped run's weights are worth a checkpoint."""

from typing import Any

NOT_SAVED = "The weights are no longer finite, so no checkpoint is saved."


def weights_are_finite(model: Any) -> bool:
    """Of this rank's shards."""
    shards = (weight.to_local() if hasattr(weight, "to_local") else weight for weight in model.parameters())
    return all(bool(shard.isfinite().all()) for shard in shards if shard.is_floating_point() and not shard.is_meta)
