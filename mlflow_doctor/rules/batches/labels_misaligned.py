"""The rule labels-misaligned."""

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
class LabelsMisaligned(Detector):
    """A language model is not asked for the next token.

    Hugging Face's causal models shift their labels themselves, so labels that were shifted by hand ask for the token
    after next. A model that does not shift them, given its input as labels, only learns to copy.

    Fires when the targets that the loss is given are the input two positions later, or, in a model that reads from left
    to right, the input itself. Masked language models, autoencoders, tagging and several heads are quiet.

    Bad:

        loss = model(input_ids=ids[:, :-1], labels=ids[:, 1:]).loss

    Mended:

        loss = model(input_ids=ids, labels=ids).loss
    """

    rule = "labels-misaligned"
    needs = ("loop",)
    explains = (*reading.POOR_LEARNING, "loss-collapse", "target-leak", "gradient-vanishing", "invariant-violated")

    @tokens.for_each_stage
    def detect(self, run: Run) -> Iterator[Diagnosis]:
        found = tokens.batches(run)
        if not found.labels and not found.offsets:
            raise NotChecked("no loss was seen to take a label for each position")
        if found.offsets.get(1):
            return
        if found.offsets.get(2, 0) >= tokens.FEWEST_BATCHES:
            problem = "The labels are shifted twice"
            seen = "each target is the input two positions later"
            why = "The model learns to predict the token after next, and generates nonsense."
            fix = "Shift once. A Hugging Face causal model shifts by itself, so pass it labels=input_ids."
            fix = reading.in_its_words(run, fix, trainer="Let labels be a copy of input_ids. The model shifts them.")
        elif found.offsets.get(0, 0) >= tokens.FEWEST_BATCHES and found.is_causal and not found.may_shift_inside:
            problem = "The labels are not shifted"
            seen = "each target is the input at the same position"
            why = "The model is shown the token that it is asked for, so it learns to copy and the loss falls to 0."
            fix = "Score logits[:, :-1] against ids[:, 1:], or take the targets one token later than the inputs."
        else:
            return
        yield self.diagnose(
            Severity.CRITICAL,
            problem,
            explanation=why,
            confidence=0.95,
            step=found.step,
            location=found.location,
            evidence=[Evidence("labels", f"{seen}, in {max(found.offsets.values())} sampled batches")],
            suggestions=[fix],
        )
