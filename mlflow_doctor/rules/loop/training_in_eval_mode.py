"""The rule training-in-eval-mode."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.analysis.curves.setup import setup
from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.evidence.questions import (
    MODE,
    Mode,
    detail,
)
from mlflow_doctor.core.run import Run
from mlflow_doctor.rules.loop import reading


@dataclass
class TrainingInEvalMode(Detector):
    """The model is trained while it is in eval mode.

    Dropout is off and BatchNorm uses stale statistics, so the model overfits sooner or trains on wrong activations.
    It happens after a validation pass with no `model.train()`, and with pretrained models, which load in eval mode.

    Fires when a part that is being updated is wholly in eval mode, and that switches something off. Frozen BatchNorm
    is quiet, as are a teacher or frozen backbone, and a model with neither dropout nor BatchNorm. It is only info for a
    policy of reinforcement learning whose dropout is off from the start.

    Call `model.train()` at the start of each epoch, and after loading a pretrained model.

    Bad:

        model = AutoModel.from_pretrained(name)
        train(model)

    Mended:

        model = AutoModel.from_pretrained(name)
        model.train()
        train(model)
    """

    rule = "training-in-eval-mode"
    needs = ("loop",)
    explains = ("overfitting", "worse-than-reference", "invariant-violated")

    steps: int = 5
    """How many sampled steps must be taken in eval mode."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        found = reading.facts(run, MODE, "no step of a module was observed", "steps", "graph")
        for fact, tally in reading.persistent(found, Mode.EVAL, self.steps):
            seen = f"in eval mode on {tally.count} of {fact.total} sampled steps"
            if reading.onset(tally):
                seen += f", the first of them step {reading.onset(tally)}"
                when = "again after each validation pass, which leaves the model in eval mode"
            else:
                when = "before training; loaders may leave it off"
            severity = Severity.WARNING
            # A policy must give the same probabilities when it acts and when it learns.
            if run.derive(setup).is_policy and not tally.first and detail(MODE, tally) == "dropout":
                severity = Severity.INFO
            yield self.diagnose(
                severity,
                f"{reading.names(tally)} is trained in eval mode",
                explanation=f"Its weights are updated while its {detail(MODE, tally)} layers behave as in evaluation.",
                confidence=0.9,
                step=reading.onset(tally),
                subject=fact.subject,
                count=tally.count,
                location=tally.location,
                evidence=[Evidence(reading.names(tally), seen)],
                suggestions=[f"Call model.train() {when}."],
            )
