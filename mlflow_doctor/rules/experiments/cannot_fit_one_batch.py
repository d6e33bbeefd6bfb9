"""The rule cannot-fit-one-batch."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity, worst
from mlflow_doctor.core.errors import Inconclusive, NotChecked
from mlflow_doctor.core.evidence.experiments import BatchFit, FitAttempt
from mlflow_doctor.core.evidence.updates import OptimizerSteps
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import counted, number

_USUAL_RATE = 1e-3
"""Plain SGD is slow to start at this rate, and still gets there."""
_FAR_LOWER = 30
"""A rate that is only a little under those that work would get there in a longer run."""
_POINTS = 5
"""The level of the script's own loss is the median of this many."""
_THROWN_UP = 1.5
"""A rate that is far too high throws the loss up to this many times its first value."""
_ALREADY_FITTED = 1e-3
"""A loss under this has nowhere to fall."""


@dataclass
class CannotFitOneBatch(Detector):
    """The model, loss and optimizer do not drive the loss down even on a single batch.

    One batch is replayed from the first weights for up to 100 steps, at the script's rate or the peak of its
    schedule. If the loss does not fall, rates from 1e-6 to 1 are tried, and those that work are named.

    Fires when only a lower rate works, when the loss hardly moves and only a far higher rate works, or when no rate
    works, even with Adam. That last is not applicable where the loss may have a floor, or the trained part is too
    small for the batch. None is, if the script's own steps have brought its loss down by a fifth.

    The replay clips as the script does, but has no schedule, and lacks whatever else the script does to its gradients.
    So a high rate is only info unless the script's own loss rose too. A low rate is quiet while it rises. It is only
    info if the script sets it by hand or the optimizer is not torch's, as either may raise it later.

    Bad:

        optimizer = torch.optim.Adam(model.parameters(), lr=1e-8)

    Mended:

        optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    """

    rule = "cannot-fit-one-batch"
    needs = ("experiments",)
    uses = (BatchFit, "loss")

    hardly: float = 0.005
    """A loss that falls by less than this share has hardly moved."""
    clearly: float = 0.1
    """One that falls by this share has been driven down, if slowly."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        fits = run.measurements(BatchFit)
        verdicts = []
        undecided = []
        for found in fits:
            try:
                verdicts.append(self._judge(run, found))
            except NotChecked as reason:
                undecided.append(reason)
        findings = worst(verdicts)
        cut_short = [each for each in undecided if isinstance(each, Inconclusive)]
        if cut_short and not any(each.is_alarm for each in findings):
            raise cut_short[0]
        if not verdicts:
            raise undecided[0]
        yield from findings

    def _judge(self, run: Run, found: BatchFit) -> Diagnosis | None:
        own, *others = found.attempts
        if own.has_fitted or _fall(own) >= self.clearly:
            return None
        if own.was_cut_short:
            raise Inconclusive("the time for experiments ran out; --budget gives more")
        if not math.isfinite(own.first_loss):
            raise NotChecked("the first loss is not finite")
        if self._script_learns(run):
            raise NotChecked(f"the loss {_course(own)}, but the script's own steps brought it down")

        tried = [*found.attempts, *found.with_adam]
        is_complete = bool(others) and not any(each.was_cut_short for each in tried)
        if is_complete and max(map(_fall, tried)) < self.clearly and not _floor(found):
            fix = "Look for an activation that keeps the output from the targets, or a detach on the way to the loss."
            return self._diagnose(Severity.CRITICAL, "The model cannot fit one batch at any learning rate", found, fix)

        working = sorted(each.rate for each in others if each.has_fitted)
        if not working or own.first_loss <= 0:
            raise NotChecked(f"the loss {_course(own)}, but {_floor(found) or 'it may only be slow'}")
        is_high = own.rate > working[-1]
        is_far_lower = own.rate < min(_USUAL_RATE, working[0] / _FAR_LOWER)
        is_rising = found.is_warming_up and any(each.rate_rising for each in _optimizers(run, found))
        is_low = _fall(own) < self.hardly and is_far_lower and not is_rising
        if not is_high and not is_low:
            return None  # It falls at a higher rate, and is only slow at its own.
        span = " to ".join(map(number, sorted({working[0], working[-1]})))
        problem = f"The model does not fit one batch at a learning rate of {number(own.rate)}, but does at {span}"
        fix = f"Try a rate of {number(working[(len(working) - 1) // 2])}."
        diagnosis = replace(self._diagnose(Severity.WARNING, problem, found, fix), location=_rate_line(run, found))
        doubt = _doubt_of_high_rate(run) if is_high else _doubt_of_low_rate(run, found)
        if doubt is None:
            return diagnosis
        return replace(diagnosis, severity=Severity.INFO, evidence=[*diagnosis.evidence, Evidence("the script", doubt)])

    def _script_learns(self, run: Run) -> bool:
        """Return whether the real loss fell, which overrules the replay. That may lack a part of the script's step."""
        loss = run.series("loss").finite()
        if len(run.measurements(BatchFit)) > 1 or len(loss) < 2 * _POINTS or loss.values[0] <= 0:
            return False
        start = min(float(loss.values[0]), loss.head(_POINTS).median())
        return loss.tail(_POINTS).median() < start * (1 - 2 * self.clearly)

    def _diagnose(self, severity: Severity, problem: str, found: BatchFit, fix: str) -> Diagnosis:
        own, *others = found.attempts
        fitted = sorted((each for each in others if each.has_fitted), key=lambda each: each.steps)
        best = next(iter(fitted), max(others, key=_fall))
        return self.diagnose(
            severity,
            problem,
            location=found.line,
            explanation="A model that cannot learn one batch by heart will not learn the dataset.",
            evidence=[
                Evidence(f"{found.optimizer} at {number(each.rate)}", f"the loss {_course(each)}")
                for each in (own, best)
            ],
            suggestions=[fix],
        )


