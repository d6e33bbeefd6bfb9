"""The rule missing-optimizer-step."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.loop import Fact, Loop, Optimizer, Tally
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import listed
from mlflow_doctor.rules.loop import reading


@dataclass
class MissingOptimizerStep(Detector):
    """Gradients are computed, but the optimizer does not step.

    Nothing is learned, though the loss still wobbles from batch to batch and the job looks alive.

    Fires when an optimizer holds parameters that get gradients and do not move, and a whole epoch or the run passes
    without its step. It fires sooner when a loss is being logged while the gradients are thrown away unused, or when
    a `GradScaler` skips every step. Long accumulation is quiet, as are saliency maps and updates written by hand.

    It also fires when a step does come, but most batches' gradients were zeroed before it: `step` is outside the loop
    over batches, or `zero_grad` is inside the accumulation. Adversarial training, SAM and PCGrad are quiet.

    Call `optimizer.step()` after `loss.backward()`.
    """

    rule = "missing-optimizer-step"
    needs = ("loop",)
    uses = ("loss",)
    explains = (*reading.POOR_LEARNING, "loss-collapse", "lr-anomaly", "scheduler-not-stepped", "invariant-violated")

    batches: int = 15
    """How many batches' gradients must be thrown away unused, before an epoch has passed."""
    skipped_steps: int = 20
    """How many steps in a row a GradScaler must skip. By then its scale has fallen below 1."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        loop = reading.observations(run)
        if not loop["optimizers"]:
            reading.skip(loop, "no torch optimizer holds the parameters that get gradients", "steps", "graph")
        for position, optimizer in enumerate(loop["optimizers"]):
            if optimizer["skipped"] >= self.skipped_steps:
                yield self._scaler_skips(optimizer)
            elif self._is_overdue(run, loop, optimizer):
                yield self._never_steps(loop, optimizer, str(position))
        for fact in (each for each in loop["facts"] if each["kind"] == "accumulated"):
            tally = fact["values"].get("zeroed")
            # A-GEM drops one batch's gradient in two, but for the steps on which it projects the other's.
            is_deliberate = tally and tally["high"] == 2 and (tally["streak"] < 8 or "kept" in fact["values"])
            if tally and tally["streak"] >= (2 if tally["low"] >= self.batches else 4) and not is_deliberate:
                yield self._wastes_batches(fact, tally)

    def _is_overdue(self, run: Run, loop: Loop, optimizer: Optimizer) -> bool:
        waiting = optimizer["waiting"]
        if waiting is None or waiting["weights_moved"]:
            return False
        times = run.series("loss").times
        logged = len(run.series("loss")) if times is None else int((times > waiting["since"]).sum())
        if not waiting["training"] and not logged:
            return False
        is_wasted = waiting["discarded"] >= self.batches - 2
        if optimizer["steps"]:  # it may have handed over to another, or a pass for Fisher information may follow
            return optimizer["last_step"] >= loop["steps"] - 1 and is_wasted and logged >= 3 and waiting["training"]
        if reading.ended_normally(run) or (waiting["epochs"] and waiting["discarded"]):
            return True
        return is_wasted and logged >= 2 and not loop["steps"]

    def _never_steps(self, loop: Loop, optimizer: Optimizer, subject: str) -> Diagnosis:
        waiting = optimizer["waiting"]
        assert waiting is not None
        name, has_stepped = optimizer["name"], optimizer["steps"] > 0
        seen = f"no step in {waiting['backwards']:,} or more backward passes, and the weights have not changed"
        return self.diagnose(
            Severity.CRITICAL,
            f"The {name} optimizer {'has stopped stepping' if has_stepped else 'never steps'}",
            explanation=f"Backward computes gradients for {listed(waiting['names'])}, but nothing applies them.",
            confidence=0.95,
            step=optimizer["last_step"] + 1 if has_stepped else 0,
            subject=subject,
            evidence=[Evidence(name, seen), *reading.located(waiting["location"], "backward is called here")],
            suggestions=[
                "Call optimizer.step() after loss.backward(), for every optimizer.",
                "If the step is under a condition, as for accumulation, check that the condition is ever true.",
            ],
        )

    def _wastes_batches(self, fact: Fact, tally: Tally) -> Diagnosis:
        seen = (
            f"zeroed unused for {tally['detail']} of a step, on {tally['count']} of {reading.total(fact)} sampled steps"
        )
        return self.diagnose(
            Severity.WARNING,
            "Most batches' gradients are zeroed before an optimizer step uses them",
            explanation="Each step applies only the gradient of the batches since the last zero_grad.",
            confidence=0.9,
            step=reading.onset(tally),
            subject=f"wasted {fact['subject']}",
            evidence=[Evidence("gradients", seen), *reading.located(tally.get("location"), "backward is called here")],
            suggestions=[
                "To step on each batch, move optimizer.step() into the loop over batches.",
                "To accumulate, call optimizer.zero_grad() only right after optimizer.step().",
            ],
        )

    def _scaler_skips(self, optimizer: Optimizer) -> Diagnosis:
        seen = f"the last {optimizer['skipped']:,} steps were skipped"
        return self.diagnose(
            Severity.CRITICAL,
            "The GradScaler skips every optimizer step",
            explanation="The gradients are not finite even with the loss scale turned down, so no step is applied.",
            confidence=0.95,
            step=optimizer["last_step"] + bool(optimizer["steps"]),
            subject="scaler",
            evidence=[Evidence("GradScaler", seen), *reading.located(optimizer["location"], "the step is called here")],
            suggestions=["Train in bf16 or fp32: activations that overflow fp16 cannot be mended by loss scaling."],
        )
