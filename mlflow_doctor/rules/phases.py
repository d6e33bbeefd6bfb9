"""What the time budget adds to a finding about speed that was made from other evidence."""

from __future__ import annotations

from mlflow_doctor.core.diagnosis import Evidence
from mlflow_doctor.core.evidence.time import PHASE_NAMES, PHASES, Stretch, TimeBudget
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import duration

_EARLY_PARTS = 3
"""The run's first third shows how long a phase usually took."""
_RECENT_PARTS = 10
"""Its last tenth shows how long the phase takes now."""
_FEWEST_RECENT_STRETCHES = 2
_LEAST_GROWTH = 1 / 2
"""A loop has slowed down if a step has grown by this share."""


def _budget(run: Run) -> TimeBudget | None:
    return next(iter(run.measurements(TimeBudget, required=False)), None)


def phase_that_grew(run: Run) -> list[Evidence]:
    """Return the phase that accounts for most of a slowdown, if the loop was timed and did slow down."""
    budget = _budget(run)
    if budget is None or len(budget.stretches) < _EARLY_PARTS:
        return []
    early_count = len(budget.stretches) // _EARLY_PARTS
    recent_count = max(_FEWEST_RECENT_STRETCHES, len(budget.stretches) // _RECENT_PARTS)
    early = Stretch.joined(budget.stretches[:early_count])
    recent = Stretch.joined(budget.stretches[-recent_count:])
    growth = {phase: recent.per_step(phase) - early.per_step(phase) for phase in PHASES}
    if sum(growth.values()) < early.total / early.steps * _LEAST_GROWTH:
        return []
    phase = max(growth, key=growth.__getitem__)
    change = f"from a mean of {duration(early.per_step(phase))} to {duration(recent.per_step(phase))} a step"
    return [Evidence(PHASE_NAMES[phase], f"the phase that grew most, {change}")]


def largest_phase(run: Run) -> list[Evidence]:
    """Return the phase that takes the most time, if the loop was timed."""
    budget = _budget(run)
    if budget is None:
        return []
    whole = budget.whole
    if not whole.total:
        return []
    phase = max(PHASES, key=whole.per_step)
    share = whole.seconds[phase] / whole.total
    return [Evidence(PHASE_NAMES[phase], f"the largest phase, with {share:.0%} of the time")]
