"""The rule future-leak."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Severity
from mlflow_doctor.core.evidence.experiments import FutureInfluence
from mlflow_doctor.core.run import Run
from mlflow_doctor.rules.experiments import differences


@dataclass
class FutureLeak(Detector):
    """A model that predicts the next token can see it.

    The loss falls quickly and the model generates nonsense. Documents that are packed in one row must not see each
    other either.

    Where the labels are the next tokens, the later half of each row is changed. Fires when an earlier output that has a
    label changes with it. Where position ids start again within a row, the first document is changed too. Bidirectional
    encoders, a prefix with no labels, and an encoder that is given other ids than the decoder are quiet. An
    autoencoder that gives both the same ids, and hands on a recurrent layer's final state, is only info.

    Bad:

        mixed = F.scaled_dot_product_attention(query, key, value)

    Mended:

        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
    """

    rule = "future-leak"
    needs = ("experiments",)
    uses = (FutureInfluence,)
    explains = ("target-leak", "padding-changes-output")

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        influences = run.measurements(FutureInfluence)
        ahead = [each.leak for each in influences]
        across = [each.across_documents for each in influences if each.across_documents]
        leak = min(filter(differences.is_real, ahead), key=lambda each: each.is_through_final_state, default=None)
        if leak is not None:
            yield self.diagnose(
                Severity.INFO if leak.is_through_final_state else Severity.CRITICAL,
                f"The model sees the tokens that it must predict{differences.where(leak.place)}",
                location=leak.place.line,
                explanation="It learns to copy them, so the loss will be low and the generated text useless.",
                confidence=0.95,
                evidence=differences.evidence(leak, "changing later tokens changed earlier outputs"),
                suggestions=[
                    "Give attention a causal mask, or is_causal=True.",
                    "Pad a convolution on the left only. Do not pool, normalise or read backwards over time.",
                ],
            )
            return
        leak = next(filter(differences.is_real, across), None)
        if leak is not None:
            changed = "changing a row's first document changed the outputs of later ones"
            yield self.diagnose(
                Severity.WARNING,
                f"Documents that are packed in a row see each other{differences.where(leak.place)}",
                location=leak.place.line,
                explanation="The position ids start again with each document, but attention does not.",
                confidence=0.9,
                evidence=differences.evidence(leak, changed),
                suggestions=[
                    "Use a block-diagonal mask, or an attention kernel that is told the documents' lengths.",
                    "With a Hugging Face model, pass position_ids with no attention_mask, and use_cache=False.",
                ],
            )
        else:
            differences.require_decided(ahead)
