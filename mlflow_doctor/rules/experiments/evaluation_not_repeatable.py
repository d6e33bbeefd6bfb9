"""The rule evaluation-not-repeatable."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.experiments import RECURRENT, Place, RepeatedEvaluation
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import listed
from mlflow_doctor.rules.experiments import differences

_DROPOUT = ("dropout", "attention", "rrelu", *RECURRENT)
_INITIALISERS = ("kaiming_uniform_",)


@dataclass
class EvaluationNotRepeatable(Detector):
    """Two passes over one batch in eval mode give different outputs.

    Dropout is still on, or `forward` builds a new layer each time. A model that draws noise, as a VAE does, or that
    carries a state from pass to pass, is not applicable. Nor is dropout that is called with `training=True`, as in
    Tacotron.

    Bad:

        hidden = F.dropout(hidden, 0.5)

    Mended:

        hidden = F.dropout(hidden, 0.5, self.training)
    """

    rule = "evaluation-not-repeatable"
    needs = ("experiments",)
    uses = (RepeatedEvaluation,)

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        evaluations = run.measurements(RepeatedEvaluation)
        for found in evaluations:
            for function, place in found.draws.items():
                if any(word in function for word in _DROPOUT + _INITIALISERS):
                    yield self._diagnose(found, function, place)
                    return

        if any(not differences.exceeds_rounding(each.difference, each.precision) for each in evaluations):
            return
        if evaluations[0].keeps_state:
            raise NotChecked("the model carries a state from one pass to the next")
        raise NotChecked(f"the model draws noise with {listed(list(evaluations[0].draws)) or 'a generator of its own'}")

    def _diagnose(self, found: RepeatedEvaluation, function: str, place: Place) -> Diagnosis:
        what = "still drops out"
        fix = "Pass training=self.training, or dropout_p=0 in eval mode. Keep layers in an nn.ModuleList."
        if function in _INITIALISERS:
            what = "builds a new layer"
            fix = "Build the layer in __init__, so that it is trained and saved."
        changed = f"it changed the output {differences.by(found.difference)}"
        return self.diagnose(
            Severity.WARNING,
            f"Two passes in eval mode differ: {place.module or 'the model'} {what}",
            location=place.line,
            explanation="Validation scores and predictions are noisy, and worse than the model deserves.",
            confidence=0.9,
            evidence=[Evidence(differences.operation_at(function, place), changed)],
            suggestions=[fix],
        )
