"""What the time budget adds to a finding about speed that was made from other evidence."""

from __future__ import annotations

from mlflow_doctor.core.diagnosis import Evidence
from mlflow_doctor.core.evidence.time import PHASE_NAMES, PHASES, Stretch, TimeBudget
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import duration

_EARLY_SHARE, _RECENT_SHARE = 3, 10
"""The first third of the run is compared with its last tenth."""


def _budget(run: Run) -> TimeBudget | None:
    return next(iter(run.measurements(TimeBudget, required=False)), None)


def phase_that_grew(run: Run) -> list[Evidence]:
    """The phase that accounts for most of a slowdown, if the loop was timed and did slow down."""
    budget = _budget(run)
    if budget is None or len(parts := budget.stretches) < _EARLY_SHARE:
        return []
    early = Stretch.joined(parts[: len(parts) // _EARLY_SHARE])
    recent = Stretch.joined(parts[-max(2, len(parts) // _RECENT_SHARE) :])
    growth = {phase: recent.per_step(phase) - early.per_step(phase) for phase in PHASES}
    phase = max(growth, key=growth.__getitem__)
    if sum(growth.values()) < early.total / early.steps / 2:
        return []
    change = f"from {duration(early.per_step(phase))} to {duration(recent.per_step(phase))} a step"
    return [Evidence(PHASE_NAMES[phase], f"the phase that grew most, {change}")]


def largest_phase(run: Run) -> list[Evidence]:
    if (budget := _budget(run)) is None or not (whole := budget.whole).total:
        return []
    phase = max(PHASES, key=whole.per_step)
    return [
        Evidence(PHASE_NAMES[phase], f"the largest phase, with {whole.seconds[phase] / whole.total:.0%} of the time")
    ]
