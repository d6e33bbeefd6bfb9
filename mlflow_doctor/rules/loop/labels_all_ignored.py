"""The rule labels-all-ignored."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.evidence.facts import Fact, Tally
from mlflow_doctor.core.evidence.questions import (
    LABELS,
    Labels,
    detail,
)
from mlflow_doctor.core.run import Run
from mlflow_doctor.rules.loop import reading

_REGULARISER = 0.01
"""The most that the other terms may add up to, as a share of the cross-entropy of a guess."""


@dataclass
class LabelsAllIgnored(Detector):
    """Every label in the batch is the loss's `ignore_index`.

    The loss is then 0 or NaN and has no gradient. Truncation that cuts off the answer does this, and so does a
    response template that never matches.

    Fires when that is so for batch after batch. A rare empty batch is quiet. With other terms in the loss, the labels
    may be left out on purpose, so it is info if no sampled batch has had one, and a warning only if the run ends that
    way and those terms are as small as a regulariser.

    Decode one batch with its labels, and check the maximum length and the masking.

    Bad:

        # Only the answers have labels, and the prompts are longer than this.
        batch = tokenizer(texts, max_length=128, truncation=True, padding=True, return_tensors="pt")

    Mended:

        batch = tokenizer(texts, max_length=1024, truncation=True, padding=True, return_tensors="pt")
    """

    rule = "labels-all-ignored"
    needs = ("loop",)
    explains = (
        *reading.POOR_LEARNING,
        "loss-collapse",
        "non-finite",
        "gradient-vanishing",
        "parameters-not-updated",
        "invariant-violated",
    )

    batches: int = 5
    """How many sampled batches must have no label."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        found = reading.facts(run, LABELS, reading.HIDDEN_LOSS, "graph")
        for fact, tally in reading.persistent(found, Labels.ALL_IGNORED, self.batches):
            explanation = "With no label left, the loss is 0 or NaN and teaches nothing."
            yield self._found(fact, tally, severity=Severity.CRITICAL, explanation=explanation, confidence=0.98)
        for fact, tally in reading.persistent(found, Labels.ONLY_OTHER_TERMS, self.batches):
            if Labels.PRESENT in fact.answers or Labels.ALL_IGNORED in fact.answers:
                continue
            is_only_a_regulariser = tally.high is not None and tally.high < _REGULARISER
            severity = Severity.INFO
            if is_only_a_regulariser and reading.ended_normally(run):
                severity = Severity.WARNING
            explanation = "With no label left, only the loss's other terms teach anything."
            yield self._found(fact, tally, severity=severity, explanation=explanation, confidence=0.8)

    def _found(self, fact: Fact, tally: Tally, severity: Severity, explanation: str, confidence: float) -> Diagnosis:
        seen = f"{detail(LABELS, tally)}, in {tally.count} of {fact.total} sampled batches"
        return self.diagnose(
            severity,
            "Every label in the batch is masked out",
            explanation=explanation,
            confidence=confidence,
            step=reading.onset(tally),
            count=tally.count,
            location=tally.location,
            evidence=[Evidence("labels", seen)],
            suggestions=[
                "Raise the maximum sequence length, if truncation cuts off the part that has labels.",
                "Decode one batch with its labels, to check the response template and the padding mask.",
            ],
        )
