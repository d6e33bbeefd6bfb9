import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mlflow_doctor.analysis.curves import advice
from mlflow_doctor.analysis.curves.climbs import FEWEST_POINTS, Climb, current_climb, loss_suffered
from mlflow_doctor.analysis.curves.levels import Levels, gradient_levels
from mlflow_doctor.analysis.curves.markers import MARKERS
from mlflow_doctor.analysis.curves.progress import improved_since
from mlflow_doctor.analysis.curves.quoting import median_of, peak, point
from mlflow_doctor.analysis.curves.setup import setup
from mlflow_doctor.analysis.curves.spikes import SMALLEST_RATIO, find_spikes
from mlflow_doctor.analysis.curves.trainings import in_each_training
from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.series import median
from mlflow_doctor.core.text import number

_LARGE = math.log(10)
"""A norm that fell with the loss may come back by any factor. It is large only this far above its start."""
_ALWAYS_HARMFUL = 10
"""At this many times `ratio`, it is a warning even if the loss shows no damage yet."""
_HARM_POINTS = 5
"""Damage that an explosion causes shows in the loss within this many points."""
_MOST_SPIKES = 20
"""This many of the first, the largest and the last spikes are checked for damage, which bounds the cost."""
_USUAL_POINTS = 10
"""The norm that is shown as usual is the median of this many points."""
_ONSET_POINTS = 200
"""The leap that begins an explosion is looked for among this many points."""


@dataclass
class GradientExplosion(Detector):
    """The gradient norm grew by orders of magnitude.

    Huge gradients throw the weights far off, and often end in NaN. The norm is judged against its own past,
    since a norm that is steady in the hundreds is fine, and so is a twentyfold rise during warm-up. A
    hundredfold rise or spike is a warning when the loss suffered with it, and a thousandfold one is a warning in
    any case, unless it was a spike that clipping caught. Otherwise it is info.

    Bad:

        loss.backward()
        optimizer.step()

    Mended:

        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    """

    rule = "gradient-explosion"
    needs = ("grad_norm",)
    uses = ("loss", "loop", *MARKERS)
    explains = ("non-finite", "divergence", "loss-spike", "gradient-noise")
    ratio: float = 100.0
    """How many times its earlier level the norm must reach."""
    max_norm: float | None = None
    """A plain limit instead: warn whenever the norm is above this."""

    @in_each_training
    def detect(self, run: Run) -> Iterator[Diagnosis]:
        levels = run.derive(gradient_levels)
        if self.max_norm is not None:
            yield from self._over_limit(run, levels, self.max_norm)
            return
        if len(levels) < FEWEST_POINTS:
            raise NotChecked("too few points")
        climb = current_climb(levels)
        if climb and climb.ratio >= self.ratio and climb.top > levels.start + _LARGE:
            yield self._of_climb(run, levels, climb)
        else:
            yield from self._of_spikes(run, levels)

    def _over_limit(self, run: Run, levels: Levels, limit: float) -> Iterator[Diagnosis]:
        is_over = levels.points.values > limit
        if not is_over.any():
            return
        crossings = int(is_over[0] + (is_over[1:] & ~is_over[:-1]).sum())
        problem = f"The gradient norm reached {peak(levels.points)}, over the limit of {number(limit)}"
        yield self._found(run, problem, position=int(is_over.argmax()), count=crossings, is_harmful=True)

    def _of_climb(self, run: Run, levels: Levels, climb: Climb) -> Diagnosis:
        onset = _onset(levels, climb)
        has_stalled = not run.derive(setup).meaningless_level and not improved_since(run, levels.step(onset))
        is_harmful = climb.ratio >= _ALWAYS_HARMFUL * self.ratio or has_stalled or _hurt_the_loss(run, levels, onset)
        sizes = f"{number(levels.value(climb.floor))} to {number(levels.value(climb.top))}"
        problem = f"The smoothed gradient norm grew from {sizes}"
        return self._found(run, problem, position=onset, count=1, is_harmful=is_harmful)

    def _of_spikes(self, run: Run, levels: Levels) -> Iterator[Diagnosis]:
        large = max(levels.start, median(levels.stretches)) + _LARGE
        spikes = [spike for spike in find_spikes(levels, max(self.ratio, SMALLEST_RATIO)) if spike.peak > large]
        if not spikes:
            return
        worst = max(spikes, key=lambda spike: spike.ratio)
        is_unguarded = worst.ratio >= _ALWAYS_HARMFUL * self.ratio and not run.derive(setup).clips_at
        largest = sorted(spikes, key=lambda spike: spike.ratio)[-_MOST_SPIKES:]
        examined = [*spikes[:_MOST_SPIKES], *largest, *spikes[-_MOST_SPIKES:]]
        positions = {spike.position for spike in examined}
        is_harmful = is_unguarded or any(_hurt_the_loss(run, levels, position) for position in positions)
        sizes = f"{median_of(levels.value(worst.base))} to {point(levels.points, worst.peak_position)}"
        problem = f"The gradient norm spiked from {sizes}"
        yield self._found(run, problem, position=spikes[0].position, count=len(spikes), is_harmful=is_harmful)

    def _found(self, run: Run, problem: str, position: int, count: int, is_harmful: bool) -> Diagnosis:
        levels = run.derive(gradient_levels)
        step_before = levels.step(max(0, position - 1))
        seen = point(levels.points, position)
        if position:
            seen += f", after {median_of(levels.points[:position].tail(_USUAL_POINTS).median())}"
        if is_harmful:
            severity = Severity.WARNING
            confidence = 0.9
            explanation = "Steps this large can undo training or overflow."
        else:
            severity = Severity.INFO
            confidence = 0.6
            explanation = "The loss shows no damage from it."
        last_good = None
        if position and is_harmful:
            last_good = step_before
        return self.diagnose(
            severity,
            problem,
            step=levels.step(position),
            last_good_step=last_good,
            count=count,
            confidence=confidence,
            explanation=explanation,
            evidence=[
                Evidence(levels.points.name, seen),
                *advice.first_layer(run, self.rule),
            ],
            suggestions=[*advice.clip(run, step_before), *advice.lower_lr(run)],
        )


def _hurt_the_loss(run: Run, levels: Levels, position: int) -> bool:
    """Return whether the loss suffered soon after this position of the gradient norm."""
    if run.derive(setup).meaningless_level:
        return False
    soon_after = levels.step(min(position + _HARM_POINTS, len(levels) - 1))
    return loss_suffered(run, levels.step(position - 1), soon_after)


def _onset(levels: Levels, climb: Climb) -> int:
    """Return the position of the first bad point.

    Where one leap makes most of the rise, the points before it were only a little high.
    """
    rises = np.diff(levels.logs(climb.position - 1, climb.position + _ONSET_POINTS))
    is_leap = rises > (climb.top - climb.floor) / 2
    return climb.position + int(is_leap.argmax())
