"""The rule unnormalized-inputs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import number
from mlflow_doctor.rules.loop import reading


@dataclass
class UnnormalizedInputs(Detector):
    """The inputs are far larger than a network's initialisation expects.

    Raw pixels of 0 to 255, or features in their own units, saturate activations and make the first layer's gradients
    out of proportion to the rest.

    Fires when what enters the first linear, convolutional or recurrent layer is large in every sampled batch. Token
    ids are quiet, as is a model that scales or normalises its input itself.

    Scale the inputs to about zero mean and unit variance.
    """

    rule = "unnormalized-inputs"
    needs = ("loop",)
    explains = (*reading.INSTABILITY, *reading.POOR_LEARNING, "gradient-vanishing", "dead-units", "invariant-violated")

    size: float = 20.0
    """The root mean square that the inputs must exceed."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        hidden = "no layer was seen to take floating-point inputs outside a compiled region"
        for fact in reading.facts(reading.observations(run), "input_scale", hidden, "graph", "batches"):
            tally = fact["values"]["measured"]
            if tally["count"] >= 3 and tally["low"] > self.size:
                yield self.diagnose(
                    Severity.WARNING,
                    f"The inputs are not normalised: their typical size is {number(tally['low'])} or more",
                    explanation="Initial weights and usual learning rates assume inputs of about size 1.",
                    confidence=0.85,
                    step=tally["first"],
                    evidence=[
                        Evidence(f"input of {reading.names(tally)}", tally["detail"]),
                        *reading.located(tally.get("location"), "backward is called here"),
                    ],
                    suggestions=[
                        "Divide pixels by 255, or standardise each feature with the training set's statistics."
                    ],
                )
