"""The rule training-in-eval-mode."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.analysis.curves.setup import setup
from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.evidence.facts import Fact, Tally
from mlflow_doctor.core.evidence.forward import LeftInEvalMode, ModeSwitch
from mlflow_doctor.core.evidence.questions import MODE, Mode, detail
from mlflow_doctor.core.evidence.stages import LossOperations
from mlflow_doctor.core.run import Run
from mlflow_doctor.rules.loop import reading

_RATIO_LOSSES = ({"LogSigmoid", "Sub"}, {"Exp", "Sub", "Clamp"})
"""The operations of DPO's loss, and of PPO's."""


@dataclass
class TrainingInEvalMode(Detector):
    """The model is trained while it is in eval mode.

    Dropout is off and BatchNorm uses stale statistics, so the model overfits sooner or trains on wrong activations.
    It happens after a validation pass with no `model.train()`, and with pretrained models, which load in eval mode.

    Fires when a part that is being updated is wholly in eval mode, and that switches something off. Frozen BatchNorm
    is quiet, as are a teacher or frozen backbone, and a model with neither dropout nor BatchNorm. It is only info for a
    policy of reinforcement learning or DPO whose dropout is off from the start, and for a model that is put in eval
    mode for some steps and then taken out of it, as for a second training set. It points at the `eval()` that was
    never undone, or at the line that loaded the model.

    Call `model.train()` at the start of each epoch, and after loading a pretrained model.

    Bad:

        model = AutoModel.from_pretrained(name)
        train(model)

    Mended:

        model = AutoModel.from_pretrained(name)
        model.train()
        train(model)
    """

    rule = "training-in-eval-mode"
    needs = ("loop",)
    uses = ("eval_loss", "eval_score")
    explains = ("overfitting", "worse-than-reference", "invariant-violated")

    steps: int = 5
    """How many sampled steps must be taken in eval mode."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        found = reading.facts(run, MODE, "no step of a module was observed", "steps", "graph")
        for fact, tally in reading.persistent(found, Mode.EVAL, self.steps):
            seen = f"in eval mode on {tally.count} of {fact.total} sampled steps"
            if reading.onset(tally):
                seen += f", the first of them step {reading.onset(tally)}"
                when = "again after each validation pass, which leaves the model in eval mode"
            else:
                when = "before training; loaders may leave it off"
            severity = Severity.WARNING
            has_dropout_off_throughout = not tally.first and detail(MODE, tally) == "dropout"
            is_policy = has_dropout_off_throughout and _compares_probabilities(run)
            if is_policy or _is_for_a_second_dataset(run, fact, tally):
                severity = Severity.INFO
            left = next((each for each in run.evidence.all(LeftInEvalMode) if each.subject == fact.subject), None)
            name = reading.names(tally)
            problem = f"Part of the model is trained in eval mode: {name}"
            if left is None:  # Earlier releases did not record which of the names is a class.
                problem = f"{name} is trained in eval mode"
            elif tally.names == [left.model]:
                name = f"a model of class {left.model}"
                problem = f"{'The' if len(found) == 1 else 'A'} model is trained in eval mode"
            yield self.diagnose(
                severity,
                problem,
                explanation=f"Its weights are updated while its {detail(MODE, tally)} layers behave as in evaluation.",
                confidence=0.9,
                step=reading.onset(tally),
                subject=fact.subject,
                count=tally.count,
                location=_eval_line(left, tally) or tally.location,
                evidence=[Evidence(name, seen)],
                suggestions=[f"Call model.train() {when}."],
            )


def _compares_probabilities(run: Run) -> bool:
    """Return whether the loss sets the model's probabilities against earlier ones, which dropout would make noisy."""
    known = run.derive(setup)
    operations = set((run.evidence.get(LossOperations) or LossOperations([])).names)
    return known.is_policy or known.is_preference or any(form <= operations for form in _RATIO_LOSSES)


def _is_for_a_second_dataset(run: Run, fact: Fact, tally: Tally) -> bool:
    """Return whether all that this fact counts in eval mode may be the steps on a second training set."""
    switches = [each for each in run.evidence.all(ModeSwitch) if each.subject == fact.subject]
    if not switches or tally.first < min(each.step for each in switches):
        return False  # A part of the model was in eval mode by itself.
    return all(_may_be_meant(run, each) for each in switches)


def _may_be_meant(run: Run, switch: ModeSwitch) -> bool:
    """Return whether eval mode was set for some steps and taken back after them, or may yet be."""
    if not switch.follows_training or switch.reaches_own_dataset:
        return False
    if switch.is_back_on_own_dataset:
        return True  # `training-on-validation` judges what the other dataset is.
    if switch.follows_evaluation:
        return False
    if not switch.is_undone:
        return not run.finished
    # If nothing else can have given the validation scores, those steps are the validation.
    return switch.is_evaluated or not (run.series("eval_loss") or run.series("eval_score"))


def _eval_line(left: LeftInEvalMode | None, tally: Tally) -> str:
    """Return the line that put one of the tally's parts in eval mode, or a module around it, if that was seen."""
    if left is None:
        return ""
    for path, line in left.lines:
        if not path or any(f"{part}.".startswith(f"{path}.") for part in tally.names):
            return line
    return ""
