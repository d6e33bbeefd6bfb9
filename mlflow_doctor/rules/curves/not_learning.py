import math
from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import counted, number
from mlflow_doctor.rules.curves.analysis import advice
from mlflow_doctor.rules.curves.analysis.levels import loss_levels
from mlflow_doctor.rules.curves.analysis.markers import MARKERS
from mlflow_doctor.rules.curves.analysis.progress import MIN_GAIN, PATIENCE, Flatness, flatness, usual_flatness
from mlflow_doctor.rules.curves.analysis.setup import setup
from mlflow_doctor.rules.curves.analysis.trainings import in_each_training


@dataclass
class NotLearning(Detector):
    """The loss is still where it began.

    Neither the training nor the validation loss has fallen by more than a few percent, long after warm-up. It is
    critical when a second sign agrees: the loss sits at ln(classes), which is a blind guess, or every
    evaluation gives the very same number.

    Without such a sign it is only info for a run that may start at its floor: a fine-tune, a resumed run or a
    diffusion model, told by their params, their name, their first step or epoch, their noise, or first scores
    far better than a blind guess. Adversarial and policy-gradient losses are not judged by their level.

    Bad:

        inputs, labels = inputs[torch.randperm(len(inputs))], labels[torch.randperm(len(labels))]

    Mended:

        order = torch.randperm(len(inputs))
        inputs, labels = inputs[order], labels[order]
    """

    rule = "not-learning"
    needs = ("loss",)
    uses = ("eval_loss", "lr", "loop", *MARKERS)
    explains = ("plateau",)
    min_gain: float = MIN_GAIN
    """The share by which the loss must have fallen."""
    patience: int = PATIENCE
    """Steps after warm-up before a running job is judged. It is less for a short `max_steps` or a finished run."""

    @in_each_training
    def detect(self, run: Run) -> Iterator[Diagnosis]:
        as_usual = (self.min_gain, self.patience) == (MIN_GAIN, PATIENCE)
        flat = run.derive(usual_flatness) if as_usual else flatness(run, self.min_gain, self.patience)
        if isinstance(flat, NotChecked):
            raise NotChecked(str(flat))
        if flat is None:
            return
        levels, evals = run.derive(loss_levels), run.series("eval_loss")
        level = number(levels.value(flat.fall.now))
        span = levels.step(-1) - levels.step(0)
        change = f"changed by {math.expm1(-flat.fall.gain):+.1%} in {counted(span, 'step')}"
        evidence = [Evidence(levels.points.name, change + (f"; {level} is ln({flat.chance})" if flat.chance else ""))]
        if flat.frozen:
            evidence.append(Evidence(evals.name, f"the same at all {len(evals)} evaluations"))
        elif flat.eval_gain is not None:
            evidence.append(Evidence(evals.name, f"changed by {math.expm1(-flat.eval_gain):+.1%}"))
        severity = Severity.CRITICAL if flat.frozen or flat.chance else Severity.WARNING
        yield self.diagnose(
            severity if flat.is_certain else Severity.INFO,
            f"The loss has stayed at about {level}" + (", the level of a blind guess" if flat.chance else ""),
            step=flat.evident_at,
            confidence=0.95 if flat.frozen or flat.chance else 0.75 if flat.is_certain else 0.4,
            explanation="The model is no better than when it began."
            if flat.is_certain
            else "This may be fine: the run seems to have begun near its floor.",
            evidence=evidence,
            suggestions=_advice(run, flat),
        )


def _advice(run: Run, flat: Flatness) -> list[str]:
    updates = "Check that optimizer.step() runs, and that the optimizer holds this model's parameters."
    if flat.frozen:
        return [f"The weights are not changing. {updates}"]
    rate, cut = run.derive(setup).peak_lr, advice.DEEP_CUT
    sweep = f" ({advice.round_number(rate / cut)} and {advice.round_number(rate * cut)})" if rate else ""
    return [
        "Try to overfit one batch: if its loss does not near 0 in 100 steps, the fault is in the loop or the model.",
        "Check that inputs and labels still belong together after shuffling and batching.",
        updates,
        f"Try a tenth of the learning rate, and ten times it{sweep}.",
    ]
