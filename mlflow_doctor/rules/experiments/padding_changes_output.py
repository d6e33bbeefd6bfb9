"""The rule padding-changes-output."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.evidence.experiments import RECURRENT, PaddingInfluence
from mlflow_doctor.core.run import Run
from mlflow_doctor.rules.experiments import differences

_READ_NEIGHBOURS = ("conv1d", "conv2d", *RECURRENT)


@dataclass
class PaddingChangesOutput(Detector):
    """What lies under the padding mask changes the output.

    The mask is inverted, or a layer or the pooling does not use it. A sample's prediction then depends on the longest
    sample of its batch.

    Applies where the model is given a mask, or makes one from the ids. A model that counts on the padding being zeros,
    and gives the same output when it is cut off, is quiet. Many well-known models let a convolution or a recurrent
    layer read into the padding, so that is only info. So is an output that depends only on how long the padding is.

    Bad:

        pooled = hidden.mean(1)

    Mended:

        pooled = (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
    """

    rule = "padding-changes-output"
    needs = ("experiments",)
    uses = (PaddingInfluence,)

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        influences = [each for each in run.measurements(PaddingInfluence) if not _is_same_when_cut(each)]
        found = min((each for each in influences if differences.is_real(each.leak)), key=_is_usual, default=None)
        if found is None:
            differences.require_decided(each.leak for each in influences)
            yield from map(self._of_length, [each for each in influences if each.difference_when_cut][:1])
            return

        changed = f"changing the padding, {found.padded_share:.0%} of the batch, changed the real outputs"
        yield self.diagnose(
            Severity.INFO if _is_usual(found) else Severity.WARNING,
            f"Padding changes the output{differences.where(found.leak.place)}",
            location=found.leak.place.line,
            explanation="A prediction depends on how far its sample was padded, so it will differ in use.",
            confidence=0.9,
            evidence=differences.evidence(found.leak, changed),
            suggestions=[
                "Apply the mask in every attention layer, and when pooling over positions.",
                "Check its sense: True is padding in key_padding_mask, and a real token in attention_mask.",
            ],
        )

    def _of_length(self, found: PaddingInfluence) -> Diagnosis:
        change = differences.by(found.difference_when_cut or 0)
        return self.diagnose(
            Severity.INFO,
            "The amount of padding changes the output, though its values do not",
            explanation="A prediction will differ in use, unless every sample is padded to this length.",
            confidence=0.8,
            evidence=[Evidence("output", f"cutting the padding off one row changed it {change}")],
            suggestions=["Leave padded positions out of each mean, maximum and softmax, even where they hold zeros."],
        )


def _is_usual(found: PaddingInfluence) -> bool:
    return found.leak.operation in _READ_NEIGHBOURS


def _is_same_when_cut(found: PaddingInfluence) -> bool:
    when_cut = found.difference_when_cut
    return when_cut is not None and not differences.exceeds_rounding(when_cut, found.leak.precision)
