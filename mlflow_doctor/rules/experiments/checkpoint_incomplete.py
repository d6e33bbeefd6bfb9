"""The rule checkpoint-incomplete."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.evidence.experiments import ReloadedOutput
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import listed
from mlflow_doctor.rules.experiments import differences


@dataclass
class CheckpointIncomplete(Detector):
    """The state dict, loaded into a new model, does not give the same output.

    A tensor that is random or learned is kept as a plain attribute, or a layer in a plain list, so no checkpoint holds
    it. Tables that the constructor computes, caches and recurrent states are quiet.

    It tests the model's state dict, and not what the script chooses to save. `check --resume` tests that.

    Bad:

        self.projection = torch.randn(inputs, features)

    Mended:

        self.register_buffer("projection", torch.randn(inputs, features))
    """

    rule = "checkpoint-incomplete"
    needs = ("experiments",)
    uses = (ReloadedOutput,)

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        for found in run.measurements(ReloadedOutput):
            if found.not_restored and differences.exceeds_rounding(found.difference, found.precision):
                seen = f"after loading, the output differs {differences.by(found.difference)}"
                yield self.diagnose(
                    Severity.WARNING,
                    f"The state dict does not restore {listed(found.not_restored)}",
                    location=found.line,
                    explanation="A model that is loaded from a checkpoint will not be the one that was trained.",
                    confidence=0.9,
                    evidence=[Evidence(found.not_restored[0], seen)],
                    suggestions=["Make each a Parameter or a persistent buffer, and keep layers in an nn.ModuleList."],
                )
                return