def _doubt_of_high_rate(run: Run) -> str | None:
    """Return why the script may train well at a rate that is too high for the replay."""
    losses = run.series("loss").values
    if not all(map(math.isfinite, losses)):
        return None
    if any(loss - losses[0] > (_THROWN_UP - 1) * abs(losses[0]) for loss in losses):
        return None
    return "its own loss was not seen to shoot up, so a schedule or a change to the gradients may tame the rate"


def _doubt_of_low_rate(run: Run, found: BatchFit) -> str | None:
    """Return why the script may train well at a rate that is too low for the replay."""
    if found.is_warming_up:
        return "it sets the rate as it goes, and may raise it later"
    if not all(each.standard for each in _optimizers(run, found)):
        return "its optimizer is not torch's, and may have a warm-up inside"
    return None


def _optimizers(run: Run, found: BatchFit) -> list[OptimizerSteps]:
    return [each for each in run.evidence.all(OptimizerSteps) if each.name in found.optimizer.split(" and ")]


def _rate_line(run: Run, found: BatchFit) -> str:
    """Return the line that created the optimizer, or that of backward if there are several."""
    lines = {each.creation_line for each in _optimizers(run, found)}
    if len(lines) != 1:
        return found.line
    return lines.pop() or found.line


def _fall(attempt: FitAttempt) -> float:
    fall = (attempt.first_loss - attempt.last_loss) / (abs(attempt.first_loss) or 1)
    return fall if math.isfinite(fall) else -math.inf


def _course(attempt: FitAttempt) -> str:
    return f"went from {number(attempt.first_loss)} to {number(attempt.last_loss)} in {counted(attempt.steps, 'step')}"


def _floor(found: BatchFit) -> str | None:
    """Return why the loss may be unable to fall, even in a sound model."""
    if not found.is_plain_loss or found.attempts[0].first_loss < _ALREADY_FITTED:
        return "this loss may have a floor"
    if found.frozen_values or found.trained_values < 2 * found.targets:
        return "the trained part of the model may be too small for the batch"
    return None
