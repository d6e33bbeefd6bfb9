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

_UNITS, _FEWEST_UNITS = ((HOUR, "hours"), (MINUTE, "minutes")), 10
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
        return lost > 0 and lost >= max(self.min_seconds, self.share * total)

    def is_bound_by(self, budget: TimeBudget, phase: str) -> bool:
        """The worst stretch counts as a usual one, so that one pause, such as filling a buffer, is not enough."""
        spent = sorted(each.seconds.get(phase, 0.0) for each in budget.stretches)
        excess = spent[-1] - (spent[-2] if len(spent) > 1 else 0.0)
        return self.matters(sum(spent) - excess, budget.whole.total - excess)


def trusted_budget(run: Run) -> TimeBudget:
    budget = run.evidence.get(TimeBudget) or reading.skip(run, "too few optimizer steps were timed", TimeBudget.kind)
    if budget.clock == "host":
        raise NotChecked("the time on the device was not measured")
    return budget


def part_of(lost: float, total: float) -> str:
    """As in "about 41 of these 60 minutes"."""
    size, unit = next((each for each in _UNITS if total >= _FEWEST_UNITS * each[0]), (1, "seconds"))
    return f"about {lost / size:,.0f} of these {total / size:,.0f} {unit}"


def per_step(whole: Stretch, phase: str) -> Evidence:
    step = duration(whole.total / whole.steps)
    return Evidence(
        PHASE_NAMES[phase], f"{duration(whole.per_step(phase))} of a {step} step, over {whole.steps:,} steps"
    )
