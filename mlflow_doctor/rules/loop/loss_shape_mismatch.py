"""The rule loss-shape-mismatch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.evidence.questions import (
    LOSS_SHAPES,
    Pairing,
    detail,
)
from mlflow_doctor.core.run import Run
from mlflow_doctor.rules.loop import reading


@dataclass
class LossShapeMismatch(Detector):
    """Predictions and targets are broadcast against each other in the loss.

    Shapes `[N, 1]` and `[N]` give an `[N, N]` matrix, so each prediction is compared with every target in the batch.
    The loss falls a little, as the model learns to predict the mean.

    Fires when the loss is a plain sum over all those pairs: of torch's regression losses, of an error written by hand,
    or of a product such as a log-probability times a label or an advantage. A loss that crosses the batch on purpose
    is quiet, since it masks or weighs the pairs, takes a hinge or a minimum of them, or pushes predictions apart.
    An absolute difference that is written by hand may be the distance between two sets, so it is only info unless the
    DataLoader gives a target in the shape that crosses.

    Give both the same shape, with `prediction.squeeze(-1)` or `target.view_as(prediction)`.

    A loss that is written by hand is found only as a plain sum of absolute or squared errors, or of products.

    Bad:

        loss = F.mse_loss(model(x), y)  # [N, 1] against [N]

    Mended:

        loss = F.mse_loss(model(x).squeeze(-1), y)
    """

    rule = "loss-shape-mismatch"
    needs = ("loop",)
    explains = reading.POOR_LEARNING

    batches: int = 3
    """How many sampled batches must show it."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        found = reading.facts(run, LOSS_SHAPES, reading.HIDDEN_LOSS, "graph")
        for _, tally in reading.persistent(found, Pairing.BROADCAST, self.batches):
            severity = Severity.CRITICAL
            if tally.details.get("may_be_meant"):
                severity = Severity.INFO
            yield self.diagnose(
                severity,
                "The loss compares each prediction with every target in the batch",
                explanation="Their shapes differ and are broadcast, so the best the model can do is predict the mean.",
                confidence=0.95,
                step=reading.onset(tally),
                location=tally.location,
                evidence=[Evidence(reading.names(tally), detail(LOSS_SHAPES, tally))],
                suggestions=["Give both the same shape, with prediction.squeeze(-1) or target.view_as(prediction)."],
            )
