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

_SAME_RATE, _OTHER_RATE = 0.05, 1.5
"""Rates within this share are taken for one setting, and rates this many times apart for a break in the schedule."""
_RESTARTING = ("CosineAnnealingWarmRestarts", "CyclicLR")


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
        if (resumed := run.derive(resume)) is None:
            return
        start, rates = resumed.start, _earlier_rates(run, resumed.start)
        first_rate = max(rates, default=0) or run.number("lr", "learning_rate") or start.base_rate
        # A schedule may have left its peak before its rate was first logged.
        highest = first_rate * (_OTHER_RATE if rates else 1 + _SAME_RATE)
        if not first_rate * (1 - _SAME_RATE) <= start.base_rate <= highest and not start.had_state:
            return  # It is a second stage.
        later = run.series("lr").finite().values[len(rates) :].tolist()
        lost = {
            "optimizer": start.keeps_state and not start.had_state,
            "scheduler": _starts_again(start, rates, later),
        }
        if parts := [part for part, is_lost in lost.items() if is_lost]:
            evidence = [Evidence(start.optimizer, "had no state at its first step")] if lost["optimizer"] else []
            earlier = f", after {number(rates[-1])}" if rates else ""
            seen = f"is at its beginning, with a rate of {number(start.rate)}{earlier}"
            evidence += [Evidence(start.scheduler, seen)] if lost["scheduler"] else []
            fix = reading.in_its_words(
                run,
                f"Save and load the state_dict of the {' and the '.join(parts)} along with the model's.",
                trainer="Call trainer.train(resume_from_checkpoint=...), and save without save_only_model.",
                lightning="Call trainer.fit(model, ckpt_path=...), since load_from_checkpoint restores only weights.",
            )
            yield self.diagnose(
                Severity.WARNING,
                f"The run was resumed without the state of its {listed(parts)}",
                explanation="Training goes on from the saved weights, but not as it would have without the break.",
                confidence=0.85,
                step=resumed.after.steps[0],
                evidence=[*evidence, *reading.located(start.location, "the step is taken here")],
                suggestions=[fix],
            )


def _earlier_rates(run: Run, start: TrainingStart) -> list[float]:
    rates = run.series("lr").finite()
    return [] if rates.times is None else rates.values[rates.times < start.opened_at].tolist()


def _starts_again(start: TrainingStart, earlier_rates: list[float], later_rates: list[float]) -> bool:
    """A new schedule may be laid out over the steps that are left. Then the rate goes on from where it was."""
    if not start.scheduler or start.scheduler_position or start.scheduler in _RESTARTING:
        return False
    is_timed = start.scheduler != "ReduceLROnPlateau"
    if is_timed and start.had_state and 0 < _OTHER_RATE * start.rate < max(later_rates, default=0):
        return True  # The optimizer's state brought its last rate back, which lasts until the scheduler steps.
    if earlier_rates:
        return not earlier_rates[-1] / _OTHER_RATE <= start.rate <= earlier_rates[-1] * _OTHER_RATE
    is_constant = start.had_state and len(set(later_rates)) < 2
    return is_timed and not is_constant and start.rate in (0, start.base_rate)
