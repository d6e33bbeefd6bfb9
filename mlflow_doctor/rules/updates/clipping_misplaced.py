"""The rule clipping-misplaced."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.evidence.facts import Fact, Tally
from mlflow_doctor.core.evidence.questions import CLIP, UNSCALE
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import number
from mlflow_doctor.rules.loop import reading

_ONLY_MEASURES = 100
"""A call with a larger limit is made for the norm that it returns."""
_TINY_LIMIT = 0.02
"""A limit that was multiplied by the scale is, over the scale, a usual one. Any other is far under this."""


@dataclass
class ClippingMisplaced(Detector):
    """Gradients are clipped where it has no effect, or while a GradScaler's factor is still on them.

    After the step or before backward, clipping protects nothing. Before `unscale_`, the limit is in effect thousands
    of times smaller than it was meant to be.

    Fires when sampled steps keep that order. A call that only measures the norm is quiet, as is a limit that is
    multiplied by the scale.

    Bad:

        scaler.scale(loss).backward()
        clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)

    Mended:

        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
    """

    rule = "clipping-misplaced"
    needs = ("loop",)
    explains = (*reading.POOR_LEARNING, *reading.INSTABILITY, "parameters-not-updated", "invariant-violated")

    steps: int = 4
    """How many sampled steps must show it."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        found = reading.facts(run, CLIP, "no whole step of a torch optimizer was observed", "clipping", "steps")
        late = self._first_persistent(reading.asked(run, UNSCALE), "late")
        if late and late.high is not None and late.high < _TINY_LIMIT:
            yield self._report(
                run,
                late,
                problem="Gradients are clipped before they are unscaled",
                explanation=f"They are still multiplied by the scale, so the limit is in effect {number(late.high)}.",
                fix="Call scaler.unscale_(optimizer) before clipping, or clip with accelerator.clip_grad_norm_.",
            )
        misplaced = self._first_persistent(found, "misplaced")
        if misplaced and misplaced.high is not None and misplaced.high <= _ONLY_MEASURES:
            yield self._report(
                run,
                misplaced,
                problem="Clipping has no effect on the optimizer's step",
                explanation="The call comes after the step or before backward, so the step uses unclipped gradients.",
                fix="Clip between loss.backward() and optimizer.step().",
            )

    def _first_persistent(self, facts: list[Fact], answer: str) -> Tally | None:
        return next((tally for _, tally in reading.persistent(facts, answer, self.steps)), None)

    def _report(self, run: Run, tally: Tally, problem: str, explanation: str, fix: str) -> Diagnosis:
        return self.diagnose(
            Severity.WARNING,
            problem,
            explanation=explanation,
            confidence=0.95,
            step=reading.onset(tally),
            location=tally.location,
            evidence=[Evidence("clipping", f"in that order on {tally.count} sampled steps")],
            suggestions=[
                reading.in_its_words(
                    run,
                    fix,
                    trainer="Leave clipping to max_grad_norm.",
                    lightning="Leave clipping to gradient_clip_val.",
                )
            ],
        )
