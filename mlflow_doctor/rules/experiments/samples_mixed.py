"""The rule samples-mixed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Severity
from mlflow_doctor.core.evidence.experiments import SampleInfluence
from mlflow_doctor.core.run import Run
from mlflow_doctor.rules.experiments import differences


@dataclass
class SamplesMixed(Detector):
    """In eval mode, one sample's output depends on the other samples of its batch.

    A layer works along the wrong dimension, or a reshape stands where a transpose should. The loss still falls, but a
    prediction changes with whatever else is in the batch.

    One sample is replaced by another. Fires when the other outputs change, and either have a gradient to that sample or
    nearly all change. BatchNorm, matrices of pairs, experts with a capacity, and batched graphs are quiet.

    Bad:

        encoder = nn.TransformerEncoderLayer(width, heads)

    Mended:

        encoder = nn.TransformerEncoderLayer(width, heads, batch_first=True)
    """

    rule = "samples-mixed"
    needs = ("experiments",)
    explains = ("future-leak", "padding-changes-output", "cannot-fit-one-batch")

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        for found in [each for each in run.measurements(SampleInfluence) if differences.is_real(each.leak)][:1]:
            changed = f"one sample of {found.input} (shape {found.shape}, dimension {found.dimension})"
            yield self.diagnose(
                Severity.CRITICAL,
                f"The samples of a batch are mixed{differences.where(found.leak)}",
                explanation="A prediction depends on what else is in its batch, so it will differ in use.",
                confidence=0.95,
                evidence=differences.evidence(found.leak, f"replacing {changed} changed the others' outputs"),
                suggestions=[
                    "Torch's attention and recurrent layers take the sequence first, unless given batch_first=True.",
                    "Check each dim= there, and that no view or reshape stands where a transpose should.",
                ],
            )
