"""The rule wrong-gradients."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.evidence.experiments import CheckpointedGradient, FunctionSlope, GradientCheck, Place
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import counted, number

_ROUNDINGS = 20
"""Two ways to compute one gradient may differ by this many times the precision."""
_SMALLEST_DIFFERENCE = 0.01
"""A gradient that is closer than this share trains the same model."""


@dataclass
class WrongGradients(Detector):
    """The gradient that backward gives disagrees with how the loss really moves.

    Torch's own derivatives are trusted, so this looks at what replaces them. The gradients with checkpointing are set
    beside those without, and the backward pass of each custom autograd function beside the measured slope of its
    forward pass.

    A `detach`, a hook on a gradient, a straight-through estimator and a reversal of the gradient are meant, and quiet.

    Bad:

        hidden = checkpoint(self.block, frozen_embedding(ids), use_reentrant=True)

    Mended:

        hidden = checkpoint(self.block, frozen_embedding(ids), use_reentrant=False)
    """

    rule = "wrong-gradients"
    needs = ("experiments",)
    uses = (GradientCheck,)
    explains = ("parameters-not-updated", "cannot-fit-one-batch")

    tolerance: float = 0.15
    """The share by which a custom function's backward pass may miss its measured slope."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        for found in run.measurements(GradientCheck):
            least = max(_SMALLEST_DIFFERENCE, _ROUNDINGS * found.precision)
            wrong = [each for each in found.weights if each.difference > least]
            if wrong and found.checkpoint:
                yield self._of_checkpoint(found.checkpoint, wrong)
                return
            for slope in found.slopes:
                if abs(slope.ratio - 1) > self.tolerance:
                    yield self._of_function(slope)
                    return

    def _of_checkpoint(self, place: Place, wrong: list[CheckpointedGradient]) -> Diagnosis:
        first = wrong[0]
        seen = f"its gradient is {first.difference:.0%} away from that without checkpointing"
        if first.is_missing:
            seen = "it gets no gradient, and gets one without checkpointing"
        return self.diagnose(
            Severity.CRITICAL,
            f"Checkpointing changes the gradient of {first.parameter}",
            location=place.line,
            explanation=f"The model is not trained on its loss. This affects {counted(len(wrong), 'parameter')}.",
            confidence=0.95,
            evidence=[Evidence(first.module or first.parameter, seen)],
            suggestions=[
                "Pass use_reentrant=False, and leave preserve_rng_state on.",
                "Have the checkpointed function take and return all that it shares with the rest of the model.",
            ],
        )

    def _of_function(self, slope: FunctionSlope) -> Diagnosis:
        affected = f", so the gradient of {slope.parameter} is wrong" if slope.parameter else ""
        seen = f"its backward pass gives {number(slope.ratio)} times the slope that was measured"
        return self.diagnose(
            Severity.WARNING,
            f"The backward pass of {slope.function} does not match its forward pass{affected}",
            location=slope.backward_line or slope.place.line,
            explanation="The weights before it are moved in the wrong direction, or by the wrong amount.",
            confidence=0.9,
            evidence=[Evidence(slope.place.module or slope.function, seen)],
            suggestions=[f"Test {slope.function} with torch.autograd.gradcheck, or write it with torch's operations."],
        )
