"""The rule resume-differs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.evidence.differences import Resume
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import counted, listed, number
from mlflow_doctor.rules.differences import partings


@dataclass
class _Loss:
    """Something that did not come back."""

    name: str
    seen: str
    fix: str


@dataclass
class ResumeDiffers(Detector):
    """A run that is started again from its checkpoint does not go on as the unbroken run does.

    `mlflow-doctor check --resume` compares the weights, the buffers, the optimizer's state and settings, the loss
    scale, a running average of the weights, the position in the data, and then the next steps. Another random state or
    another order of the data is only info.

    Six steps are compared. A script that writes no checkpoint before `--timeout`, or that starts afresh, cannot be
    checked.

    Bad:

        model.load_state_dict(checkpoint["model"])

    Mended:

        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
    """

    rule = "resume-differs"
    needs = (Resume,)

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        found = run.evidence[Resume]
        losses = list(_losses(found))
        if losses:
            yield self.diagnose(
                Severity.WARNING,
                f"A resume does not bring back {listed([each.name for each in losses], most=len(losses))}",
                step=found.step,
                location=found.line,
                explanation="A run that is interrupted will not be the run that was planned.",
                confidence=0.95,
                evidence=[Evidence(each.name, each.seen) for each in losses],
                suggestions=[each.fix for each in losses],
            )
        elif found.parting is not None and not found.has_other_data:
            yield self.diagnose(
                Severity.WARNING,
                f"A resumed run parts from the unbroken one {partings.where(found.parting)}",
                step=found.parting.step,
                location=partings.location(found.parting),
                explanation="Something that this step reads, such as a counter, is not in the checkpoint.",
                evidence=partings.evidence(found.parting, "the resumed run", "the unbroken run"),
                suggestions=["Save what this line depends on with the checkpoint, and load it again."],
            )
        elif found.has_other_data:
            yield self.diagnose(
                Severity.INFO,
                "A resume brings back the model and the optimizer, but draws other random numbers or batches",
                step=found.step,
                location=found.line,
                suggestions=["To repeat a run exactly, also save the states of the random generators."],
            )


def _losses(found: Resume) -> Iterator[_Loss]:
    if found.weights:
        fix = "Load the model's state dict with strict=True, and initialise nothing after that."
        yield _Loss("the weights", f"{listed(found.weights)} had other values", fix)
    if found.buffers:
        yield _Loss("the buffers", f"{listed(found.buffers)} had other values", "Save the whole state dict.")
    if found.optimizer_entries:
        fix = "Save optimizer.state_dict(), and load it once the optimizer has been built."
        yield _Loss("the optimizer's state", f"{listed(found.optimizer_entries)} had other values", fix)
    for name, (resumed, unbroken) in found.settings.items():
        seen = f"it is {resumed} at step {found.settings_step}, and {unbroken} in the unbroken run"
        fix = "Load the scheduler's state too. Have it read optimizer.param_groups afresh, as a load replaces them."
        setting = "the learning rate" if name == "lr" else f"the optimizer's {name}"
        yield _Loss(setting, seen, fix)
    if found.loss_scales:
        seen = f"it is {number(found.loss_scales[0])}, and {number(found.loss_scales[1])} in the unbroken run"
        yield _Loss("the loss scale", seen, "Save and load scaler.state_dict().")
    if found.lost_average:
        seen = "a copy of the weights that moves with each step had other values"
        yield _Loss("the average of the weights", seen, "Save and load the averaged or target model too.")
    if found.repeats_batches:
        seen = f"the epoch began again, so {counted(found.repeats_batches, 'step')} saw their rows twice"
        yield _Loss("the position in the data", seen, "Skip the batches that were seen, or use a StatefulDataLoader.")
