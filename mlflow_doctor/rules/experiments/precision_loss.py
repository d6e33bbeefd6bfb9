"""The rule precision-loss."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.evidence.experiments import OutputPrecision, PrecisionCheck, UpdatePrecision
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import number
from mlflow_doctor.rules.experiments import differences

_SMALLEST_DIFFERENCE = 0.02
"""An output that is closer than this share to float32's is close enough, whatever rounding explains."""


@dataclass
class PrecisionLoss(Detector):
    """Updates are rounded away in weights of 16 bits, or the result is further from float32 than rounding explains.

    The optimizer is given one gradient for 256 steps, with the weights as they are and in float32. The model is also
    run in float32, and in float32 with each layer's result rounded, which shows what its precision has to cost.

    Autocast over float32 weights, a frozen base under LoRA, and optimizers that round at random or carry their rounding
    errors along are quiet.

    Bad:

        model = model.to(torch.bfloat16)
        loss = F.cross_entropy(model(x.bfloat16()), y)

    Mended:

        with torch.autocast(device, torch.bfloat16):
            loss = F.cross_entropy(model(x), y)
    """

    rule = "precision-loss"
    needs = ("experiments",)
    uses = (PrecisionCheck,)
    explains = ("parameters-not-updated", "cannot-fit-one-batch")

    least_kept: float = 0.5
    """The share of their updates that the weights must keep."""
    factor: float = 10.0
    """How many times further from float32 than rounding explains is too far."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        checks = run.measurements(PrecisionCheck)
        for found in checks:
            if found.updates and found.updates.kept_share < self.least_kept:
                yield self._of_updates(found.dtype, found.updates)
                break
        for found in checks:
            output = found.output
            if output and output.difference > max(_SMALLEST_DIFFERENCE, self.factor * output.explained):
                yield self._of_output(found.dtype, output)
                break

    def _of_updates(self, dtype: str, updates: UpdatePrecision) -> Diagnosis:
        seen = (
            f"the largest weights, such as {updates.parameter}, keep {max(updates.kept_share, 0):.0%} of the movement"
        )
        return self.diagnose(
            Severity.WARNING,
            f"Most of each update is rounded away in the {dtype} weights",
            location=updates.line,
            subject="updates",
            explanation="A step that is smaller than the gap to the next number leaves the weight as it was.",
            confidence=0.9,
            evidence=[Evidence(f"{updates.optimizer} at {number(updates.rate)}", f"{seen} that float32 gives")],
            suggestions=[
                f"Keep the trained weights in float32, and compute under torch.autocast with {dtype}.",
                "Or use an optimizer with Kahan summation or stochastic rounding.",
            ],
        )

    def _of_output(self, dtype: str, output: OutputPrecision) -> Diagnosis:
        seen = (
            f"the median output differs by {output.difference:.1%} of its typical size, where rounding each "
            f"layer's result gives {output.explained:.2%}"
        )
        return self.diagnose(
            Severity.WARNING,
            f"The output is further from float32 than {dtype} explains{differences.where(output.place)}",
            location=output.place.line,
            subject="output",
            explanation="Positions, long sums and differences of large numbers need more than 16 bits.",
            evidence=[Evidence(differences.operation_at(output.operation, output.place) or "the model", seen)],
            suggestions=["Compute that part in float32, and cast only its result."],
        )
