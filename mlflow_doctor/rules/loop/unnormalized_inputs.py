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

_BATCHES = 3
"""This many sampled batches must be large, if they were so from the start."""
_BATCHES_AFTER_A_JUMP = 6
"""This many must be large after a change."""
_JUMP = 5
"""Inputs that become large must be this many times as large as any before."""
_BRIGHT_PIXEL = 200
"""A batch of raw images has a value above this."""
_WHITE_PIXEL = 255
"""It has no value above this."""
_ORDINARY_OUTPUT = 3
"""A first layer whose output is no larger than this has weights that are made for its input."""


@dataclass
class UnnormalizedInputs(Detector):
    """The inputs are far larger than a network's initialisation expects.

    Raw pixels of 0 to 255, or features in their own units, saturate activations and make the first layer's gradients
    out of proportion to the rest.

    Fires when what enters the first linear, convolutional or recurrent layer is large in every sampled batch, or
    jumps to twice that size and stays there. Behind frozen layers, both the DataLoader's batches and what reaches the
    first trained layer must be large. Token ids are quiet, as is a model that scales or normalises its input itself.
    It is only info if that layer's weights, or the statistics of a frozen BatchNorm after it, suit inputs of this size.
    So it is if a normalisation follows the layer, unless pixels of 0 to 255 go into a linear one.

    Scale the inputs to about zero mean and unit variance.

    Large inputs are missed behind frozen layers that shrink them, and inside a compiled or checkpointed region.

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
        found = run.evidence.all(InputScale)
        if not found:
            hidden = "no trained linear, convolutional or recurrent layer was seen to take floating-point data"
            reading.skip(run, hidden, InputScale.kind, "graph")
        large = [each for each in found if self._large_samples(each)]
        if large:
            # A harmful input comes before a harmless one, and then the one that was large first.
            worst = min(large, key=lambda each: (_is_harmless(each), self._large_samples(each)[0]))
            yield self._found(worst)

    def _found(self, scale: InputScale) -> Diagnosis:
        if _has_weights_to_suit(scale):
            severity = Severity.INFO
            explanation = "The first layer brings them to an ordinary size, so the model may be made for them."
        elif _is_harmless(scale):
            severity = Severity.INFO
            explanation = "A normalisation follows the first layer, so it matters only if features differ in scale."
        else:
            severity = Severity.WARNING
            explanation = "Initial weights and usual learning rates assume inputs of about size 1."
        samples = self._large_samples(scale)
        first_step, _ = samples[0]
        least = number(min(size for _, size in samples))
        seen = f"values from {scale.low:.3g} to {scale.high:.3g}, with mean {scale.mean:.3g}"
        if scale.loader_size is not None:
            seen += f", from data of size {scale.loader_size:.3g}"
        return self.diagnose(
            severity,
            f"The inputs are not normalised: their typical size is {least} or more",
            explanation=explanation,
            confidence=0.85,
            step=first_step,
            location=scale.location,
            evidence=[Evidence(f"input of {scale.layer or 'the model'}", seen)],
            suggestions=["Divide pixels by 255, or standardise each feature with the training set's statistics."],
        )

    def _large_samples(self, scale: InputScale) -> list[tuple[int, float]]:
        """Return the step and the size of each of the latest large batches, if they are enough to count."""
        late = list(takewhile(lambda sample: sample[1] > self.size, reversed(scale.samples)))
        late.reverse()
        usual = [size for _, size in scale.samples[: len(scale.samples) - len(late)]]
        if usual:
            # Inputs that drift or hover about the limit pass through the sizes near it. A change of data does not.
            is_jump = all(size > max(2 * self.size, _JUMP * max(usual)) for _, size in late)
            is_enough = is_jump and len(late) >= _BATCHES_AFTER_A_JUMP
        else:
            is_enough = len(late) >= _BATCHES
        if not is_enough:
            return []
        return late


def _has_weights_to_suit(scale: InputScale) -> bool:
    """Return whether the first layer brings its input down to an ordinary size. A layer that starts at 0 does not."""
    if not scale.gain:
        return False
    _, size = scale.samples[-1]
    return scale.gain * size <= _ORDINARY_OUTPUT


def _is_harmless(scale: InputScale) -> bool:
    """Return whether the first layer or a normalisation makes up for the size of the inputs.

    Convolutional networks such as YOLOX take raw pixels by design. In front of a linear layer they are an oversight.
    """
    if _has_weights_to_suit(scale):
        return True
    are_raw_pixels = scale.low >= 0 and _BRIGHT_PIXEL < scale.high <= _WHITE_PIXEL
    return scale.is_normalised and (scale.is_convolution or not are_raw_pixels)
