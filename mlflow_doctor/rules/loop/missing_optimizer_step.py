"""The rule missing-optimizer-step."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from mlflow_doctor.analysis.curves.measuring import may_be_for_statistics
from mlflow_doctor.analysis.curves.setup import was_stopped
from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import Inconclusive
from mlflow_doctor.core.evidence.facts import Fact, Tally
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.evidence.questions import (
    ACCUMULATION,
    Accumulation,
    detail,
)
from mlflow_doctor.core.evidence.updates import OptimizerSteps, PendingGradients, UnreadGradients
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.series import Series
from mlflow_doctor.core.text import listed
from mlflow_doctor.rules.loop import reading

_LONG_STEPS = 2
"""This many steps in a row must waste their batches, where a step has many of them."""
_SHORT_STEPS = 4
"""Steps with fewer batches must do so this many times, since it is likelier to be meant."""
_STEPS_OF_TWO_BATCHES = 8
"""Steps with only two batches must do so this many times."""
_LOGGED = 2
"""Losses that are logged meanwhile show that this is training, and not a pass for saliency or for statistics."""


@dataclass
class MissingOptimizerStep(Detector):
    """Gradients are computed, but the optimizer does not step.

    Nothing is learned, though the loss still wobbles from batch to batch and the job looks alive.

    Fires when an optimizer holds parameters that get gradients and do not move, and a whole epoch or the run passes
    without its step. It fires sooner when a loss is being logged while the gradients are thrown away unused, or when
    a `GradScaler` skips every step. Long accumulation is quiet, as are saliency maps and updates written by hand.
    Before the first step it is only info for one pass over the data, which may be made to measure something, unless a
    scheduler steps or validation recurs meanwhile, or it calls the optimizer's own `zero_grad` and logs its loss for
    500 batches. `check` sees whether anything reads the gradients, and does not call a script healthy that it had to
    stop in such a pass. One pass after training, in a loop of its own, is info too.

    It also fires when a step does come, but most batches' gradients were zeroed before it: `step` is outside the loop
    over batches, or `zero_grad` is inside the accumulation. Adversarial training, SAM and PCGrad are quiet.

    Call `optimizer.step()` after `loss.backward()`.

    Batches that are zeroed unused are noticed only if they come from a DataLoader.

    Bad:

        optimizer.zero_grad()
        loss.backward()

    Mended:

        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    """

    rule = "missing-optimizer-step"
    needs = ("loop",)
    uses = ("loss", "eval_loss", "eval_score")
    explains = (*reading.POOR_LEARNING, "loss-collapse", "lr-anomaly", "scheduler-not-stepped", "invariant-violated")

    batches: int = 15
    """How many batches' gradients must be thrown away unused, before an epoch has passed."""
    skipped_steps: int = 20
    """How many steps in a row a GradScaler must skip. By then its scale has fallen below 1."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        loop = run.evidence[LoopCounts]
        optimizers = run.evidence.all(OptimizerSteps)
        if not optimizers:
            otherwise = "no torch optimizer holds the parameters that get gradients"
            reading.skip(run, otherwise, OptimizerSteps.kind, "steps", "graph")
        pending = {each.optimizer: each for each in run.evidence.all(PendingGradients)}

        def judge(position: int, optimizer: OptimizerSteps) -> Diagnosis | None:
            waiting = pending.get(optimizer.number)
            if optimizer.skipped >= self.skipped_steps:
                return self._scaler_skips(optimizer)
            if waiting and not waiting.weights_moved and not loop.steps and was_stopped(run):
                return self._stopped_before_a_step(run, loop, optimizer, waiting, subject=str(position))
            if not waiting or not self._is_overdue(run, loop, optimizer, waiting):
                return None
            found = self._never_steps(optimizer, waiting, subject=str(position))
            if _may_come_before_training(run, loop, optimizer, waiting):
                problem = f"The {optimizer.name} optimizer has not stepped yet"
                return replace(found, severity=Severity.INFO, problem=problem, confidence=0.5)
            if waiting.is_another_loop and may_be_for_statistics(waiting):
                problem = f"A later pass computes gradients, with no step of the {optimizer.name} optimizer"
                return replace(found, severity=Severity.INFO, problem=problem, confidence=0.5)
            return found

        yield from reading.judge_each(optimizers, judge)
        for fact in reading.asked(run, ACCUMULATION):
            tally = fact.answers.get(Accumulation.ZEROED)
            if tally and self._is_waste(fact, tally):
                yield self._wastes_batches(fact, tally)

    def _stopped_before_a_step(
        self, run: Run, loop: LoopCounts, optimizer: OptimizerSteps, waiting: PendingGradients, subject: str
    ) -> Diagnosis:
        """Return the finding for a run that we ended before any step. If it may be healthy, it is still unchecked."""
        is_unread = UnreadGradients in run.evidence and waiting.training
        is_overdue = self._is_overdue(run, loop, optimizer, waiting)
        if is_unread or (is_overdue and not _may_come_before_training(run, loop, optimizer, waiting)):
            return self._never_steps(optimizer, waiting, subject)
        batches = f"{waiting.backwards:,} batches at {waiting.location}"
        raise Inconclusive(f"the {optimizer.name} optimizer has not stepped yet, after {batches}")

    def _is_waste(self, fact: Fact, tally: Tally) -> bool:
        """Return whether so many steps have had their batches zeroed unused that it cannot be meant."""
        if tally.high == 2:  # A-GEM drops one batch's gradient in two, but for the steps on which it projects.
            return tally.streak >= _STEPS_OF_TWO_BATCHES and Accumulation.KEPT not in fact.answers
        if (tally.low or 0) >= self.batches:
            return tally.streak >= _LONG_STEPS
        return tally.streak >= _SHORT_STEPS

    def _is_overdue(self, run: Run, loop: LoopCounts, optimizer: OptimizerSteps, waiting: PendingGradients) -> bool:
        """Return whether the optimizer should have applied the waiting gradients by now."""
        if waiting.weights_moved:
            return False
        logged = _logged_since(run.series("loss"), waiting.since)
        # In eval mode this may be a pass for statistics before training, even if it logs its loss.
        if not waiting.training and not (logged and reading.ended_normally(run)):
            return False
        is_wasted = waiting.discarded >= self.batches - 2
        if optimizer.steps:  # It may have handed over to another, or a pass for Fisher information may follow.
            stepped_last = optimizer.last_step >= loop.steps - 1
            return stepped_last and is_wasted and logged > _LOGGED and waiting.training
        if reading.ended_normally(run) or (waiting.epochs and waiting.discarded):
            return True
        return is_wasted and logged >= _LOGGED and not loop.steps

    def _never_steps(self, optimizer: OptimizerSteps, waiting: PendingGradients, subject: str) -> Diagnosis:
        name = optimizer.name
        if optimizer.steps > 0:
            problem = f"The {name} optimizer has stopped stepping"
            step = optimizer.last_step + 1
        else:
            problem = f"The {name} optimizer never steps"
            step = 0
        seen = f"no step in {waiting.backwards:,} or more backward passes, and the weights have not changed"
        return self.diagnose(
            Severity.CRITICAL,
            problem,
            explanation="Backward computes gradients, but nothing applies them.",
            confidence=0.95,
            step=step,
            subject=subject,
            location=waiting.location,
            evidence=[Evidence(listed(waiting.names) or name, seen)],
            suggestions=[
                "Call optimizer.step() after loss.backward(), for every optimizer.",
                "If the step is under a condition, as for accumulation, check that the condition is ever true.",
            ],
        )

    def _wastes_batches(self, fact: Fact, tally: Tally) -> Diagnosis:
        batches = detail(ACCUMULATION, tally)
        seen = f"zeroed unused for {batches} of a step, on {tally.count} of {fact.total} sampled steps"
        return self.diagnose(
            Severity.WARNING,
            "Most batches' gradients are zeroed before an optimizer step uses them",
            explanation="Each step applies only the gradient of the batches since the last zero_grad.",
            confidence=0.9,
            step=reading.onset(tally),
            subject=f"wasted {fact.subject}",
            location=tally.location,
            evidence=[Evidence("gradients", seen)],
            suggestions=[
                "To step on each batch, move optimizer.step() into the loop over batches.",
                "To accumulate, call optimizer.zero_grad() only right after optimizer.step().",
            ],
        )

    def _scaler_skips(self, optimizer: OptimizerSteps) -> Diagnosis:
        seen = f"the last {optimizer.skipped:,} steps were skipped"
        step = optimizer.last_step
        if optimizer.steps:
            step += 1
        return self.diagnose(
            Severity.CRITICAL,
            "The GradScaler skips every optimizer step",
            explanation="The gradients are not finite even with the loss scale turned down, so no step is applied.",
            confidence=0.95,
            step=step,
            subject="scaler",
            location=optimizer.location,
            evidence=[Evidence("GradScaler", seen)],
            suggestions=["Train in bf16 or fp32: activations that overflow fp16 cannot be mended by loss scaling."],
        )


def _may_come_before_training(run: Run, loop: LoopCounts, optimizer: OptimizerSteps, waiting: PendingGradients) -> bool:
    """Return whether these may be the gradients of one pass that measures the model, with training still to come."""
    if loop.steps or waiting.began_another_epoch or reading.ended_normally(run):
        return False
    if _logged_since(run.series("loss"), waiting.since) < _LOGGED:
        return True
    evaluations = _logged_since(run.series("eval_loss") or run.series("eval_score"), waiting.since)
    if evaluations >= _LOGGED or any(scheduler.steps for scheduler in optimizer.schedulers):
        return False
    return may_be_for_statistics(waiting)


def _logged_since(series: Series, time: float) -> int:
    """Return how many points were logged after this time. Without timestamps, all of them count."""
    if series.times is None:
        return len(series)
    return int((series.times > time).sum())
