from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.analysis.curves import advice
from mlflow_doctor.analysis.curves.climbs import FEWEST_POINTS
from mlflow_doctor.analysis.curves.levels import loss_levels
from mlflow_doctor.analysis.curves.markers import MARKERS
from mlflow_doctor.analysis.curves.rate import too_high
from mlflow_doctor.analysis.curves.setup import Framework, setup
from mlflow_doctor.analysis.curves.trainings import in_each_training
from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import number


@dataclass
class LrTooHigh(Detector):
    """Training became unstable as the learning rate rose, or from its very first steps.

    This names a cause, so two signs must agree. The loss must have suffered lasting damage: a climb, or a spike
    that took more than two points to heal. And that must have begun just as the learning rate reached a new
    high, or within the first steps, leaving the loss at twice its starting value. Or else the rate is extreme
    for its optimizer (0.1 or more for Adam and its kin, 1 for SGD), and the loss at once doubled or shows no learning.

    A spike or a NaN out of a calm curve, at a rate that the run had long been fine with, points to a bad batch
    instead. A smooth climb from the first step points to the sign of the update, and is left to `divergence`.

    Bad:

        optimizer = torch.optim.Adam(model.parameters(), lr=0.1)  # a rate for SGD

    Mended:

        optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    """

    rule = "lr-too-high"
    needs = ("loss",)
    uses = ("lr", "grad_norm", *MARKERS)
    explains = (
        "divergence",
        "loss-spike",
        "non-finite",
        "gradient-explosion",
        "gradient-noise",
        "gradient-vanishing",
        "not-learning",
        "plateau",
        "loss-collapse",
        "dead-units",
        "overfitting",
        "worse-than-reference",
    )

    @in_each_training
    def detect(self, run: Run) -> Iterator[Diagnosis]:
        known = run.derive(setup)
        known.require_meaningful_level()
        if len(run.series("loss")) < FEWEST_POINTS or len(run.derive(loss_levels)) < 2:
            raise NotChecked("too few points")
        blame = run.derive(too_high)
        if not blame:
            return
        if known.peak_lr:
            problem = f"The learning rate ({number(known.peak_lr)}) is too high"
            confidence = 0.8
        else:
            problem = "The learning rate looks too high"
            confidence = 0.65
        if blame.is_sure:
            confidence = 0.9
        tips = advice.lower_lr(run)
        if known.warm_until <= 0 and known.framework is not Framework.BOOSTING:
            tips.append("Warm the rate up over the first 5% of the steps.")
        yield self.diagnose(
            Severity.WARNING,
            problem,
            step=advice.step_after(run, blame.last_good_step) or blame.last_good_step,
            last_good_step=blame.last_good_step,
            confidence=confidence,
            explanation="Each step overshoots, so the loss does not fall as it should.",
            evidence=blame.evidence,
            suggestions=tips,
        )
