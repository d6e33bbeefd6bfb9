"""The rule missing-attention-mask."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.run import Run
from mlflow_doctor.rules.batches import tokens
from mlflow_doctor.rules.loop import reading


@dataclass
class MissingAttentionMask(Detector):
    """Real tokens attend to padding.

    The output for a text then depends on how much padding its batch happens to have.

    Fires when much of the input is padding, no attention layer's mask hides it, and the model is bidirectional or the
    padding is on the left. Padding on the right of a causal model is quiet, as is a mask that the model builds itself.
    If every batch has the same length, a text always has the same padding, and a model may be meant to see it, as
    SigLIP is. That is only info, unless the model's config is of a kind that is trained with a mask.

    It is missed in a frozen or checkpointed encoder. An inverted mask passes for a mask, and so do attention weights
    that underflow to 0.

    Bad:

        output = model(batch["input_ids"])

    Mended:

        output = model(batch["input_ids"], attention_mask=batch["attention_mask"])
    """

    rule = "missing-attention-mask"
    needs = ("loop",)
    explains = reading.POOR_LEARNING

    share: float = 0.25
    """The share of the input that must be padding."""

    @tokens.for_each_stage
    def detect(self, run: Run) -> Iterator[Diagnosis]:
        found = tokens.batches(run)
        if not found.attended:
            raise NotChecked("no attention layer could be seen")
        share = found.attended_padding / found.attended
        if share >= self.share:
            side = "left" if found.is_left_padded else "right"
            fix = reading.in_its_words(
                run,
                "Pass attention_mask to the model, or src_key_padding_mask to torch's own layers.",
                trainer="Keep attention_mask in the dataset and the collator, and pass it on in forward.",
                keras="Give the Embedding mask_zero=True.",
            )
            severity = Severity.WARNING
            if found.has_one_length and not found.expects_mask:
                severity = Severity.INFO
            yield self.diagnose(
                severity,
                f"{share:.0%} of the input is padding, token {found.pad_token}, and no attention mask hides it",
                explanation="Real tokens attend to the padding, so results change with the amount of it.",
                confidence=0.85,
                step=found.step,
                location=found.model_line or found.location,
                evidence=[Evidence("input", f"padded on the {side} in {found.batches} sampled batches")],
                suggestions=[fix],
            )
