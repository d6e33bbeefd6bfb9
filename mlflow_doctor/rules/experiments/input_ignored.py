"""The rule input-ignored."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity, worst
from mlflow_doctor.core.evidence.experiments import InputEffect, PaddingInfluence
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import listed
from mlflow_doctor.rules.experiments import differences


@dataclass
class InputIgnored(Detector):
    """The output is the same for any input, or one of the model's inputs has no effect.

    Each input in turn gets other values. Fires when neither the outputs nor the loss change, in eval mode or
    in training, even after weights that are still zero have been given values. That is a warning if layers compute
    with the input, and only info if nothing does, as a library may call all its models alike. An unused field of a
    batch is quiet, and so is an unused mask where the padding does no harm.

    A branch that is multiplied by zero is switched off, and only info too.

    Bad:

        def forward(self, image, text):
            hidden = self.read(text)
            hidden = self.see(image)
            return self.head(hidden)

    Mended:

        def forward(self, image, text):
            hidden = self.read(text)
            hidden = hidden + self.see(image)
            return self.head(hidden)
    """

    rule = "input-ignored"
    needs = ("experiments",)
    uses = (InputEffect,)
    explains = ("cannot-fit-one-batch", "padding-changes-output", "initial-loss-off")

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        effects = run.measurements(InputEffect)
        models = dict.fromkeys(each.model for each in effects)
        yield from worst(self._judge(run, [each for each in effects if each.model == model]) for model in models)

    def _judge(self, run: Run, effects: list[InputEffect]) -> Diagnosis | None:
        ignored = [each for each in effects if each.difference <= differences.SMALLEST]
        is_on_the_way = any(each.reaches_output for each in effects) or ignored == effects
        if is_on_the_way and not any(each.changes_output for each in effects):
            fix = "Look for a layer whose units are all dead or saturated, or for a softmax or a norm over one value."
            return self._diagnose(Severity.CRITICAL, "The output is the same for any input", effects, fix)

        ignored = [each for each in ignored if each.is_declared and not (each.is_mask and _pads_safely(run))]
        lost = [each for each in ignored if each.last_use and not each.is_mask]
        if lost:
            problem = f"The model computes with {listed([each.input for each in lost])}, and loses the result"
            fix = "Pass that result on: it may be overwritten. If a setting leaves it out, do not compute it."
            return self._diagnose(Severity.WARNING, problem, lost, fix)
        if ignored:
            problem = f"The model makes no use of {listed([each.input for each in ignored])}"
            return self._diagnose(Severity.INFO, problem, ignored, "If that is not meant, use it in forward.")
        return None

    def _diagnose(self, severity: Severity, problem: str, effects: list[InputEffect], fix: str) -> Diagnosis:
        last_use = effects[0].last_use
        return self.diagnose(
            severity,
            problem,
            location=last_use.line if last_use else effects[0].line,
            explanation="The model cannot learn from what does not reach its output.",
            confidence=0.9,
            evidence=[Evidence(each.input, f"other values (shape {each.shape}) changed no output") for each in effects],
            suggestions=[fix],
        )


def _pads_safely(run: Run) -> bool:
    """Whether the padding was seen to do no harm, as on the right of a model that reads from left to right."""
    found = run.measurements(PaddingInfluence, required=False)
    return bool(found) and not any(differences.is_real(each.leak) for each in found)
