"""The rule missing-zero-grad."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.evidence.questions import (
    BY_HAND,
    GRADIENT_RESET,
    Reset,
    detail,
)
from mlflow_doctor.core.run import Run
from mlflow_doctor.rules.loop import reading


@dataclass
class MissingZeroGrad(Detector):
    """Gradients are not cleared between optimizer steps.

    `backward` adds to `.grad`. Uncleared, each step applies the sum of all earlier gradients, which acts like a
    growing learning rate with endless momentum. With Adam the loss often still falls, to a worse result.

    Fires when steps, or updates written by hand, keep using a gradient that the one before them had used.
    Accumulation is quiet, as is every way of zeroing, and so are the gradients that a generator's loss leaves in a
    discriminator.

    Call `optimizer.zero_grad()` once for each `optimizer.step()`.

    Bad:

        loss.backward()
        optimizer.step()

    Mended:

        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    """

    rule = "missing-zero-grad"
    needs = ("loop",)
    explains = (*reading.INSTABILITY, *reading.POOR_LEARNING, "dead-units", "invariant-violated")

    steps: int = 4
    """How many sampled steps must reuse a gradient."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        found = reading.facts(run, GRADIENT_RESET, "no two steps in a row were observed", "steps")
        for fact, tally in reading.persistent(found, Reset.CARRIED_OVER, self.steps):
            seen = f"not cleared on {tally.count} of {fact.total} sampled steps, in {detail(GRADIENT_RESET, tally)}"
            if fact.subject == BY_HAND:
                fix = "Call model.zero_grad() before each backward, since the weights are updated by hand."
            else:
                fix = "Call optimizer.zero_grad() after each optimizer.step(), for every optimizer."
            yield self.diagnose(
                Severity.CRITICAL,
                "Gradients are not cleared between optimizer steps",
                explanation="Backward adds to the last gradient, so each update is a sum over earlier batches too.",
                confidence=0.98,
                step=reading.onset(tally),
                subject=fact.subject,
                count=tally.count,
                location=tally.location,
                evidence=[Evidence(reading.names(tally), seen)],
                suggestions=[fix, "To accumulate over several batches, step and zero together, once for all of them."],
            )
