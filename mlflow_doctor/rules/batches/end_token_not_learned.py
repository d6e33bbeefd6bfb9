"""The rule end-token-not-learned."""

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
class EndTokenNotLearned(Detector):
    """The end token is in the inputs and is never a label, so the model never learns to stop.

    This happens when the pad token is set to the end token, and the collator masks every pad token.

    Fires when most rows end in the end token of the model's config, or are padded with it, and no label is that token.
    Chunks with no end token are quiet, as are rows whose labels end in a chat template's own end of turn.

    The end token is known only from a Hugging Face config.

    Bad:

        tokenizer.pad_token = tokenizer.eos_token

    Mended:

        tokenizer.pad_token = tokenizer.unk_token
    """

    rule = "end-token-not-learned"
    needs = ("loop",)

    @tokens.for_each_stage
    def detect(self, run: Run) -> Iterator[Diagnosis]:
        found = tokens.rows(run)
        if found.end_token is None:
            raise NotChecked("the model has no config that names its end token")
        ended = 0
        if not found.closing_token_is_added:
            ended += found.rows_with_ignored_end
        if not found.has_closing_token:
            ended += found.rows_padded_with_end
        if not found.end_labels and 2 * ended >= found.rows:
            seen = f"token {found.end_token} ends a text in {ended:,} of {found.rows:,} rows, and is masked there"
            fix = "Use a pad token that is not the end token, and end each text with the end token."
            yield self.diagnose(
                Severity.WARNING,
                f"The end token, {found.end_token}, is never a label",
                explanation="The model is never taught to stop, so it will generate until the length limit.",
                confidence=0.9,
                step=found.step,
                location=found.location,
                evidence=[Evidence("labels", seen)],
                suggestions=[
                    reading.in_its_words(run, fix, trl=f"{fix} Leave the collator to SFTTrainer."),
                    "Or mask labels by the attention mask, and not by the pad token's id.",
                ],
            )
