"""What one traced run is asked to do."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class TracePlan:
    """What one traced run is asked to do. It travels to the script's processes as JSON."""

    steps: int | None = None
    """The steps to trace as the script takes them. None leaves it to the clock."""
    last_step: int | None = None
    """Until this step, later epochs are cut short to reach an evaluation. None leaves it to the clock."""
    may_cut_epochs: bool = True
    detailed_steps: list[int] = field(default_factory=lambda: [0, 1])
    """The steps in which each operation is traced."""
    awaits_optimizer: bool = True
    """Whether details and nudges begin only once an optimizer exists. Before that, the script is setting itself up."""
    nudge: float = 0.0
    """From `first_nudged_step` on, each layer's result is moved by this share, as rounding might move it."""
    first_nudged_step: int = 0
    stops_at_checkpoint: bool = False
    """Whether to stop at the first update after a checkpoint, once `steps` have been taken."""
    is_for_listing: bool = False
    """Whether it matters more to reach much code than to see whole evaluations. The script then need not train."""
    steps_with_state: list[int] = field(default_factory=list)
