"""The rule state-not-restored."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.evidence.state import TrainingStart
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import listed, number
from mlflow_doctor.rules.loop import reading
from mlflow_doctor.rules.updates.resuming import resume

_SAME_RATE = 0.05
"""Rates within this share of each other are taken for one setting."""
_OTHER_RATE = 1.5
"""Rates that are this many times apart are taken for a break in the schedule."""
_RESTARTING = ("CosineAnnealingWarmRestarts", "CyclicLR")
"""These go back to their first rate by design."""


@dataclass
class StateNotRestored(Detector):
    """A resumed run has a fresh optimizer, or a schedule that starts again.

    The momentum is lost and the rate goes back to its first value, which undoes much of the late training.

    Fires when the logged steps go on from an earlier training, in the same run or from a loaded checkpoint, and the
    optimizer's first step finds no state, or the scheduler is at its beginning. A fine-tune whose steps begin at 0 is
    quiet, as are a second stage with another rate, and warm restarts.

    Bad:

        model.load_state_dict(checkpoint["model"])

    Mended:

        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        scheduler.load_state_dict(checkpoint["scheduler"])
    """

    rule = "state-not-restored"
    needs = ("loop",)
    uses = ("loss", "lr")
    explains = (*reading.INSTABILITY, "lr-anomaly", "overfitting", "plateau", "worse-than-reference")

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        if not run.evidence.all(TrainingStart):
            reading.skip(run, "no step of a torch optimizer was observed", TrainingStart.kind)
        resumed = run.derive(resume)
        if resumed is None:
            return
        start = resumed.start
        earlier_rates = _earlier_rates(run, start)
        if _is_second_stage(run, start, earlier_rates):
            return
        later_rates = run.series("lr").finite().values[len(earlier_rates) :].tolist()

        lost = []
        evidence = []
        if start.keeps_state and not start.had_state:
            lost.append("optimizer")
            evidence.append(Evidence(start.optimizer, "had no state at its first step"))
        if _starts_again(start, earlier_rates, later_rates):
            seen = f"is at its beginning, with a rate of {number(start.rate)}"
            if earlier_rates:
                seen += f", after {number(earlier_rates[-1])}"
            lost.append("scheduler")
            evidence.append(Evidence(start.scheduler, seen))
        if not lost:
            return
        fix = reading.in_its_words(
            run,
            f"Save and load the state_dict of the {' and the '.join(lost)} along with the model's.",
            trainer="Call trainer.train(resume_from_checkpoint=...), and save without save_only_model.",
            lightning="Call trainer.fit(model, ckpt_path=...), since load_from_checkpoint restores only weights.",
        )
        yield self.diagnose(
            Severity.WARNING,
            f"The run was resumed without the state of its {listed(lost)}",
            explanation="Training goes on from the saved weights, but not as it would have without the break.",
            confidence=0.85,
            step=resumed.after.steps[0],
            location=start.location,
            evidence=evidence,
            suggestions=[fix],
        )


def _earlier_rates(run: Run, start: TrainingStart) -> list[float]:
    rates = run.series("lr").finite()
    if rates.times is None:
        return []
    return rates.values[rates.times < start.opened_at].tolist()


def _is_second_stage(run: Run, start: TrainingStart, earlier_rates: list[float]) -> bool:
    """Return whether a fresh optimizer has another rate than the training before it, and so is meant to be new."""
    if start.had_state:
        return False
    first_rate = max(earlier_rates, default=0) or run.number("lr", "learning_rate") or start.base_rate
    lowest = first_rate * (1 - _SAME_RATE)
    highest = first_rate * (1 + _SAME_RATE)
    if earlier_rates:  # A schedule may have left its peak before its rate was first logged.
        highest = first_rate * _OTHER_RATE
    return not lowest <= start.base_rate <= highest


def _starts_again(start: TrainingStart, earlier_rates: list[float], later_rates: list[float]) -> bool:
    """Return whether the schedule is back at its beginning.

    A new schedule may be laid out over the steps that are left. Then the rate goes on from where it was.
    """
    if not start.scheduler or start.scheduler_position or start.scheduler in _RESTARTING:
        return False
    is_timed = start.scheduler != "ReduceLROnPlateau"
    if is_timed and start.had_state and 0 < _OTHER_RATE * start.rate < max(later_rates, default=0):
        return True  # The optimizer's state brought its last rate back, which lasts until the scheduler steps.
    if earlier_rates:
        return not earlier_rates[-1] / _OTHER_RATE <= start.rate <= earlier_rates[-1] * _OTHER_RATE
    is_constant = start.had_state and len(set(later_rates)) < 2
    return is_timed and not is_constant and start.rate in (0, start.base_rate)
