"""The measurements of what a loop minimises, and of where that changed."""

from __future__ import annotations

from dataclasses import dataclass

from mlflow_doctor.core.evidence.measurement import Measurement


@dataclass
class ObjectiveChange(Measurement):
    """The loop took up another dataset, other terms of the loss or another call of backward, and has not gone back."""

    kind = "objective-changes"

    after_step: int
    """The last optimizer step that was seen to be of the old kind."""
    step: int
    """The first that was seen to be of the new kind."""
    parts: list[str]
    """What changed: "data", "loss", "weights" (those of the loss's terms, or their number) or "line"."""
    location: str
    """The line that calls backward since."""
    growth: float | None = None
    """If only the weights changed, the largest factor by which one grew. A term that is new, or was 0, has none."""


@dataclass
class RisingWeights(Measurement):
    """The weights of the loss's terms grew bit by bit, as that of a VAE's KL term often does."""

    kind = "rising-weights"

    first_step: int
    last_step: int
    growth: float | None = None
    """The largest factor by which one has grown. A weight that began at 0 has none."""
    is_over: bool = True
    """They have since been seen to hold still. Otherwise they may have grown on, unseen."""


@dataclass
class LossOperations(Measurement):
    """Autograd's names for the operations between the model's last layers and its losses."""

    kind = "loss-operations"

    names: list[str]
