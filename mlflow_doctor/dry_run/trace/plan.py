"""What one traced run is asked to do."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class TracePlan:
    """It travels to the script's processes as JSON."""

    steps: int | None = None
    """The steps to trace as the script takes them. None leaves it to the clock."""
    last_step: int | None = None
    """Until this step, later epochs are cut short to reach an evaluation. None leaves it to the clock."""
    detailed_steps: list[int] = field(default_factory=lambda: [0, 1])
    """Those in which each operation is traced."""
    nudge: float = 0.0
    """From `first_nudged_step` on, each layer's result is moved by this share, as rounding might move it."""
    first_nudged_step: int = 0
    stops_at_checkpoint: bool = False
    """Whether to stop at the first update after a checkpoint, once `steps` have been taken."""
    steps_with_state: list[int] = field(default_factory=list)
