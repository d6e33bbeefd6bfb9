"""The counts of a PyTorch loop. What its observers measure lies beside them in the store.

A step is one round of optimizer steps, counted from 0 at the start of the run. Nothing here holds a sample's content.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from mlflow_doctor.core.evidence.measurement import Measurement


@dataclass
class LoopCounts(Measurement):
    """How much a loop has trained, and on what. A `Missing` of this kind beside it says that the probe missed calls."""

    kind = "loop"
    when_missing = "no PyTorch loop was observed"
    name_in_summary = "the loop"
    shows_training = True

    steps: int = 0
    backwards: int = 0
    sampled_steps: int = 0
    epochs: int | None = None
    """Complete passes over the training DataLoader; None without one."""
    batch_size: int | None = None
    """The rows of the first batch that was read: as its DataLoader counts them, or else its first dimension."""
    world_size: int = 1
    devices: list[str] = field(default_factory=list)
    parameter_count: int = 0
    framework: str = ""
    """What calls backward: "trainer", "trl", "lightning" or "keras". Empty for any other loop."""


@dataclass
class Inference(Measurement):
    """PyTorch has run with gradients off, and has seen no backward pass, optimizer step or `zero_grad`."""

    kind = "inference"

    since: float
    """The time at which the run first used torch, or was reopened."""
    until: float
    """The time at which gradients were last off."""
