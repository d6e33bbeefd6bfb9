"""The rule double-softmax."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.run import Run
from mlflow_doctor.rules.loop import reading


@dataclass
class DoubleSoftmax(Detector):
    """The loss is given probabilities where it expects logits.

    `cross_entropy` applies softmax itself. On inputs between 0 and 1 the loss cannot fall far below its start, and
    the gradients are squashed. The same goes for a sigmoid before `binary_cross_entropy_with_logits`.

    Fires when the graph shows the activation feeding the loss directly. `log_softmax` before `nll_loss` is right, and
    before `cross_entropy` harmless, so both are quiet, as is the softmax of attention.

    Return logits from the model, and apply the activation only where probabilities are needed.
    """

    rule = "double-softmax"
    needs = ("loop",)
    explains = (*reading.POOR_LEARNING, "gradient-vanishing")

    batches: int = 3
    """How many sampled batches must show it."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        hidden = "the loss is computed inside a compiled region, or backward was not observed"
        found = reading.facts(reading.observations(run), "loss_input", hidden, "graph", "loss")
        for activation in ("softmax", "sigmoid"):
            for _, tally in reading.persistent(found, activation, self.batches):
                yield self.diagnose(
                    Severity.WARNING,
                    f"{activation.capitalize()} is applied twice: in the model, and again in the loss",
                    explanation="The loss expects logits. Given probabilities, it has a high floor and weak gradients.",
                    confidence=0.97,
                    step=reading.onset(tally),
                    subject=activation,
                    evidence=[
                        Evidence(reading.names(tally), f"is followed by {activation}, and then by the loss's own"),
                        *reading.located(tally.get("location"), "backward is called on that loss here"),
                    ],
                    suggestions=[f"Remove the {activation} before the loss, and pass it the logits."],
                )
