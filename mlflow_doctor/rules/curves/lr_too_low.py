from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.analysis.curves import advice
from mlflow_doctor.analysis.curves.markers import MARKERS
from mlflow_doctor.analysis.curves.progress import usual_flatness
from mlflow_doctor.analysis.curves.setup import setup
from mlflow_doctor.analysis.curves.trainings import in_each_training
from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import number

_TINY_RATE = 1e-6
"""No usual optimizer trains a model at this rate, so it is blamed even if the loss does not creep."""
_FINE_TUNING_RATE = 1e-5
"""Fine-tunes use this rate and more with Adam, and may gain only a few percent."""
_WANTED_GAIN = 0.5
"""The advised rate would have lowered the loss by this share, if progress is in proportion to the rate."""
_LEAST_RAISE = 10.0
"""That estimate is rough, so the rate is raised by at least this factor."""
_MOST_RAISE = 300.0
"""It is raised by this factor at most."""
_USUAL_RAISE = 100.0
"""Without an estimate, this factor is advised."""


@dataclass
class LrTooLow(Detector):
    """The loss barely moves, and the learning rate is tiny.

    This names a cause, so the signs must agree: the run is not learning, its weights do change, and either the
    rate never exceeded 1e-6, or it is below `max_lr` and the loss creeps down in a straight line. A loss that is
    flat at an ordinary rate has some other cause, and is left to `not-learning`. From 1e-5 upwards it is info,
    since a fine-tune creeps at such a rate too, unless the optimizer is SGD or the loss is that of a guess.

    Bad:

        optimizer = torch.optim.SGD(model.parameters(), lr=2e-5)  # a rate for fine-tuning with Adam

    Mended:

        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    """

    rule = "lr-too-low"
    needs = ("loss",)
    uses = ("lr", "eval_loss", *MARKERS)
    explains = ("not-learning", "plateau")
    max_lr: float = 1e-4
    """A rate from this upwards is never blamed."""

    @in_each_training
    def detect(self, run: Run) -> Iterator[Diagnosis]:
        known = run.derive(setup)
        if known.peak_lr is None:
            raise NotChecked("no learning rate was logged")
        flat = run.derive(usual_flatness)
        if isinstance(flat, NotChecked):
            raise NotChecked(str(flat))
        if not flat or not flat.is_certain or flat.frozen or not 0 < known.peak_lr < self.max_lr:
            return
        creeps = flat.fall.is_real and not flat.fall.levelled_off
        if not creeps and known.peak_lr > _TINY_RATE:
            return
        if creeps:
            factor = min(_MOST_RAISE, max(_LEAST_RAISE, _WANTED_GAIN / flat.fall.gain))
            observation = f"its smoothed level fell steadily, but by only {flat.fall.gain:.1%}"
            confidence = 0.85
        else:
            factor = _USUAL_RAISE
            observation = "has not fallen steadily"
            confidence = 0.65
        if known.peak_lr >= _FINE_TUNING_RATE and "sgd" not in known.optimizer and not flat.chance:
            severity = Severity.INFO
            verdict = "may be too low"
            explanation = "The loss only creeps down. That is usual for a fine-tune, and too slow for a new model."
        else:
            severity = Severity.WARNING
            verdict = "is too low"
            explanation = "The steps are so small that the run would need many times its length to get anywhere."
        loss = run.series("loss")
        yield self.diagnose(
            severity,
            f"The learning rate ({number(known.peak_lr)}) {verdict}",
            step=loss.steps[0],
            confidence=confidence,
            explanation=explanation,
            evidence=[
                Evidence(loss.name, observation),
                Evidence(known.lr.name, f"never above {number(known.peak_lr)}"),
            ],
            suggestions=[f"Raise the learning rate to {advice.round_number(known.peak_lr * factor)}."],
        )
