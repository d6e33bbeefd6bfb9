"""The rule evaluation-not-repeatable."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.experiments import RepeatedEvaluation
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import listed
from mlflow_doctor.rules.experiments import differences

_DROPOUT = ("dropout", "attention", "bernoulli", "lstm", "gru", "rnn", "rrelu")
_INITIALISERS = ("kaiming_uniform_",)


@dataclass
class EvaluationNotRepeatable(Detector):
    """Two passes over one batch in eval mode give different outputs.

    Dropout is still on, or `forward` builds a new layer each time. A model that draws noise, as a VAE does, or that
    carries a state from pass to pass, is not applicable.

    Bad:

        hidden = F.dropout(hidden, 0.5)

    Mended:

        hidden = F.dropout(hidden, 0.5, self.training)
    """

    rule = "evaluation-not-repeatable"
    needs = ("experiments",)

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        found = run.measurements(RepeatedEvaluation)[0]
        function = next((name for name in found.draws if any(word in name for word in _DROPOUT + _INITIALISERS)), None)
        if function is None:
            if not differences.exceeds_rounding(found.difference, found.precision):
                return
            if found.keeps_state:
                raise NotChecked("the model carries a state from one pass to the next")
            raise NotChecked(f"the model draws noise{f' with {listed(list(found.draws))}' if found.draws else ''}")
        module, is_built = found.draws[function] or "the model", function in _INITIALISERS
        yield self.diagnose(
            Severity.WARNING,
            f"Two passes in eval mode differ: {module} {'builds a new layer' if is_built else 'still drops out'}",
            explanation="Validation scores and predictions are noisy, and worse than the model deserves.",
            confidence=0.9,
            evidence=[Evidence(module, f"{function} changed the output {differences.by(found.difference)}")],
            suggestions=[
                "Build the layer in __init__, so that it is trained and saved."
                if is_built
                else "Pass training=self.training, or dropout_p=0 in eval mode. Keep layers in an nn.ModuleList."
            ],
        )
