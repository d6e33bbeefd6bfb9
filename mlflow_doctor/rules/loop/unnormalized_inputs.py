"""The rule unnormalized-inputs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.evidence.forward import InputScale
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import number
from mlflow_doctor.rules.loop import reading

_BATCHES, _BATCHES_AFTER_A_JUMP = 3, 6
"""The sampled batches that must be large, from the start or after a change."""
_JUMP = 5
"""Inputs that become large must be this many times as large as any before."""
_BRIGHT_PIXEL = 200
"""A batch of raw images has a value above this."""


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

    Bad:

        x = torch.from_numpy(images).float()

    Mended:

        x = torch.from_numpy(images).float() / 255
    """

    rule = "unnormalized-inputs"
    needs = ("loop",)
    explains = (*reading.INSTABILITY, *reading.POOR_LEARNING, "gradient-vanishing", "dead-units", "invariant-violated")

    size: float = 20.0
    """The root mean square that the inputs must exceed."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        hidden = "no trained linear, convolutional or recurrent layer was seen to take floating-point data"
        found = run.evidence.all(InputScale) or reading.skip(run, hidden, InputScale.kind, "graph")
        large = [(_is_harmless(each), samples, each) for each in found if (samples := self._large_samples(each))]
        for is_harmless, samples, scale in sorted(large, key=lambda each: (each[0], each[1][0]))[:1]:
            explanation = "Initial weights and usual learning rates assume inputs of about size 1."
            if is_harmless:
                explanation = "A normalisation follows the first layer, so it matters only if features differ in scale."
            least = number(min(size for _, size in samples))
            seen = f"values from {scale.low:.3g} to {scale.high:.3g}, with mean {scale.mean:.3g}"
            seen += "" if scale.loader_size is None else f", from data of size {scale.loader_size:.3g}"
            yield self.diagnose(
                Severity.INFO if is_harmless else Severity.WARNING,
                f"The inputs are not normalised: their typical size is {least} or more",
                explanation=explanation,
                confidence=0.85,
                step=samples[0][0],
                evidence=[
                    Evidence(f"input of {scale.layer or 'the model'}", seen),
                    *reading.located(scale.location, "backward is called here"),
                ],
                suggestions=["Divide pixels by 255, or standardise each feature with the training set's statistics."],
            )

    def _large_samples(self, scale: InputScale) -> list[tuple[int, float]]:
        late = list(takewhile(lambda sample: sample[1] > self.size, reversed(scale.samples)))[::-1]
        usual = [size for _, size in scale.samples[: len(scale.samples) - len(late)]]
        if not usual:
            return late if len(late) >= _BATCHES else []
        # Inputs that drift or hover about the limit pass through the sizes near it. A change of data does not.
        is_jump = all(size > max(2 * self.size, _JUMP * max(usual)) for _, size in late)
        return late if is_jump and len(late) >= _BATCHES_AFTER_A_JUMP else []


def _is_harmless(scale: InputScale) -> bool:
    """Pretrained weights and whatever serves the model expect scaled pixels, whether or not a norm follows."""
    return scale.is_normalised and not (scale.low >= 0 and _BRIGHT_PIXEL < scale.high <= 255)
