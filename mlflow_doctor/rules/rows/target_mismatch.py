"""The rule target-mismatch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.rows import Fit, LossTargets
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import number
from mlflow_doctor.rules.rows import reading
from mlflow_doctor.rules.rows.reading import Use

_FEWEST_ROWS = 50
"""A few rows may have one label, or each its own, by chance."""
_UNKNOWN_SHARE = 0.3
"""A few rare classes may be missing from training. This share of the evaluated rows is more than that."""
_FACTOR = 5.0
"""Labels whose spread has changed by this factor are in another unit."""
_FEWEST_BATCHES = 3
"""One odd batch says little."""
_OUTSIDE_SHARE = 0.2
"""A few outliers may be left for the output to clip. This share of the targets is more than that."""
_EMPTY_SHARE = 0.9
"""Rows of zeros may stand for labels that are to be ignored, but not this share of them."""
_WHY = "The model cannot give the answers that it is asked for."


@dataclass
class TargetMismatch(Detector):
    """The targets do not suit the model's output, or never change.

    In a fit, it fires when all the labels are the same, when a classifier has a class for nearly every row, when many
    evaluated rows have a class that training lacked, and when predictions are scored against labels on another scale
    than those of training. One model of many with a constant label, as in one-against-the-rest, is quiet.

    In a PyTorch loop, it fires when a fifth of the targets lie outside the range of a last sigmoid or tanh, and when
    nearly all soft labels are zeros. Smoothing, mixup, masked losses and a few outliers are quiet.

    Bad:

        model.fit(X_train, np.log1p(y_train))
        mean_squared_error(y_test, model.predict(X_test))

    Mended:

        model.fit(X_train, np.log1p(y_train))
        mean_squared_error(y_test, np.expm1(model.predict(X_test)))
    """

    rule = "target-mismatch"
    uses = (Fit, LossTargets)
    explains = ("not-learning", "plateau")

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        losses = [each for each in run.evidence.all(LossTargets) if each.batches >= _FEWEST_BATCHES]
        yield from filter(None, map(self._in_loss, losses))
        yield from reading.unless_unchecked(self._in_fits(run), bool(losses))

    def _in_loss(self, found: LossTargets) -> Diagnosis | None:
        share = found.unfit / found.read
        if found.output == "Softmax":
            if share < _EMPTY_SHARE:
                return None
            problem = f"{share:.0%} of the soft labels are all zeros, where a softmax needs a sum of 1"
            advice = "Check the line that fills in or updates the soft labels."
        elif share >= _OUTSIDE_SHARE:
            problem = f"{share:.0%} of the targets lie outside the range of the model's {found.output}"
            advice = "Scale the targets to that range, or choose an output and a loss that suit them."
        else:
            return None
        return self.diagnose(
            Severity.WARNING,
            problem,
            explanation=_WHY,
            confidence=0.85,
            step=found.step,
            location=found.location,
            evidence=[
                Evidence("target", f"{found.unfit:,} of {found.read:,} that were read, in {found.batches} batches")
            ],
            suggestions=[advice],
            subject=found.output,
        )

    def _in_fits(self, run: Run) -> Iterator[Diagnosis]:
        fits = [fit for fit in run.evidence.all(Fit) if fit.labels_read >= _FEWEST_ROWS and not fit.is_baseline]
        if not fits:
            raise NotChecked(f"no fit on {_FEWEST_ROWS} or more labels was seen, and no loss with a bounded output")
        in_training = [self._in_training(fit) for fit in fits]
        if all(in_training) and reading.is_over(run):
            yield from filter(None, in_training[:1])
            return
        evaluations = [use for use in run.derive(reading.scored) if use.fit in fits and use.is_held_out]
        in_evaluation = [self._in_evaluation(use) for use in evaluations if use.evaluation.quality]
        if all(in_evaluation):
            yield from filter(None, in_evaluation[:1])

    def _in_training(self, fit: Fit) -> Diagnosis | None:
        if fit.distinct_labels == 1 and fit.labels_read == fit.rows:
            problem = f"All {fit.rows:,} training rows have the same label"
            return self._finding(problem, fit, fit.location, "Check the line that makes the label, and any filter.")
        if fit.is_classifier and 2 * fit.distinct_labels > fit.labels_read and "Neighbors" not in fit.model:
            problem = f"A classifier is given {fit.distinct_labels:,} classes in {fit.labels_read:,} rows"
            return self._finding(problem, fit, fit.location, "If the label is a quantity, use a regressor.")
        return None

    def _in_evaluation(self, use: Use) -> Diagnosis | None:
        quality = use.evaluation.quality
        if quality is None or quality.rows < _FEWEST_ROWS / 2:
            return None
        location = use.evaluation.location
        if quality.unknown_labels >= _UNKNOWN_SHARE and use.fit.is_classifier:
            problem = f"{quality.unknown_labels:.0%} of the evaluated rows have a class that training lacked"
            advice = "Encode the labels of both sides in the same way, and split with shuffling or stratify=y."
            return self._finding(problem, use.fit, location, advice)
        factor = quality.label_factor
        is_useless = quality.r2 is not None and quality.r2 < 1 / 2
        if factor is not None and not 1 / _FACTOR < factor < _FACTOR and is_useless and not use.fit.labels_drift:
            problem = f"Predictions are scored against labels with {number(factor)} times the spread of training's"
            advice = "Undo the transform of the target before scoring, or use TransformedTargetRegressor."
            return self._finding(problem, use.fit, location, advice)
        return None

    def _finding(self, problem: str, fit: Fit, location: str, advice: str) -> Diagnosis:
        return self.diagnose(
            Severity.WARNING,
            problem,
            explanation=_WHY,
            confidence=0.85,
            location=location,
            evidence=[Evidence("model", f"{fit.model}, fitted{reading.at(fit.location)}")],
            suggestions=[advice],
        )
