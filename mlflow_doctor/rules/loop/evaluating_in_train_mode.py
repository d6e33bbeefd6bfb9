"""The rule evaluating-in-train-mode."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.evidence.forward import ForwardOnlyCounts, ForwardOnlyPass
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.evidence.questions import (
    EVAL_DROPOUT,
    EVAL_RANDOM,
    Mode,
    Randomness,
)
from mlflow_doctor.core.evidence.updates import OptimizerSteps
from mlflow_doctor.core.roles import is_of_validation
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.series import Series
from mlflow_doctor.core.text import counted, listed
from mlflow_doctor.rules.loop import reading

_VALIDATION_NAMES = ("val*", "eval*", "test*", "*/val*", "*_val", "*/test*")
"""These keep the points of held-out metrics that have no role, such as `eval_return`."""
_CLOCK_SLACK = 0.001
"""MLflow keeps whole milliseconds."""
_OFTEN = 1 / 4
"""Passes that follow more than this share of the steps are part of training."""
_FIRST_STEPS = 4
"""By then, a pass that comes with every step has shown itself as such."""


@dataclass
class EvaluatingInTrainMode(Detector):
    """Validation runs with the model still in training mode.

    Dropout makes the scores noisy and too low, and BatchNorm takes its statistics from the validation data, which
    leaks that data into the saved model.

    Fires when the model makes forward passes in training mode that no backward follows, and a validation metric is
    logged right after them or they read another DataLoader. Quiet for the passes that belong to a training step, such
    as a momentum teacher's or a generator's, for `update_bn`, and when anything is put in eval mode for the occasion
    and no BatchNorm reads held-out data. An `F.dropout` that stays on in eval mode is info, since
    Monte Carlo dropout means it to.

    Call `model.eval()` before validating, and `model.train()` afterwards.

    A validation with neither a DataLoader nor `no_grad` is missed.

    Bad:

        with torch.no_grad():
            score = evaluate(model, validation_loader)

    Mended:

        model.eval()
        with torch.no_grad():
            score = evaluate(model, validation_loader)
        model.train()
    """

    rule = "evaluating-in-train-mode"
    needs = ("loop",)
    uses = ("eval_loss", *_VALIDATION_NAMES)
    explains = ("overfitting", "worse-than-reference", "invariant-violated")

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        loop = run.evidence[LoopCounts]
        validations = run.derive(_validations)
        passes = run.evidence.all(ForwardOnlyPass)
        if run.evidence.why_missing("evaluation") or not (passes or validations):
            reading.skip(run, "no evaluation was observed", "evaluation", ForwardOnlyPass.kind)
        yield from self._dropout_that_ignores_the_mode(run)
        suspects = [each for each in passes if each.mode is Mode.TRAIN]
        guilty = [each for each in suspects if self._is_validation(run, loop, each)]
        if not guilty:
            return
        first = guilty[0]
        if first.moved == "statistics":
            sign = "updated BatchNorm's running statistics"
        else:
            sign = "drew dropout masks"
        yield self.diagnose(
            Severity.WARNING,
            f"A model of class {first.model} is evaluated in training mode",
            explanation=f"Its validation passes {sign}, so their scores are not the model's own.",
            confidence=0.85,
            step=first.step,
            count=len(guilty),
            location=first.location,
            evidence=[Evidence(listed(first.names), f"in training mode during {counted(len(guilty), 'evaluation')}")],
            suggestions=["Call model.eval() before validating, and model.train() afterwards."],
        )

    def _dropout_that_ignores_the_mode(self, run: Run) -> Iterator[Diagnosis]:
        for fact in reading.asked(run, EVAL_DROPOUT):
            tally = fact.answers["on"]
            yield self.diagnose(
                Severity.INFO,
                f"{fact.subject} goes on dropping out in eval mode",
                explanation="Its forward calls F.dropout with `training` true, which is the default whatever the mode.",
                confidence=0.9,
                step=tally.first,
                subject="dropout",
                location=tally.location,
                evidence=[Evidence(reading.names(tally), "was active in eval mode")],
                suggestions=["Pass training=self.training to F.dropout, or training=True if this is meant."],
            )

    def _is_validation(self, run: Run, loop: LoopCounts, found: ForwardOnlyPass) -> bool:
        """Return whether a pass in training mode that no backward followed was a validation."""
        counts = run.evidence.get(ForwardOnlyCounts) or ForwardOnlyCounts()
        validations = run.derive(_validations)
        rounds = max(map(len, validations), default=0)
        if counts.train > loop.steps * _OFTEN and counts.train > 2 * rounds + 1:
            return False  # They come with training steps, far more often than any validation.
        is_scored = _is_scored(found, validations)
        if found.end is None and not (run.finished or is_scored):
            return False  # The validation may be yet to come, after BatchNorm has been recalibrated.
        # One early pass may be the first of a pool that is pseudo-labelled on every step.
        is_settled = run.finished or loop.steps >= _FIRST_STEPS
        is_adversarial = len(run.evidence.all(OptimizerSteps)) > 1  # The previews of pix2pix are meant to have dropout.
        can_only_be_validation = is_settled and not counts.eval and not is_adversarial
        if found.other_loader and (rounds or can_only_be_validation):
            return True
        if found.moved == "random" and _samples_in_eval_mode(run):
            return False  # The draws may be a policy's or a sampler's, and not dropout's.
        if not counts.eval:
            return rounds > 0  # No pass in eval mode can have made those scores.
        return is_scored


def _is_scored(found: ForwardOnlyPass, validations: list[Series]) -> bool:
    """Return whether a validation metric was logged between the start of a pass and its end."""
    start = found.start - _CLOCK_SLACK
    end = found.end or math.inf
    times = [series.times for series in validations if series.times is not None]
    return any(((each >= start) & (each <= end)).any() for each in times)


def _samples_in_eval_mode(run: Run) -> bool:
    return bool(reading.answered(run, EVAL_RANDOM, Randomness.DRAWS))


def _validations(run: Run) -> list[Series]:
    return [series for key in ("eval_loss", *_VALIDATION_NAMES) for series in run.all_series(key) if _is_score(series)]


def _is_score(series: Series) -> bool:
    return series.role == "eval_loss" or is_of_validation(series.name)
