"""The rule unnormalized-inputs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.loop import Fact, Tally
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import number
from mlflow_doctor.rules.loop import reading

_BATCHES, _BATCHES_AFTER_A_JUMP = 3, 6


@dataclass
class UnnormalizedInputs(Detector):
    """The inputs are far larger than a network's initialisation expects.

    Raw pixels of 0 to 255, or features in their own units, saturate activations and make the first layer's gradients
    out of proportion to the rest.

    Fires when what enters the first linear, convolutional or recurrent layer is large in every sampled batch, or
    jumps to twice that size and stays there. Behind frozen layers, both the DataLoader's batches and what reaches the
    first trained layer must be large. Token ids are quiet, as is a model that scales or normalises its input itself.
    If a normalisation directly follows the first layer it is only info, unless the values are pixels of 0 to 255.

    Scale the inputs to about zero mean and unit variance.
    """

    rule = "unnormalized-inputs"
    needs = ("loop",)
    explains = (*reading.INSTABILITY, *reading.POOR_LEARNING, "gradient-vanishing", "dead-units", "invariant-violated")

    size: float = 20.0
    """The root mean square that the inputs must exceed."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        loop = reading.observations(run)
        hidden = "no trained linear, convolutional or recurrent layer was seen to take floating-point data"
        found = [fact for fact in loop["facts"] if fact["kind"] == "input_size"]
        found = found or reading.facts(loop, "input_scale", hidden, "graph", "batches")  # all that older runs have
        large = [(fact, *seen) for fact in found if (seen := self._when_large(fact))]
        for fact, tally, step in sorted(large, key=lambda each: (bool(each[0]["when"]), each[2]))[:1]:
            explanation = "Initial weights and usual learning rates assume inputs of about size 1."
            if fact["when"]:
                explanation = "A normalisation follows the first layer, so it matters only if features differ in scale."
            yield self.diagnose(
                Severity.INFO if fact["when"] else Severity.WARNING,
                f"The inputs are not normalised: their typical size is {number(tally['low'])} or more",
                explanation=explanation,
                confidence=0.85,
                step=step,
                evidence=[
                    Evidence(f"input of {reading.names(tally)}", tally["detail"]),
                    *reading.located(tally.get("location"), "backward is called here"),
                ],
                suggestions=["Divide pixels by 255, or standardise each feature with the training set's statistics."],
            )

    def _when_large(self, fact: Fact) -> tuple[Tally, int] | None:
        tallies = fact["values"].values()
        smallest = min(tallies, key=lambda tally: tally["low"])
        if smallest["low"] > self.size and reading.total(fact) >= _BATCHES:
            return smallest, min(tally["first"] for tally in tallies)
        # Inputs that drift or hover about the limit pass through the sizes near it. A change of data does not.
        late, usual = fact["values"].get("large"), fact["values"].get("usual")
        jump = max(2 * self.size, 5 * usual["high"] if usual else 0)
        if late and late["streak"] >= _BATCHES_AFTER_A_JUMP and late["low"] > jump:
            return late, late["since"]
        return None
