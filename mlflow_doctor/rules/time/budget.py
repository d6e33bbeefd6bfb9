"""How the time rules read the budget, and the wording that they share."""

from __future__ import annotations

from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Evidence
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.time import PHASE_NAMES, Stretch, TimeBudget
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import duration
from mlflow_doctor.rules.gauges import HOUR, MINUTE
from mlflow_doctor.rules.loop import reading

_UNITS = ((HOUR, "hours"), (MINUTE, "minutes"))
_FEWEST_UNITS = 10
"""A time is given in whole units, so it needs this many of them to be exact enough."""


@dataclass
class TimeRule(Detector):
    """A rule that warns only once much time has been lost."""

    needs = ("loop",)

    share: float = 0.3
    """The share of the loop's time that must be lost."""
    min_seconds: float = 60.0
    """How much must have been lost so far. Every toy job is bound by its loader and its logging."""

    def matters(self, lost: float, total: float) -> bool:
        """Return whether losing this many of the loop's `total` seconds is worth a warning."""
        return lost > 0 and lost >= max(self.min_seconds, self.share * total)

    def is_bound_by(self, budget: TimeBudget, phase: str) -> bool:
        """Return whether the time spent in a phase matters.

        The worst stretch counts as a usual one, so that one pause, such as filling a buffer, is not enough.
        """
        spent = sorted(stretch.seconds.get(phase, 0.0) for stretch in budget.stretches)
        second_worst = 0.0
        if len(spent) > 1:
            second_worst = spent[-2]
        excess = spent[-1] - second_worst
        return self.matters(sum(spent) - excess, budget.whole.total - excess)


def any_budget(run: Run) -> TimeBudget:
    """Return the time budget, whichever clock it was measured by, or skip the rule."""
    return run.evidence.get(TimeBudget) or reading.skip(run, "too few optimizer steps were timed", TimeBudget.kind)


def trusted_budget(run: Run) -> TimeBudget:
    """Return the time budget, or skip the rule if there is none that says where the device's time went."""
    budget = any_budget(run)
    if budget.clock == "host":
        raise NotChecked("the time on the device was not measured")
    return budget


def part_of(lost: float, total: float) -> str:
    """Return words such as "about 41 of these 60 minutes", for two times in seconds."""
    size, unit = _unit_for(total)
    return f"about {lost / size:,.0f} of these {total / size:,.0f} {unit}"


def _unit_for(seconds: float) -> tuple[float, str]:
    for size, unit in _UNITS:
        if seconds >= _FEWEST_UNITS * size:
            return size, unit
    return 1.0, "seconds"


def per_step(whole: Stretch, phase: str) -> Evidence:
    """Return how much of a step a phase takes."""
    part = duration(whole.per_step(phase))
    step = duration(whole.total / whole.steps)
    return Evidence(PHASE_NAMES[phase], f"on average {part} of a {step} step, over {whole.steps:,} steps")
