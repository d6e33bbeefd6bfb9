"""The rule parameters-not-updated."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.evidence.questions import (
    EMPTY_STEP,
    LABELS,
    OPTIMIZER_HOLDS,
    Labels,
    detail,
)
from mlflow_doctor.core.evidence.updates import OptimizerSteps, ParameterGroup, Update
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import number
from mlflow_doctor.rules.loop import reading

_NEARLY_ALL = 0.9
"""Dropping some gradients before the step is a known method."""
_LAST_STRETCH = 0.75
"""A schedule may end on 0, but not before this share of the run."""
_SAMPLED_SHARE = 0.1
"""The share of the steps that must have been sampled, to say that something held for the whole run."""
_LEAST_PUSH = 1e-5
"""A rate times a gradient norm under this may be lost to rounding in float32."""
_LARGE_PART = 1 / 4
"""A spare head that runs is smaller than this share of the model."""
_MOSTLY_MOVING = 0.5
"""A group learns as it should when more than this share of its values has changed."""
_HANDOVER_STEPS = 2
"""One stage follows another if it begins within this many steps of the other's end."""


@dataclass
class ParametersNotUpdated(Detector):
    """Parameters that the optimizer holds, and that should be learning, stay as they are.

    Part of the model keeps its initial weights while the rest compensates, so the curves look only a little worse.

    Fires when backward is never called, or every parameter is frozen; when gradients are erased between backward and
    step, or are 0 for a whole run; when a module that runs, or half of the model, gets no gradient; when nearly all
    updates are lost, as to bf16 rounding; or when the learning rate is 0 for good. Frozen parameters are quiet, as are
    unused heads, idle experts, warm-up, and a few bf16 weights that never move. It is only info for a part that runs
    under `no_grad`, or whose rate is 0 from the start, while the rest learns. Both are ways to freeze it.

    The diagnosis says which of these it is. Freeze with `requires_grad_(False)` what is meant to stay fixed.

    A small head whose loss is added as a plain number is only info. In a compiled model, a part that is cut off from
    the loss is a warning only if it is half of the parameters.

    Bad:

        fake = generator(noise).detach()
        F.softplus(-discriminator(fake)).mean().backward()
        generator_optimizer.step()

    Mended:

        fake = generator(noise)
        F.softplus(-discriminator(fake)).mean().backward()
        generator_optimizer.step()
    """

    rule = "parameters-not-updated"
    needs = ("loop",)
    uses = ("loss",)
    explains = (*reading.POOR_LEARNING, "gradient-vanishing", "lr-anomaly", "invariant-violated")

    steps: int = 8
    """How many sampled steps in a row must leave a parameter as it was."""
    large_share: float = 0.5
    """A part that gets no gradient is reported from this share of the parameters, even if it was not seen to run."""
    moving_share: float = 0.05
    """Updates count as lost when less than this share of the weights that have a gradient has ever changed."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        loop = run.evidence[LoopCounts]
        if not loop.backwards:
            yield from self._no_backward(run)
            return
        found = self._nothing_trainable(run)
        if found:
            yield found
            return
        everything = reading.trained_groups(run, self.steps)

        def judge(position: int, optimizer: OptimizerSteps) -> Diagnosis | None:
            held = [group for group in everything if group.optimizer == optimizer.number]
            if not held or optimizer.steps < self.steps:
                return None
            found = (
                self._erased(optimizer, held)
                or self._zero_rate(run, loop, optimizer, held)
                or self._all_zero(run, loop, optimizer, held)
                or self._lost(run, optimizer, held)
                or self._cut_off(run, optimizer, held, everything)
            )
            return found and replace(found, subject=f"{found.subject} {position}")

        yield from reading.judge_each(run.evidence.all(OptimizerSteps), judge)

    def _no_backward(self, run: Run) -> Iterator[Diagnosis]:
        """Yield the finding for an optimizer that steps with no backward pass.

        Steps alone are also taken to plot a schedule, or to wind it forward, but then no loss is logged.
        """
        empty = reading.asked(run, EMPTY_STEP)
        found = next(reading.persistent(empty, "never called", self.steps), None)
        fewest_losses = 1 if run.finished else 2
        if found is None or len(run.series("loss")) < fewest_losses:
            reading.skip(run, "no backward pass was observed")
        _, tally = found
        yield self.diagnose(
            Severity.CRITICAL,
            "The optimizer steps, but backward is never called",
            explanation="No parameter has a gradient, so no step changes anything.",
            confidence=0.95,
            step=0,
            subject="backward",
            location=tally.location,
            evidence=[Evidence("gradients", f"all None on each of the first {tally.count} steps")],
            suggestions=[
                "Call loss.backward() before optimizer.step(). In Lightning, return the loss from training_step."
            ],
        )

    def _nothing_trainable(self, run: Run) -> Diagnosis | None:
        empty = reading.answered(run, OPTIMIZER_HOLDS, "nothing trainable")
        if not empty or empty[0].count < self.steps or reading.answered(run, OPTIMIZER_HOLDS, "trainable"):
            return None
        optimizers = run.evidence.all(OptimizerSteps)
        return self.diagnose(
            Severity.CRITICAL,
            "No parameter is trainable: all that the optimizer could update is frozen",
            explanation="None has requires_grad, so the steps change nothing.",
            confidence=0.97,
            step=0,
            subject="frozen",
            location=next((each.settings_line for each in optimizers), empty[0].location),
            evidence=[
                Evidence("optimizer", f"holds {detail(OPTIMIZER_HOLDS, empty[0])}, and none requires a gradient")
            ],
            suggestions=[
                "Call requires_grad_(True) on what is to learn, before the optimizer is created.",
                "With PEFT, call prepare_model_for_kbit_training before get_peft_model, and load a saved adapter with "
                "is_trainable=True.",
            ],
        )

    def _lasting(self, groups: list[ParameterGroup], state: Update) -> list[ParameterGroup]:
        return [group for group in groups if group.state == state and group.streak >= self.steps]

    def _erased(self, optimizer: OptimizerSteps, held: list[ParameterGroup]) -> Diagnosis | None:
        erased = self._lasting(held, Update.ERASED)
        given = [group for group in held if group.state is not Update.NO_GRADIENT]
        if not erased or reading.size(erased) < _NEARLY_ALL * reading.size(given):
            return None
        return self._report(
            Severity.CRITICAL,
            "Gradients are cleared between backward and the optimizer step",
            subject="erased",
            explanation="Backward gives them gradients, which are gone when the step is taken.",
            suggestions=["Move zero_grad() before loss.backward(), or after optimizer.step()."],
            optimizer=optimizer,
            affected=erased,
            held=held,
        )

    def _zero_rate(
        self, run: Run, loop: LoopCounts, optimizer: OptimizerSteps, held: list[ParameterGroup]
    ) -> Diagnosis | None:
        idle = self._lasting(held, Update.ZERO_RATE)
        if reading.ended_normally(run):
            idle = [each for each in idle if not each.ever_updated or each.since < _LAST_STRETCH * loop.steps]
        elif optimizer.schedulers or optimizer.peak_rate:  # It may be a warm-up, or a first stage.
            return None
        if not idle:
            return None
        severity = Severity.CRITICAL
        if optimizer.peak_rate:
            severity = Severity.WARNING
        others_learn = any(group.state is Update.UPDATED for group in held)
        if others_learn and not any(group.ever_updated for group in idle):  # That is a way to freeze a part.
            severity = Severity.INFO
        found = self._report(
            severity,
            f"The learning rate of {reading.group_names(idle)} is 0",
            subject="rate",
            explanation="They get gradients, which a rate of 0 turns into no change.",
            suggestions=["Give their parameter group a rate above 0.", "Or check the scheduler's number of steps."],
            optimizer=optimizer,
            affected=idle,
            held=held,
        )
        return replace(found, location=optimizer.settings_line)

    def _all_zero(
        self, run: Run, loop: LoopCounts, optimizer: OptimizerSteps, held: list[ParameterGroup]
    ) -> Diagnosis | None:
        """Return the finding for gradients that were 0 throughout a run that has ended.

        It waits for the end, since a sparse reward or a satisfied margin gives no gradient for a while.
        """
        zero = self._lasting(held, Update.ZERO_GRADIENT)
        if zero != held or any(each.since or each.ever_updated for each in zero):
            return None
        is_explained = reading.answered(run, LABELS, Labels.ALL_IGNORED)
        if is_explained or not reading.ended_normally(run):
            return None
        severity = Severity.INFO
        if loop.sampled_steps >= _SAMPLED_SHARE * loop.steps:
            severity = Severity.WARNING
        fix = "Look for a loss weight, a mask or a clipping limit of 0, and for a loss of round() or argmax()."
        return self._report(
            severity,
            "Every gradient is exactly 0",
            subject="zero",
            explanation="That held on every sampled step, from the first to the last.",
            suggestions=[fix],
            optimizer=optimizer,
            affected=zero,
            held=held,
        )

    def _lost(self, run: Run, optimizer: OptimizerSteps, held: list[ParameterGroup]) -> Diagnosis | None:
        """Return the finding for weights that have gradients and a rate, and hardly ever change."""
        pushed = [group for group in held if group.moving_share is not None]
        if not pushed or optimizer.rate_rising or optimizer.name == "LBFGS":  # It stops once it has converged.
            return None
        moving = sum(group.size * (group.moving_share or 0) for group in pushed) / reading.size(pushed)
        if moving >= self.moving_share:
            return self._halted(optimizer, held)
        if not optimizer.standard and (not run.finished or any(group.ever_updated for group in pushed)):
            raise NotChecked(f"{optimizer.name} is not one of torch's optimizers, and may not update on each step")
        dtype = max(pushed, key=lambda group: group.size).dtype
        rate = number(optimizer.peak_rate)
        why = f"They have gradients and the rate is {rate}, yet only {moving:.1%} of their values have ever changed."
        if dtype in ("bfloat16", "float16"):
            problem = f"Updates are too small for {dtype} weights, and are rounded away"
            fixes = [
                "Keep the weights in float32, and get the speed from torch.autocast.",
                "Or raise the learning rate.",
            ]
        elif any((group.moving_share or 0) > _MOSTLY_MOVING for group in pushed):
            problem = "The gradients of most layers are too small to change their weights"
            fixes = ["Look for saturated activations and a poor initialisation, or use Adam, which rescales gradients."]
        else:
            problem = "The optimizer steps, but the weights do not change"
            fixes = ["Raise the learning rate if it is tiny, and try the step uncompiled and unfused."]
        severity = Severity.CRITICAL
        if not optimizer.standard and not all(group.was_read_at_end for group in pushed):
            severity = Severity.INFO  # It may update only now and then, and have done so since the last sample.
        found = self._report(
            severity,
            problem,
            subject="lost",
            explanation=why,
            suggestions=fixes,
            optimizer=optimizer,
            affected=pushed,
            held=held,
        )
        return replace(found, step=0, location=optimizer.settings_line)

    def _halted(self, optimizer: OptimizerSteps, held: list[ParameterGroup]) -> Diagnosis | None:
        """Return the finding for updates that have stopped, if neither a decayed rate nor convergence is why."""
        stuck = [group for group in self._lasting(held, Update.UNMOVED) if group.dtype in ("float32", "float64")]
        push = optimizer.rate * max((group.gradient_norm for group in stuck), default=0)
        if not optimizer.standard or push < _LEAST_PUSH or any(group.state is Update.UPDATED for group in held):
            return None
        return self._report(
            Severity.CRITICAL,
            "The optimizer steps, but the weights no longer change",
            subject="lost",
            explanation="They still have gradients and a rate.",
            suggestions=["Check what changed at that step: a recompiled step, or optimizer state that was loaded."],
            optimizer=optimizer,
            affected=stuck,
            held=held,
        )

    def _cut_off(
        self, run: Run, optimizer: OptimizerSteps, held: list[ParameterGroup], everything: list[ParameterGroup]
    ) -> Diagnosis | None:
        """Return the finding for parameters that no gradient reaches. It is info if they may be spare."""
        has_learned = any(group.ever_updated for group in held)
        if not has_learned and any(group.state is Update.NO_OPTIMIZER for group in everything):
            return None  # The optimizer holds another model's parameters, as parameters-not-in-optimizer says.
        idle = [group for group in self._lasting(held, Update.NO_GRADIENT) if group.model and group.training]
        if not idle:
            return None
        own = [group for group in idle if not group.is_copy]
        if idle == held and not has_learned:
            # A model that never runs while another learns belongs to a mode of the script that is not in use.
            is_unused = not any(group.ran for group in idle) and any(group.ever_updated for group in everything)
            cut = [] if is_unused else idle
        elif own:
            cut = self._meant_to_learn(own, held)
        else:
            return None
        if _was_handed_over(idle, held):
            cut = [group for group in cut if not group.ever_updated]

        is_frozen_by_no_grad = has_learned and all(group.ran_without_gradients for group in cut)
        if not cut or is_frozen_by_no_grad:
            severity = Severity.INFO
        elif all(group.state is Update.NO_GRADIENT and not group.ever_updated for group in everything):
            severity = Severity.CRITICAL
        else:
            severity = Severity.WARNING
        affected = cut or idle
        why = "They are in the optimizer, but the loss does not depend on them."
        if any(group.ran for group in affected):
            why += " Their module does run, so its output is detached or unused."
        fixes = [
            "Between that module and backward, look for .detach(), .item(), .data, torch.tensor() or torch.no_grad().",
            "If they are meant to stay fixed, set requires_grad_(False) on them.",
        ]
        return self._report(
            severity,
            f"No gradient reaches {reading.group_names(affected)}",
            subject="cut off",
            explanation=why,
            suggestions=fixes,
            optimizer=optimizer,
            affected=affected,
            held=held,
        )

    def _meant_to_learn(self, idle: list[ParameterGroup], held: list[ParameterGroup]) -> list[ParameterGroup]:
        """Return those of the groups without a gradient that cannot be spare parts."""
        ran = [group for group in idle if group.ran]
        # A spare head may well run. What lies before the layers that learn, or inside their stack, was to feed them.
        is_large = reading.size(ran) >= _LARGE_PART * reading.size(held)
        cut = [group for group in ran if is_large or group.place in ("before", "apart") or group.inside_stack]
        if cut:
            return cut
        unexplained = [group for group in idle if not group.has_peer or group.place == "before"]
        if reading.size(unexplained) >= self.large_share * reading.size(held):
            return unexplained
        return []

    def _report(
        self,
        severity: Severity,
        problem: str,
        *,
        subject: str,
        explanation: str,
        suggestions: list[str],
        optimizer: OptimizerSteps,
        affected: list[ParameterGroup],
        held: list[ParameterGroup],
    ) -> Diagnosis:
        seen = f"{reading.share(affected, held)} of {optimizer.name} are affected"
        return self.diagnose(
            severity,
            problem,
            explanation=explanation,
            confidence=0.9,
            step=min(group.since for group in affected),
            subject=subject,
            location=optimizer.location,
            evidence=[Evidence(reading.group_names(affected), seen)],
            suggestions=suggestions,
        )


def _was_handed_over(idle: list[ParameterGroup], held: list[ParameterGroup]) -> bool:
    """Return whether one part began to learn just as another stopped, which is training in stages."""
    starts = {group.since for group in held if group.state is Update.UPDATED and group.since}
    stops = {group.since for group in idle if group.ever_updated}
    return any(abs(stop - start) <= _HANDOVER_STEPS for stop in stops for start in starts)
