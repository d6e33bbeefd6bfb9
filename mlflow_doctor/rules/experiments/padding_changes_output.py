"""The rule padding-changes-output."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Severity
from mlflow_doctor.core.evidence.experiments import PaddingInfluence
from mlflow_doctor.core.run import Run
from mlflow_doctor.rules.experiments import differences


@dataclass
class PaddingChangesOutput(Detector):
    """What lies under the padding mask changes the output.

    The mask is inverted, or a layer or the pooling does not use it. A sample's prediction then depends on the longest
    sample of its batch.

    Applies where the model is given a mask, or makes one from the ids. A model that counts on the padding being zeros,
    and gives the same output when it is cut off, is quiet.

    Bad:

        pooled = hidden.mean(1)

    Mended:

        pooled = (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
    """

    rule = "padding-changes-output"
    needs = ("experiments",)

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        found = run.measurements(PaddingInfluence)[0]
        when_cut = math.inf if found.difference_when_cut is None else found.difference_when_cut
        if differences.is_real(found.leak) and differences.exceeds_rounding(when_cut, found.leak.precision):
            changed = f"changing the padding, {found.padded_share:.0%} of the batch, changed the real outputs"
            yield self.diagnose(
                Severity.WARNING,
                f"Padding changes the output{differences.where(found.leak)}",
                explanation="A prediction depends on how far its sample was padded, so it will differ in use.",
                confidence=0.9,
                evidence=differences.evidence(found.leak, changed),
                suggestions=[
                    "Apply the mask in every attention layer, and when pooling over positions.",
                    "Check its sense: True is padding in key_padding_mask, and a real token in attention_mask.",
                ],
            )
