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

_TABLES = ("", "Embedding", "ParameterList", "ParameterDict")
"""Tensors of no module, and torch's modules that only hold values."""


@dataclass
class ParametersNotInOptimizer(Detector):
    """Parameters get gradients, but no optimizer holds them.

    An optimizer keeps the tensors that it was given. A layer that is added or replaced afterwards, or a copy of the
    model, is never trained; nor is one kept in a plain list, which `model.parameters()` does not see, or one that is
    built inside `forward`.

    Fires when such parameters get gradients and never move. It is only info when they are a large part that feeds the
    trained one, since training just the head without freezing the rest is wasteful rather than wrong, unless they
    were unfrozen during the run. So it is when only latents are fitted through them. Quiet for a teacher, a network in
    eval mode, and weights that move by other means.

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
        made_anew = list(self._layers_made_anew(run))
        yield from made_anew
        missed = [group for group in groups if group.state is Update.NO_OPTIMIZER and group.streak >= self.steps]
        if not missed:
            return
        if _trains_only_foreign_tensors(groups):
            if made_anew:
                return
            raise NotChecked("the optimizer trains tensors that belong to no module")
        stale = [group for group in groups if _is_stale(group, groups)]
        if not stale:
            missed = [group for group in missed if group.training and not _is_copy(group, groups)]
        if missed:
            yield self._report(run, missed=missed, stale=stale, groups=groups)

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
                location=tally.location,
                evidence=[
                    Evidence(f"a weight of shape {detail(NEW_WEIGHTS, tally)}", f"new on {tally.count} sampled steps")
                ],
                suggestions=["Create the layer in __init__, not in forward. nn.LazyLinear finds its own input size."],
            )

    def _report(
        self, run: Run, missed: list[ParameterGroup], stale: list[ParameterGroup], groups: list[ParameterGroup]
    ) -> Diagnosis:
        used = [group for group in groups if group not in stale]
        seen = f"{reading.share(missed, used)} get gradients and never move"
        evidence = [Evidence(reading.group_names(missed), seen)]
        if stale:
            evidence.append(Evidence(reading.group_names(stale), "the optimizer holds these, which no model uses"))
            explanation = "The optimizer holds other tensors, so the model changed after it was created."
            fix = "Create the optimizer after the model has been copied, wrapped or given new layers."
        elif any(group.was_frozen for group in missed):
            explanation = "They were unfrozen after the optimizer was created without them."
            fix = "When you unfreeze them, also call optimizer.add_param_group() with them."
        else:
            explanation = "Backward computes their gradients, but no optimizer step applies them."
            fix = "Give these parameters to the optimizer. Layers in a plain list need an nn.ModuleList."
        location = next((each.settings_line for each in run.evidence.all(OptimizerSteps) if each.steps), "")
        return self.diagnose(
            _severity(missed=missed, stale=stale, groups=groups),
            f"No optimizer holds {reading.group_names(missed)}",
            explanation=explanation,
            confidence=0.95 if stale else 0.8,
            step=min(group.since for group in missed),
            location=location,
            evidence=evidence,
            suggestions=[fix, "If they are meant to stay fixed, set requires_grad_(False) on them."],
        )


def _severity(missed: list[ParameterGroup], stale: list[ParameterGroup], groups: list[ParameterGroup]) -> Severity:
    learning_size = reading.size([group for group in groups if group.ever_updated])
    if not learning_size:
        return Severity.CRITICAL
    if stale or any(group.was_frozen for group in missed):
        return Severity.WARNING
    missed_size = reading.size(missed)
    is_backbone = all(group.place == "before" for group in missed) and missed_size >= learning_size
    surrounds_an_adapter = missed_size >= _MUCH_LARGER * learning_size
    # Latents or a prompt are fitted through a network that is meant to stay as it is.
    fits_only_tables = all(group.model in _TABLES for group in groups if group.ever_updated)
    if is_backbone or surrounds_an_adapter or fits_only_tables:
        return Severity.INFO
    return Severity.WARNING


def _trains_only_foreign_tensors(groups: list[ParameterGroup]) -> bool:
    """Return whether the optimizers hold only tensors of no model, and some of them have gradients.

    Those are an image that is being optimised, or the flat partitions of DeepSpeed.
    """
    held = [group for group in groups if group.optimizer is not None]
    return not any(group.model for group in held) and any(group.gradient_norm for group in held)


def _is_stale(group: ParameterGroup, groups: list[ParameterGroup]) -> bool:
    """Return whether an optimizer holds this group although no running model uses it."""
    if group.state is not Update.NO_GRADIENT:
        return False
    return not group.model or _is_idle(group, groups)


def _is_idle(group: ParameterGroup, groups: list[ParameterGroup]) -> bool:
    """Return whether nothing that the group's optimizer holds gets a gradient."""
    return all(other.state is Update.NO_GRADIENT for other in groups if other.optimizer == group.optimizer)


def _is_copy(group: ParameterGroup, groups: list[ParameterGroup]) -> bool:
    """Return whether the group's model is a second one of the trained model's class and size, as a target net is."""
    if group.place != "apart" or not group.has_peer:
        return False
    same_class = [other for other in groups if other.model == group.model]
    left_out = reading.size([other for other in same_class if other.state is Update.NO_OPTIMIZER])
    return left_out == reading.size([other for other in same_class if other.ever_updated])
