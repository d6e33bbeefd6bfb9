"""The rule labels-mostly-ignored."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.run import Run
from mlflow_doctor.rules.batches import tokens
from mlflow_doctor.rules.loop import reading


@dataclass
class LabelsMostlyIgnored(Detector):
    """The length limit cuts off the answers of most rows.

    Those rows cost their full compute and teach nothing, or teach answers that never end.

    Fires when rows that fill the whole length have no label, or have lost the end token that other rows or their
    own earlier turns have. Long prompts with short answers are quiet, as are masked language models and packed
    text.

    A chat that is cut before its answer is noticed only if the rows begin alike and hold an earlier end token.

    Bad:

        # Only the answers have labels, and most prompts are longer than this.
        batch = tokenizer(texts, max_length=256, truncation=True, padding=True, return_tensors="pt")

    Mended:

        batch = tokenizer(texts, max_length=2048, truncation=True, padding=True, return_tensors="pt")
    """

    rule = "labels-mostly-ignored"
    needs = ("loop",)
    explains = (
        *reading.POOR_LEARNING,
        "loss-collapse",
        "loss-spike",
        "non-finite",
        "gradient-noise",
        "invariant-violated",
    )

    share: float = 0.5
    """The share of the rows that must have lost their answer or its end."""

    @tokens.for_each_stage
    def detect(self, run: Run) -> Iterator[Diagnosis]:
        found = tokens.rows(run)
        empty = found.rows_without_label
        cut = 0
        if found.end_labels:
            cut = found.rows_cut_in_the_answer
        share = (empty + cut) / found.rows
        if empty < found.rows and share >= self.share:
            seen = f"of {found.rows:,} rows, {empty:,} have no label and {cut:,} have lost the end of their answer"
            fix = reading.in_its_words(
                run,
                f"Raise the tokenizer's max_length above {found.length:,}, or truncate the prompt and not the answer.",
                trl=f"Raise max_length in SFTConfig above {found.length:,}, or drop the rows that are too long.",
            )
            yield self.diagnose(
                Severity.WARNING,
                f"{share:.0%} of the rows lose their answer, or its end, at a length of {found.length:,} tokens",
                explanation="The model learns from the shortest rows alone, at the cost of them all.",
                confidence=0.9,
                step=found.step,
                location=found.location,
                evidence=[Evidence("labels", seen)],
                suggestions=[fix],
            )
