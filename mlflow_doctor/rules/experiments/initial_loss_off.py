"""The rule initial-loss-off."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity, worst
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.experiments import InitialLoss
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import number
from mlflow_doctor.rules.loop import reading

_CLEAR_LEAD = 0.25
"""A model that knows this much more of the labels than luck explains has kept what it learned."""
_FEWEST_LABELS = 8
"""The mean over fewer labels is too noisy to compare with a guess."""


@dataclass
class InitialLossOff(Detector):
    """The first loss is far above chance, or at chance although trained weights were loaded.

    A new classifier should start near the logarithm of the number of classes. Far above that, its scores are too large,
    and the first steps only shrink them. A pretrained one, output layer and all, should start well below it.

    Fires on a cross-entropy, torch's or one that is written by hand. Weights count as pretrained if they came through
    `from_pretrained`, or through `load_state_dict` after a file was read. A head whose scores are scaled cosines, as
    ArcFace's are, starts high by design, and is not applicable. Nor are dot products of samples, as in retrieval.

    A loaded classifier may have been given a new task. So it is only info, unless its weights were changed after the
    load, or it is a language model.

    Bad:

        head.weight = embedding.weight

    Mended:

        nn.init.normal_(embedding.weight, std=0.02)
        head.weight = embedding.weight
    """

    rule = "initial-loss-off"
    needs = ("experiments",)
    uses = (InitialLoss,)

    excess: float = 3.0
    """How far above chance is too far. It is at least half of chance."""
    near: float = 0.05
    """Within this share of chance, a loss is at chance."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        losses = [each for each in run.measurements(InitialLoss) if each.labels >= _FEWEST_LABELS and each.classes > 1]
        losses = [each for each in losses if math.isfinite(each.value)]
        if not losses:
            raise NotChecked("the batch has too few labels or classes, or its loss is not finite")

        yield from worst(reading.judge_each(losses, lambda position, found: self._judge(found)))

    def _judge(self, found: InitialLoss) -> Diagnosis | None:
        if self._is_far_above_chance(found, found.value):
            if not found.has_head:
                raise NotChecked("no layer has an output for each class, as when samples are compared")
            if self._is_far_above_chance(found, found.value_when_shrunk or 0.0):
                raise NotChecked("the scores do not shrink with the output layer's weights, as under a margin loss")
            return self._diagnose(
                found,
                "The first loss is far above chance",
                why="The model starts out sure of wrong answers.",
                fix=f"Start {found.output_layer} with smaller weights, and normalise the inputs.",
            )
        if found.was_loaded and self._is_at_chance(found):
            return self._diagnose(
                found,
                "The first loss is no better than chance, although trained weights were loaded",
                why="Either the weights were lost after loading, or the data is not what they were trained on.",
                fix="Check that nothing initialises the model after the load.",
            )
        return None

    def _is_at_chance(self, found: InitialLoss) -> bool:
        """Whether the model only guesses. One that is sure of its answers, right and wrong, can have the same loss."""
        knows_answers = found.known / found.labels > 1 / found.classes + _CLEAR_LEAD
        return found.value > (1 - self.near) * math.log(found.classes) and not knows_answers

    def _is_far_above_chance(self, found: InitialLoss, value: float) -> bool:
        chance = math.log(found.classes)
        return value > chance + max(self.excess, chance / 2)

    def _diagnose(self, found: InitialLoss, problem: str, why: str, fix: str) -> Diagnosis:
        severity = Severity.WARNING
        if found.was_loaded and not found.is_overwritten and not found.predicts_tokens:
            severity = Severity.INFO
        suggestions = [fix]
        if found.was_loaded:
            mismatch = "Check that the tokenizer, the preprocessing and the order of the classes are the checkpoint's."
            suggestions.insert(0, mismatch)
        guess = f"a guess among {found.classes:,} classes gives {number(math.log(found.classes))}"
        return self.diagnose(
            severity,
            problem,
            location=found.line,
            explanation=why,
            step=0,
            evidence=[Evidence(found.function, f"{number(found.value)} on one batch with the first weights; {guess}")],
            suggestions=suggestions,
        )
