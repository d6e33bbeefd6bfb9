"""The rule precision-overflow."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.updates import NonFiniteOrigin
from mlflow_doctor.core.run import Run
from mlflow_doctor.rules.loop import reading

_LARGEST_FLOAT16 = 65_504
"""It is the largest finite value of that type."""
_NEAR_THE_LIMIT = 1000
"""A smaller peak says nothing of the value that overflowed, so it is not shown."""
_FAIL_IN_ANY_PRECISION = ("Log", "Log1p", "Log2", "Log10", "Sqrt", "Rsqrt", "Pow", "Div", "Acos", "Asin", "MaskedFill")
"""These give NaN outside their domain, or for a row that is wholly masked."""


@dataclass
class PrecisionOverflow(Detector):
    """An activation has outgrown float16.

    Its largest value is 65,504. A GradScaler cannot help with the forward pass: it skips every step from then on.

    Fires when the loss is not finite, the data and the weights are, and the first value that is not lies in a float16
    activation. The steps that a GradScaler skips while it finds its scale are quiet.

    Bad:

        with torch.autocast(device, dtype=torch.float16):
            loss = criterion(model(x), y)

    Mended:

        with torch.autocast(device, dtype=torch.bfloat16):
            loss = criterion(model(x), y)
    """

    rule = "precision-overflow"
    needs = ("loop",)
    explains = (*reading.INSTABILITY, *reading.POOR_LEARNING, "missing-optimizer-step", "loss-collapse", "lr-anomaly")

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        origin = run.evidence.get(NonFiniteOrigin)
        if origin is None:
            reason = reading.why_unobserved(run, NonFiniteOrigin.kind)
            if reason:
                raise NotChecked(reason)
            return
        if origin.dtype != "float16" or origin.operation in _FAIL_IN_ANY_PRECISION:
            return
        layer = origin.name.removesuffix(".weight") or "the model"
        if origin.place == "input":
            problem = f"The input of {layer} overflowed float16"
        else:
            problem = f"An activation after {layer} overflowed float16"
        seen = f"the result of {origin.operation} was the first that was not finite"
        if origin.peak >= _NEAR_THE_LIMIT:
            seen += f", and finite values had reached {origin.peak:,.0f} of {_LARGEST_FLOAT16:,}"
        fix = reading.in_its_words(
            run,
            "Use torch.bfloat16 in autocast, or compute that part in float32.",
            trainer="Set bf16=True in place of fp16=True.",
            lightning='Set precision="bf16-mixed".',
            keras='Use the policy "mixed_bfloat16".',
        )
        yield self.diagnose(
            Severity.CRITICAL,
            problem,
            explanation="The inputs and the weights were finite. Loss scaling does not reach the forward pass.",
            confidence=0.85,
            step=origin.step,
            location=origin.location,
            evidence=[Evidence(layer, seen)],
            suggestions=[fix, "If the activations keep growing, lower the learning rate or normalise them."],
        )
