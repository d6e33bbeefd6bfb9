import math
from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.analysis.curves import advice
from mlflow_doctor.analysis.curves.climbs import current_loss_climb, is_setback
from mlflow_doctor.analysis.curves.levels import gradient_levels, loss_levels, scatter
from mlflow_doctor.analysis.curves.markers import MARKERS
from mlflow_doctor.analysis.curves.progress import is_stuck
from mlflow_doctor.analysis.curves.setup import setup
from mlflow_doctor.analysis.curves.trainings import in_each_training
from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import number

_WINDOW = 50
"""This many points give the noise of the norm to within about a fifth."""
_WORSENED = 3
"""Swings that have grown this many times are beyond that error."""
_BATCH_FACTOR = 4
"""This many times the batch halves the noise of its gradient."""


@dataclass
class GradientNoise(Detector):
    """The gradient norm swings wildly from step to step.

    When batches disagree this much, their steps largely cancel. Small batches often do this and still learn, so
    it is info while the loss falls. It is a warning when the loss does not fall at all, or when the swings have
    tripled since the start and the loss has risen with them.

    Bad:

        loader = DataLoader(dataset, batch_size=2, shuffle=True)

    Mended:

        loader = DataLoader(dataset, batch_size=32, shuffle=True)
    """

    rule = "gradient-noise"
    needs = ("grad_norm",)
    uses = ("loss", *MARKERS)
    explains = ("not-learning",)
    factor: float = 2.5
    """The typical factor between a norm and its trend from which the norm counts as erratic."""

    @in_each_training
    def detect(self, run: Run) -> Iterator[Diagnosis]:
        levels = run.derive(gradient_levels)
        if len(levels) < _WINDOW:
            raise NotChecked("too few points")
        now = scatter(levels.logs(len(levels) - _WINDOW))
        swing = math.exp(now)
        if swing < self.factor or run.derive(setup).meaningless_level:
            return
        has_worsened = now > _WORSENED * scatter(levels.logs(0, _WINDOW))
        severity = Severity.INFO
        if (has_worsened and _loss_has_risen(run)) or is_stuck(run):
            severity = Severity.WARNING
        recent = levels.points.tail(_WINDOW)
        extent = f"between {number(recent.values.min())} and {number(recent.values.max())} in its last {_WINDOW} points"
        yield self.diagnose(
            severity,
            f"The gradient norm typically swings by a factor of {number(swing)} about its trend",
            step=recent.steps[0],
            confidence=0.6,
            explanation="Batches pull in different directions, so much of each step is noise.",
            evidence=[Evidence(recent.name, extent)],
            suggestions=[_larger_batch(run), *advice.clip(run, math.inf)],
        )


def _loss_has_risen(run: Run) -> bool:
    climb = run.derive(current_loss_climb)
    return climb is not None and is_setback(run.derive(loss_levels), climb.floor, climb.top)


def _larger_batch(run: Run) -> str:
    size = run.number("per_device_train_batch_size", "batch_size")
    if size:
        return f"Use four times the batch size ({size * _BATCH_FACTOR:.0f}), or accumulate gradients."
    return "Use four times the batch size, or accumulate gradients."
