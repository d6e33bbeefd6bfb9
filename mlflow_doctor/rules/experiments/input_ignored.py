"""The rule input-ignored."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.evidence.experiments import InputEffect, PaddingInfluence
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import listed
from mlflow_doctor.rules.experiments import differences


@dataclass
class InputIgnored(Detector):
    """The output is the same for any input, or one of the model's inputs has no effect.

    The values of each input are shuffled in turn. Fires when neither the outputs nor the loss change, in eval mode or
    in training, even after weights that are still zero have been given values. An unused field of a batch is quiet,
    and so is an unused mask where the padding does no harm.

    Bad:

        def forward(self, image, text):
            return self.head(self.see(image) + self.see(image))

    Mended:

        def forward(self, image, text):
            return self.head(self.see(image) + self.read(text))
    """

    rule = "input-ignored"
    needs = ("experiments",)
    explains = ("cannot-fit-one-batch", "padding-changes-output", "initial-loss-off")

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        effects = run.measurements(InputEffect)
        ignored = [each for each in effects if each.difference <= differences.SMALLEST]
        if not any(each.changes_output for each in effects):
            ignored, severity, problem = effects, Severity.CRITICAL, "The output is the same for any input"
            fix = "Look for a layer whose units are all dead or saturated, or for a softmax or a norm over one value."
        elif ignored := [each for each in ignored if each.is_declared and not (each.is_mask and _pads_safely(run))]:
            severity, problem = Severity.WARNING, f"The model ignores {listed([each.input for each in ignored])}"
            fix = "Follow it through forward: its result may be overwritten, or never passed on."
        else:
            return
        yield self.diagnose(
            severity,
            problem,
            explanation="The model cannot learn from what does not reach its output.",
            confidence=0.9,
            evidence=[Evidence(each.input, f"shuffling it (shape {each.shape}) changed no output") for each in ignored],
            suggestions=[fix],
        )


def _pads_safely(run: Run) -> bool:
    """A model that reads from left to right needs no mask for padding on the right."""
    found = run.require_loop().first(PaddingInfluence)
    return found is not None and not differences.is_real(found.leak)
