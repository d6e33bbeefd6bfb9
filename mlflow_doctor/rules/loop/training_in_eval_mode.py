"""The rule training-in-eval-mode."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.analysis.curves.setup import setup
from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.evidence.batches import HeldOutSteps
from mlflow_doctor.core.evidence.facts import Tally
from mlflow_doctor.core.evidence.forward import LeftInEvalMode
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
    policy of reinforcement learning or DPO whose dropout is off from the start, and for eval mode that holds only
    while a second dataset is read. It points at the `eval()` that was never undone, or at the line that loaded the
    model.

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
            if (has_dropout_off_throughout and _compares_probabilities(run)) or _is_for_a_second_dataset(run):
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


def _is_for_a_second_dataset(run: Run) -> bool:
    """Return whether eval mode holds for another dataset's passes alone. `training-on-validation` judges those."""
    steps = run.evidence.get(HeldOutSteps)
    if steps is None:
        return False
    is_set_for_them = not steps.follows_evaluation and (steps.is_back_in_training or not run.finished)
    return is_set_for_them or steps.training_went_on


def _eval_line(left: LeftInEvalMode | None, tally: Tally) -> str:
    """Return the line that put one of the tally's parts in eval mode, or a module around it, if that was seen."""
    if left is None:
        return ""
    for path, line in left.lines:
        if not path or any(f"{part}.".startswith(f"{path}.") for part in tally.names):
            return line
    return ""
