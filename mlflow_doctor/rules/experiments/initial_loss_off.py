"""The rule initial-loss-off."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.experiments import InitialLoss
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import number

_FEWEST_LABELS = 8
"""The mean over fewer labels is too noisy to compare with a guess."""


@dataclass
class InitialLossOff(Detector):
    """The first loss is far above chance, or at chance although trained weights were loaded.

    A new classifier should start near the logarithm of the number of classes. Far above that, its scores are too large,
    and the first steps only shrink them. A pretrained one, output layer and all, should start well below it.

    Fires on a cross-entropy over hard labels. Weights count as pretrained if they came through `from_pretrained`, or
    through `load_state_dict` after a file was read.

    Bad:

        head.weight = embedding.weight

    Mended:

        nn.init.normal_(embedding.weight, std=0.02)
        head.weight = embedding.weight
    """

    rule = "initial-loss-off"
    needs = ("experiments",)

    excess: float = 3.0
    """How far above chance is too far. It is at least half of chance."""
    near: float = 0.05
    """Within this share of chance, a loss is at chance."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        found = run.measurements(InitialLoss)[0]
        if found.labels < _FEWEST_LABELS or found.classes < 2 or not math.isfinite(found.value):
            raise NotChecked("the first batch has too few labels or classes, or its loss is not finite")
        chance = math.log(found.classes)
        if found.value > chance + max(self.excess, chance / 2):
            problem, why = "The first loss is far above chance", "The model starts out sure of wrong answers."
            fix = f"Start {found.output_layer} with smaller weights, and normalise the inputs."
        elif found.was_loaded and found.value > (1 - self.near) * chance:
            problem = "The first loss is no better than chance, although trained weights were loaded"
            why = "Either the weights were lost after loading, or the data is not what they were trained on."
            fix = "Check that nothing initialises the model after the load."
        else:
            return
        mismatch = "Check that the tokenizer, the preprocessing and the order of the classes are the checkpoint's."
        seen = f"{number(found.value)}, where a guess among {found.classes:,} classes gives {number(chance)}"
        yield self.diagnose(
            Severity.WARNING,
            problem,
            explanation=why,
            step=0,
            evidence=[Evidence(found.function, seen)],
            suggestions=[mismatch, fix] if found.was_loaded else [fix],
        )
