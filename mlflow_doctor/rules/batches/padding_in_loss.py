"""The rule padding-in-loss."""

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
class PaddingInLoss(Detector):
    """Padded positions are labels.

    Padding is easy to predict, so the loss looks good while the real tokens get a fraction of the gradient.

    Fires when much of what the loss averages over is padding: positions that the attention mask hides, or a run of one
    token at the end of the rows. One end token that is also the pad is quiet, as are packed rows, and a loss that is
    left unreduced or has class weights, since those may mask the padding.

    A model may be meant to generate its padding, to fill an output of fixed length or to stop. So it is only info
    unless a mask hides those positions, or a model of next tokens names that token in its config or its `padding_idx`
    and has an end token before it.

    Bad:

        labels = batch["input_ids"].clone()

    Mended:

        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    """

    rule = "padding-in-loss"
    needs = ("loop",)
    explains = (*reading.POOR_LEARNING, "loss-collapse", "target-leak", "invariant-violated")

    share: float = 0.15
    """The share of the labels that must be padding."""

    @tokens.for_each_stage
    def detect(self, run: Run) -> Iterator[Diagnosis]:
        found = tokens.batches(run)
        if not found.labels:
            raise NotChecked("no loss was seen to average over a label for each position")
        share = found.padding_labels / found.labels
        if share >= self.share:
            seen = f"{found.padding_labels:,} of {found.labels:,} are on padding"
            fix = reading.in_its_words(
                run,
                f"Set the labels to -100 where the input is padding, or give the loss ignore_index={found.pad_token}.",
                trainer="Set labels to -100 where attention_mask is 0, or leave padding to DataCollatorForSeq2Seq.",
                keras="Give the loss ignore_class, or the Embedding mask_zero=True.",
            )
            severity = Severity.WARNING
            if found.may_generate_padding:
                severity = Severity.INFO
            yield self.diagnose(
                severity,
                f"{share:.0%} of the label positions are padding, token {found.pad_token}",
                explanation="The loss mostly rewards predicting padding, so it is far lower than that on real tokens.",
                confidence=0.95,
                step=found.step,
                location=found.location,
                evidence=[Evidence("labels", seen)],
                suggestions=[fix],
            )
