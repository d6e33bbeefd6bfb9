"""The rule evaluating-in-train-mode."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.loop import Interlude, Loop
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.series import Series
from mlflow_doctor.core.text import counted, listed
from mlflow_doctor.rules.loop import reading

_VALIDATION_NAMES = ("val*", "eval*", "test*", "*/val*", "*_val", "*/test*")
_CLOCK_SLACK = 0.001  # MLflow keeps whole milliseconds


@dataclass
class EvaluatingInTrainMode(Detector):
    """Validation runs with the model still in training mode.

    Dropout makes the scores noisy and too low, and BatchNorm takes its statistics from the validation data, which
    leaks that data into the saved model.

    Fires when the model makes forward passes in training mode that no backward follows, and a validation metric is
    logged right after them or they read another DataLoader. Quiet for the passes that belong to a training step, such
    as a momentum teacher's or a generator's, for `update_bn`, and when anything is put in eval mode for the occasion
    and no BatchNorm reads held-out data. It also fires for an `F.dropout` that is not told the mode.

    Call `model.eval()` before validating, and `model.train()` afterwards.
    """

    rule = "evaluating-in-train-mode"
    needs = ("loop",)
    uses = ("eval_loss", *_VALIDATION_NAMES)
    explains = ("overfitting", "worse-than-reference", "invariant-violated")

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        loop = reading.observations(run)
        validations = run.derive(_validations)
        if "evaluation" in loop["blind"] or not (loop["interludes"] or validations):
            reading.skip(loop, "no evaluation was observed", "evaluation")
        yield from self._dropout_that_ignores_the_mode(loop)
        suspects = [each for each in loop["interludes"] if each["mode"] == "train"]
        guilty = [each for each in suspects if self._is_validation(run, loop, each)]
        if not guilty:
            return
        first = guilty[0]
        sign = "updated BatchNorm's running statistics" if first["moved"] == "statistics" else "drew dropout masks"
        yield self.diagnose(
            Severity.WARNING,
            f"{first['model']} is evaluated in training mode",
            explanation=f"Forward passes that no backward followed {sign}. Scores from them are not the model's own.",
            confidence=0.85,
            step=first["step"],
            count=len(guilty),
            evidence=[
                Evidence(listed(first["names"]), f"in training mode during {counted(len(guilty), 'evaluation')}"),
                *reading.located(first["location"], "it was noticed here"),
            ],
            suggestions=["Call model.eval() before validating, and model.train() afterwards."],
        )

    def _dropout_that_ignores_the_mode(self, loop: Loop) -> Iterator[Diagnosis]:
        for fact in (each for each in loop["facts"] if each["kind"] == "eval_dropout"):
            tally = fact["values"]["on"]
            yield self.diagnose(
                Severity.WARNING,
                f"{fact['subject']} goes on dropping out in eval mode",
                explanation="Its forward calls F.dropout without `training`, which is then True whatever the mode.",
                confidence=0.9,
                step=tally["first"],
                subject="dropout",
                evidence=[
                    Evidence(reading.names(tally), "random numbers were drawn in eval mode"),
                    *reading.located(tally.get("location"), "it was noticed here"),
                ],
                suggestions=["Pass training=self.training to F.dropout, or training=True if this is meant."],
            )

    def _is_validation(self, run: Run, loop: Loop, interlude: Interlude) -> bool:
        counts, validations = loop["interlude_counts"], run.derive(_validations)
        rounds = max(map(len, validations), default=0)
        if counts["train"] > loop["steps"] / 4 and counts["train"] > 2 * rounds + 1:
            return False  # they come with training steps, far more often than any validation
        start, end = interlude["start"] - _CLOCK_SLACK, interlude["end"] or math.inf
        times = [series.times for series in validations if series.times is not None]
        is_scored = any(((each >= start) & (each <= end)).any() for each in times)
        if interlude["end"] is None and not (run.finished or is_scored):
            return False  # the validation may be yet to come, after BatchNorm has been recalibrated
        # One early pass may be the first of a pool that is pseudo-labelled on every step.
        is_settled = run.finished or loop["steps"] >= 4
        is_adversarial = len(loop["optimizers"]) > 1  # as pix2pix is, whose previews are meant to have dropout
        if interlude["other_loader"] and (rounds or (is_settled and not counts.get("eval") and not is_adversarial)):
            return True
        if interlude["moved"] == "random" and _samples_in_eval_mode(loop):
            return False  # the draws may be a policy's or a sampler's, and not dropout's
        if not counts.get("eval"):
            return rounds > 0  # whenever those scores were logged, no pass in eval mode can have made them
        return is_scored


def _samples_in_eval_mode(loop: Loop) -> bool:
    return any(fact["kind"] == "eval_random" and "draws" in fact["values"] for fact in loop["facts"])


def _validations(run: Run) -> list[Series]:
    return [series for key in ("eval_loss", *_VALIDATION_NAMES) for series in run.all_series(key) if _is_score(series)]


def _is_score(series: Series) -> bool:
    return series.role == "eval_loss" or not series.name.lower().rpartition("/")[2].startswith("value")
