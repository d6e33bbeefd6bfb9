"""The rule samples-mixed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Severity
from mlflow_doctor.core.evidence.experiments import RECURRENT, SampleInfluence
from mlflow_doctor.core.run import Run
from mlflow_doctor.rules.experiments import differences

_USUAL_ADVICE = "Check each dim= there, and that no view or reshape stands where a transpose should."
_ADVICE = {
    **dict.fromkeys(
        ("multi_head_attention_forward", *RECURRENT),
        "Build the layer with batch_first=True. Torch's attention and recurrent layers take the sequence first.",
    ),
    "batch_norm": "Let the layer keep running statistics, unless it is meant to use those of the batch.",
}
_PICKS = ("getitem", "index_select", "gather", "roll", "flip")
"""Nobody takes another sample's row with one of these by a slip of `dim` or `batch_first`."""
_COMPARISONS = ("matmul", "mm", "bmm", "einsum", "cdist", "cosine_similarity")


@dataclass
class SamplesMixed(Detector):
    """In eval mode, one sample's output depends on the other samples of its batch.

    A layer works along the wrong dimension, or a reshape stands where a transpose should. The loss still falls, but a
    prediction changes with whatever else is in the batch.

    One sample is replaced by another. Fires when the other outputs change, and either have a gradient to that sample or
    nearly all change. BatchNorm, matrices of pairs, experts with a capacity, and batched graphs are quiet. A GAN's
    discriminator, a BatchNorm that keeps no statistics, rows that are picked by index, as for mixup or a sort,
    and a closing comparison of the samples with each other may all be meant, and are only info.

    Without a DataLoader or next-token labels, either of the first two dimensions may hold the samples, and a model that
    keeps one of them apart passes. Rows that each move only later ones may then be the steps of an episode, and are
    not judged.

    Bad:

        encoder = nn.TransformerEncoderLayer(width, heads)

    Mended:

        encoder = nn.TransformerEncoderLayer(width, heads, batch_first=True)
    """

    rule = "samples-mixed"
    needs = ("experiments",)
    uses = (SampleInfluence,)
    explains = ("future-leak", "padding-changes-output", "cannot-fit-one-batch")

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        influences = run.measurements(SampleInfluence)
        mixed = sorted((each for each in influences if differences.is_real(each.leak)), key=_may_be_meant)
        if not mixed:
            differences.require_decided(each.leak for each in influences)
            return

        found = mixed[0]
        changed = f"one sample of {found.input} (shape {found.shape}, dimension {found.dimension})"
        yield self.diagnose(
            Severity.INFO if _may_be_meant(found) else Severity.CRITICAL,
            f"The samples of a batch are mixed{differences.where(found.leak.place)}",
            location=found.leak.place.line,
            explanation="A prediction depends on what else is in its batch, so it will differ in use.",
            confidence=0.95,
            evidence=differences.evidence(found.leak, f"replacing {changed} changed the others' outputs"),
            suggestions=[_ADVICE.get(found.leak.operation, _USUAL_ADVICE)],
        )


def _may_be_meant(found: SampleInfluence) -> bool:
    leak = found.leak
    compares_samples = leak.operation in _COMPARISONS and leak.is_after_layers
    return found.is_adversary or compares_samples or leak.operation in ("batch_norm", *_PICKS)
