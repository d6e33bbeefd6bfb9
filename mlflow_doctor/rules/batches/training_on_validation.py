"""The rule training-on-validation."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.evidence.batches import HeldOutSteps
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.roles import is_of_test
from mlflow_doctor.core.run import Run
from mlflow_doctor.rules.loop import reading

_FEWEST_STEPS = 2
"""A loop may alternate two datasets batch by batch, and keep BatchNorm's statistics from one of them."""


@dataclass
class TrainingOnValidation(Detector):
    """The validation loop calls backward and steps the optimizer.

    The model then learns the validation set, whose scores say nothing about new data.

    Fires when the training optimizer steps in eval mode on another DataLoader's dataset, and training then goes on
    from those weights for another epoch. A second stage, k-fold, adaptation that is undone or comes last, and a second
    optimizer for the held-out data are quiet. A validation loop with no `eval()` looks like a second training set, and
    is missed. A second training set may be read in eval mode too, so it is only info if no validation metric is
    logged, or if the model is also evaluated on enough other datasets to account for its validation and test metrics.

    It is also missed if both splits hold the same rows.

    Bad:

        model.eval()
        for x, y in val_loader:
            loss = train_step(x, y)

    Mended:

        model.eval()
        with torch.no_grad():
            for x, y in val_loader:
                loss = criterion(model(x), y)
    """

    rule = "training-on-validation"
    needs = ("loop",)
    uses = ("eval_loss", "eval_score")
    explains = ("training-in-eval-mode", "target-leak")

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        loop = run.evidence[LoopCounts]
        if not loop.epochs or run.evidence.why_missing(HeldOutSteps.kind):
            reading.skip(run, "no whole epoch of a DataLoader was observed", HeldOutSteps.kind)
        found = run.evidence.get(HeldOutSteps)
        if found is None or found.in_a_row < _FEWEST_STEPS or not found.training_went_on or found.was_undone:
            return
        if _scored_splits(run) > found.other_datasets:
            severity = Severity.WARNING if found.other_datasets else Severity.CRITICAL
            problem = "The model is trained on its validation data"
            explanation = "The validation scores are those of data that the model has learned."
        else:
            severity = Severity.INFO
            problem = "The model is trained on a second dataset in eval mode"
            explanation = "If that is held-out data, its scores say nothing about new data."
        yield self.diagnose(
            severity,
            problem,
            explanation=explanation,
            confidence=0.85,
            step=found.step,
            location=found.location,
            evidence=[Evidence("optimizer", "stepped in eval mode on another dataset, between two epochs of training")],
            suggestions=["Take backward() and optimizer.step() out of the validation loop."],
        )


def _scored_splits(run: Run) -> int:
    """Return how many held-out splits the logged metrics are of. A closing test beside a validation is not counted."""
    scores = [*run.all_series("eval_loss"), *run.all_series("eval_score")]
    has_validation = any(not is_of_test(series.name) for series in scores)
    has_recurring_test = any(is_of_test(series.name) and len(series) > 1 for series in scores)
    if has_validation and has_recurring_test:
        return 2
    return min(len(scores), 1)
