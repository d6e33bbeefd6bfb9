"""The rule parameters-not-in-optimizer."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.questions import (
    NEW_WEIGHTS,
    NewWeights,
    detail,
)
from mlflow_doctor.core.evidence.updates import OptimizerSteps, ParameterGroup, Update
from mlflow_doctor.core.run import Run
from mlflow_doctor.rules.loop import reading

_MUCH_LARGER = 20
"""A part this many times the size of what learns is a pretrained model around a small adapter."""


@dataclass
class ParametersNotInOptimizer(Detector):
    """Parameters get gradients, but no optimizer holds them.

    An optimizer keeps the tensors that it was given. A layer that is added or replaced afterwards, or a copy of the
    model, is never trained; nor is one kept in a plain list, which `model.parameters()` does not see, or one that is
    built inside `forward`.

    Fires when such parameters get gradients and never move. It is only info when they are a large part that feeds the
    trained one, since training just the head without freezing the rest is wasteful rather than wrong, unless they
    were unfrozen during the run. Quiet for a teacher, a network in eval mode, and weights that move by other means.

    Create the optimizer last, from the model that is trained.

    Bad:

        optimizer = torch.optim.Adam(model.parameters())
        model.fc = nn.Linear(512, classes)

    Mended:

        model.fc = nn.Linear(512, classes)
        optimizer = torch.optim.Adam(model.parameters())
    """

    rule = "parameters-not-in-optimizer"
    needs = ("loop",)
    explains = (*reading.POOR_LEARNING, "parameters-not-updated", "missing-zero-grad", "invariant-violated")

    steps: int = 6
    """How many sampled steps in a row must leave the parameters out."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        groups = reading.trained_groups(run, self.steps)
        yield from self._layers_made_anew(run)
        missed = [group for group in groups if group.state is Update.NO_OPTIMIZER and group.streak >= self.steps]
        if not missed:
            return
        # Tensors of no model that have gradients: an image being optimised, or the flat partitions of DeepSpeed.
        is_foreign = any(not each.model and each.optimizer is not None and each.gradient_norm for each in groups)
        if is_foreign and not any(group.model and group.optimizer is not None for group in groups):
            raise NotChecked("the optimizer trains tensors that belong to no module")
        stale = [
            each for each in groups if each.state is Update.NO_GRADIENT and (not each.model or _is_idle(each, groups))
        ]
        if not stale:
            missed = [
                each
                for each in missed
                if each.training and not (each.place == "apart" and each.has_peer and _is_copy(each, groups))
            ]
        if not missed:
            return
        upstream = [group for group in missed if group.place == "before"]
        learning = reading.size([group for group in groups if group.ever_updated])
        is_probing = (upstream == missed and reading.size(missed) >= learning) or reading.size(
            missed
        ) >= _MUCH_LARGER * learning
        is_meant = is_probing and not stale and not any(group.was_frozen for group in missed)
        severity = Severity.CRITICAL if not learning else Severity.INFO if is_meant else Severity.WARNING
        yield self._report(severity, run, missed, stale, groups)

    def _layers_made_anew(self, run: Run) -> Iterator[Diagnosis]:
        fresh = reading.asked(run, NEW_WEIGHTS)
        for _, tally in reading.persistent(fresh, NewWeights.RANDOM, self.steps):
            yield self.diagnose(
                Severity.WARNING,
                "A layer is built anew for every step, so no optimizer holds it",
                explanation="Its weights are random each time, and what backward computes for them is thrown away.",
                confidence=0.9,
                step=reading.onset(tally) - 1,
                subject="fresh",
                evidence=[
                    Evidence(f"a weight of shape {detail(NEW_WEIGHTS, tally)}", f"new on {tally.count} sampled steps"),
                    *reading.located(tally.location, "backward is called here"),
                ],
                suggestions=["Create the layer in __init__, not in forward. nn.LazyLinear finds its own input size."],
            )

    def _report(
        self,
        severity: Severity,
        run: Run,
        missed: list[ParameterGroup],
        stale: list[ParameterGroup],
        groups: list[ParameterGroup],
    ) -> Diagnosis:
        used = [group for group in groups if group not in stale]
        evidence = [
            Evidence(reading.group_names(missed), f"{reading.share(missed, used)} get gradients and never move")
        ]
        suggestions = [
            "Pass every trained module's parameters to the optimizer, and keep layers in nn.ModuleList, not a list.",
            "If they are meant to stay fixed, set requires_grad_(False) on them, which also saves time and memory.",
        ]
        explanation = "Backward computes their gradients, but no optimizer step applies them."
        if any(group.was_frozen for group in missed):
            explanation += " They were unfrozen after the optimizer was created without them."
            suggestions[0] = "When you unfreeze them, also call optimizer.add_param_group() with them."
        if stale:
            evidence.append(
                Evidence(reading.group_names(stale), "the optimizer holds these, which no running model uses")
            )
            explanation += " The optimizer holds other tensors, so the model changed after it was created."
            suggestions[0] = "Create the optimizer after the model has been copied, wrapped or given new layers."
        locations = [optimizer.location for optimizer in run.evidence.all(OptimizerSteps) if optimizer.steps]
        return self.diagnose(
            severity,
            f"No optimizer holds {reading.group_names(missed)}",
            explanation=explanation,
            confidence=0.95 if stale else 0.8,
            step=min(group.since for group in missed),
            evidence=[*evidence, *reading.located(next(iter(locations), None), "the step is taken here")],
            suggestions=suggestions,
        )


def _is_idle(group: ParameterGroup, groups: list[ParameterGroup]) -> bool:
    """Nothing that its optimizer holds gets a gradient."""
    return all(other.state is Update.NO_GRADIENT for other in groups if other.optimizer == group.optimizer)


def _is_copy(group: ParameterGroup, groups: list[ParameterGroup]) -> bool:
    """Its model is a second one of the trained model's class and size, such as a target network."""
    same_class = [other for other in groups if other.model == group.model]
    left_out = reading.size([other for other in same_class if other.state is Update.NO_OPTIMIZER])
    return left_out == reading.size([other for other in same_class if other.ever_updated])
