"""The rule double-softmax."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.evidence.questions import (
    LARGEST_LOG_PROBABILITY,
    LOSS_INPUT,
    LossInput,
)
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import number
from mlflow_doctor.rules.loop import reading

_FLOOR = "The loss expects logits. Given probabilities, it has a high floor and weak gradients."
_ROUNDING = 0.001
"""The logarithm of a probability plus a small constant may be this far above 0."""
_BEFORE_LOGITS = {
    LossInput.SOFTMAX: ("Softmax is applied twice: in the model, and again in the loss", "softmax"),
    LossInput.SIGMOID: ("Sigmoid is applied twice: in the model, and again in the loss", "sigmoid"),
    LossInput.SIGMOID_INTO_SOFTMAX: ("A sigmoid comes before a loss that applies softmax itself", "sigmoid"),
    LossInput.SOFTMAX_INTO_SIGMOID: ("A softmax comes before a loss that applies a sigmoid", "softmax"),
}


@dataclass
class DoubleSoftmax(Detector):
    """The loss is given probabilities where it expects logits.

    `cross_entropy` applies softmax itself. On inputs between 0 and 1 the loss cannot fall far below its start, and
    the gradients are squashed. The same goes for `binary_cross_entropy_with_logits` and `Categorical(logits=...)`,
    after a softmax or a sigmoid. `nll_loss`, `kl_div` and `ctc_loss` expect the logarithm of a softmax.

    Fires when the graph shows the activation feeding the loss directly, or through a temperature of 1 or more. It
    also fires for a ReLU on the logits, and for values above 0 where logarithms of probabilities are expected.
    `log_softmax` before `nll_loss` is right, and before `cross_entropy` harmless, so both are quiet. So are attention,
    a bounded score times a large scale, and losses that are meant for probabilities, such as Dice and focal losses.

    Return logits from the model, and apply the activation only where probabilities are needed.

    Bad:

        loss = F.cross_entropy(model(x).softmax(-1), y)

    Mended:

        loss = F.cross_entropy(model(x), y)
    """

    rule = "double-softmax"
    needs = ("loop",)
    explains = (*reading.POOR_LEARNING, "gradient-vanishing")

    batches: int = 3
    """How many sampled batches must show it."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        found = reading.facts(run, LOSS_INPUT, reading.HIDDEN_LOSS, "graph")
        for given, (problem, activation) in _BEFORE_LOGITS.items():
            for _, tally in reading.persistent(found, given, self.batches):
                yield self.diagnose(
                    Severity.WARNING,
                    problem,
                    explanation=_FLOOR,
                    confidence=0.97,
                    step=reading.onset(tally),
                    subject=given.value,
                    location=tally.location,
                    evidence=[
                        Evidence(reading.names(tally), f"is followed by {activation}, and then by the loss's own")
                    ],
                    suggestions=[f"Remove the {activation} before the loss, and pass it the logits."],
                )
        for _, tally in reading.persistent(found, LossInput.SOFTMAX_INTO_NLL, self.batches):
            yield self.diagnose(
                Severity.WARNING,
                "nll_loss is given probabilities where it expects their logarithm",
                explanation="The loss is then between -1 and 0, and has almost no gradient on the worst mistakes.",
                confidence=0.85,
                step=reading.onset(tally),
                subject=LossInput.SOFTMAX_INTO_NLL.value,
                location=tally.location,
                evidence=[Evidence(reading.names(tally), "is followed by softmax, and then by nll_loss")],
                suggestions=["Use log_softmax in place of softmax, or pass the logits to cross_entropy."],
            )
        for _, tally in reading.persistent(found, LossInput.RELU, self.batches):
            yield self.diagnose(
                Severity.WARNING,
                "A ReLU comes between the last layer and the loss",
                explanation="A class whose score falls below 0 gets no gradient, and may never be predicted.",
                confidence=0.85,
                step=reading.onset(tally),
                subject=LossInput.RELU.value,
                location=tally.location,
                evidence=[Evidence(reading.names(tally), "is followed by ReLU, and then by the loss's softmax")],
                suggestions=["Remove the ReLU after the last layer."],
            )
        yield from self._not_logarithms(run)

    def _not_logarithms(self, run: Run) -> Iterator[Diagnosis]:
        found = reading.asked(run, LARGEST_LOG_PROBABILITY)
        for fact, tally in reading.persistent(found, "measured", self.batches):
            largest = tally.high or 0
            limit = _ROUNDING
            # Noise-robust losses give nll_loss probabilities on purpose, so there only larger values count.
            if fact.subject == "nll_loss":
                limit += 1
            if largest > limit:
                yield self.diagnose(
                    Severity.WARNING,
                    f"{fact.subject} expects log-probabilities, and is given values above 0",
                    explanation="Those are logits or probabilities, so the loss is not the one that was meant.",
                    confidence=0.9,
                    step=tally.first,
                    subject=fact.subject,
                    location=tally.location,
                    evidence=[Evidence(fact.subject, f"its input reached {number(largest)} in a sampled batch")],
                    suggestions=["Apply log_softmax to the model's scores before the loss."],
                )
