"""The rule softmax-wrong-dimension."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.evidence.facts import Tally
from mlflow_doctor.core.evidence.questions import SOFTMAX_AXIS, SoftmaxAxis, detail
from mlflow_doctor.core.run import Run
from mlflow_doctor.rules.loop import reading


@dataclass
class SoftmaxWrongDimension(Detector):
    """The softmax that feeds the loss does not run over the classes.

    Over a single unit it is always 1, so nothing is learned. Over the batch or the sequence, each row's scores depend
    on the other rows, and the model fails on a batch of another size.

    Fires when the graph shows such a softmax on a layer's output. Contrastive and ranking losses, Sinkhorn and
    attention pooling are quiet.

    Bad:

        loss = F.nll_loss(F.log_softmax(logits, dim=0), y)

    Mended:

        loss = F.nll_loss(F.log_softmax(logits, dim=1), y)
    """

    rule = "softmax-wrong-dimension"
    needs = ("loop",)
    explains = (
        *reading.POOR_LEARNING,
        "double-softmax",
        "loss-collapse",
        "gradient-vanishing",
        "parameters-not-updated",
        "invariant-violated",
        "input-ignored",
        "cannot-fit-one-batch",
    )

    batches: int = 3
    """How many sampled batches must show it."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        found = reading.facts(run, SOFTMAX_AXIS, "no softmax was seen in the graph", "graph")
        for _, tally in reading.persistent(found, SoftmaxAxis.ONE_UNIT, self.batches):
            fix = reading.in_its_words(
                run,
                "With one output, use binary_cross_entropy_with_logits. For a softmax, give the layer two outputs.",
                keras='Give the last layer activation="sigmoid".',
            )
            yield self._report(
                tally,
                severity=Severity.CRITICAL,
                problem="The softmax is taken over a single unit",
                explanation="Its result is 1 for every input, so no gradient passes.",
                fix=fix,
            )
        for _, tally in reading.persistent(found, SoftmaxAxis.OTHER, self.batches):
            yield self._report(
                tally,
                severity=Severity.WARNING,
                problem="The softmax is not taken over the classes",
                explanation="The scores are normalised across rows or positions.",
                fix="Take it over the classes, usually dim=-1.",
            )

    def _report(self, tally: Tally, severity: Severity, problem: str, explanation: str, fix: str) -> Diagnosis:
        return self.diagnose(
            severity,
            problem,
            explanation=explanation,
            confidence=0.95,
            step=reading.onset(tally),
            location=tally.location,
            evidence=[Evidence(reading.names(tally), f"is followed by a softmax over {detail(SOFTMAX_AXIS, tally)}")],
            suggestions=[fix],
        )
