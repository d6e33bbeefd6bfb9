"""The rule labels-all-ignored."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.run import Run
from mlflow_doctor.rules.loop import reading


@dataclass
class LabelsAllIgnored(Detector):
    """Every label in the batch is the loss's `ignore_index`.

    The loss is then 0 or NaN and has no gradient. Truncation that cuts off the answer does this, and so does a
    response template that never matches.

    Fires when that is so for batch after batch. A rare empty batch is quiet, as is one with other terms in its loss.

    Decode one batch with its labels, and check the maximum length and the masking.
    """

    rule = "labels-all-ignored"
    needs = ("loop",)
    explains = (
        *reading.POOR_LEARNING, "loss-collapse", "non-finite", "gradient-vanishing", "parameters-not-updated",
        "invariant-violated",
    )  # fmt: skip

    batches: int = 5
    """How many sampled batches must have no label."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        hidden = "the loss is computed inside a compiled region, or backward was not observed"
        found = reading.facts(reading.observations(run), "labels", hidden, "graph", "loss")
        for fact, tally in reading.persistent(found, "all ignored", self.batches):
            seen = f"{tally['detail']}, in {tally['count']} of {reading.total(fact)} sampled batches"
            yield self.diagnose(
                Severity.CRITICAL,
                "Every label in the batch is masked out",
                explanation="With no label left, the loss is 0 or NaN and teaches nothing.",
                confidence=0.98,
                step=reading.onset(tally),
                count=tally["count"],
                evidence=[
                    Evidence("labels", seen),
                    *reading.located(tally.get("location"), "backward is called on that loss here"),
                ],
                suggestions=[
                    "Raise the maximum sequence length, if truncation cuts off the part that has labels.",
                    "Decode one batch with its labels, to check the response template and the padding mask.",
                ],
            )
