import math
from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.series import Series
from mlflow_doctor.core.text import number
from mlflow_doctor.rules.curves.analysis import advice
from mlflow_doctor.rules.curves.analysis.climbs import FEWEST_POINTS, current_loss_climb, highest_loss_climb, is_setback
from mlflow_doctor.rules.curves.analysis.levels import Levels, loss_levels
from mlflow_doctor.rules.curves.analysis.markers import MARKERS
from mlflow_doctor.rules.curves.analysis.setup import setup
from mlflow_doctor.rules.curves.analysis.spikes import BAD_BATCH_POINTS, loss_spikes
from mlflow_doctor.rules.curves.analysis.trainings import in_each_training

_EARLY_POINTS = 10
"""Damage within this many points was done by the first steps."""
_WELL_BEFORE = 0.75
"""The rate at the damage is compared with its peak up to this share of the way there."""
_NEW_HIGH = 1.2
"""A rate this many times that peak has really risen."""
_ABOVE_START, _FAR_ABOVE_START = math.log(2), math.log(5)
"""Early damage counts from the first height. From the second, the rate is cut deeply twice over."""
_EXPLODED = math.log(50)
"""A rise this large needs no estimate of the noise, which the first points cannot give."""
_LONG_POINTS, _LONG_RATIO, _SHORT_RATIO = 25, 1.5, 2
"""A climb that has lasted this many points is damage at a lower ratio than a short one."""


@dataclass
class LrTooHigh(Detector):
    """Training became unstable as the learning rate rose, or from its very first steps.

    This names a cause, so two signs must agree. The loss must have suffered lasting damage: a climb, or a spike
    that took more than two points to heal. And that must have begun just as the learning rate reached a new
    high, or within the first steps, leaving the loss at twice its starting value.

    A spike or a NaN out of a calm curve, at a rate that the run had long been fine with, points to a bad batch
    instead.

    Bad:

        optimizer = torch.optim.Adam(model.parameters(), lr=0.1)  # a rate for SGD

    Mended:

        optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    """

    rule = "lr-too-high"
    needs = ("loss",)
    uses = ("lr", "grad_norm", *MARKERS)
    explains = (
        "divergence", "loss-spike", "non-finite", "gradient-explosion", "gradient-noise", "gradient-vanishing",
        "not-learning", "plateau", "loss-collapse", "dead-units",
    )  # fmt: skip

    @in_each_training
    def detect(self, run: Run) -> Iterator[Diagnosis]:
        known, levels = run.derive(setup), run.derive(loss_levels)
        known.require_meaningful_level()
        if len(run.series("loss")) < FEWEST_POINTS or len(levels) < 2:
            raise NotChecked("too few points")
        for position, floor, top in _damage(run, levels):
            step, last_good = levels.step(position), levels.step(position - 1)
            well_before = levels.step(int(position * _WELL_BEFORE) - 1) if position > 1 else last_good
            earlier = known.lr.between(-math.inf, well_before)
            reached = known.lr.between(last_good, levels.step(min(position + 1, len(levels) - 1)))
            rose = bool(earlier and reached) and reached.values.max() > _NEW_HIGH * earlier.values.max()
            rose = rose and not _ends_on_the_way_up(earlier, well_before)
            if rose:
                safe = min(reached.values.max() / advice.DEEP_CUT, earlier.values.max())
                sign = Evidence(known.lr.name, f"had just risen to a new high of {number(reached.values.max())}")
            elif position <= _EARLY_POINTS and top > levels.start + _ABOVE_START and not run.curves.is_part:
                safe = (known.peak_lr or 0) / advice.DEEP_CUT ** (1 if top < levels.start + _FAR_ABOVE_START else 2)
                rate = f" at a rate of {number(known.peak_lr)}" if known.peak_lr else ""
                sign = Evidence(levels.points.name, f"went above its starting value within the first steps{rate}")
            else:
                continue
            change = f"rose from {number(levels.value(floor))} to {number(levels.value(top))} after step {last_good}"
            yield self._found(run, last_good, safe, [Evidence(levels.points.name, change), sign], rose, step)
            return

    def _found(
        self, run: Run, last_good: int, safe: float, evidence: list[Evidence], rose: bool, step: int
    ) -> Diagnosis:
        peak = run.derive(setup).peak_lr
        lower = (
            f"Lower the learning rate to {advice.round_number(safe)}."
            if safe > 0
            else advice.lower_lr(run, step, advice.DEEP_CUT)
        )
        warm_up = [] if run.derive(setup).warm_until > 0 else ["Warm the rate up over the first 5% of the steps."]
        return self.diagnose(
            Severity.WARNING,
            f"The learning rate ({number(peak)}) is too high" if peak else "The learning rate looks too high",
            step=last_good,
            last_good_step=last_good,
            confidence=0.9 if rose else 0.8 if peak else 0.65,
            explanation="Each step overshoots, so the loss climbs instead of falling.",
            evidence=evidence,
            suggestions=[lower, *warm_up],
        )


def _ends_on_the_way_up(lr: Series, step: int) -> bool:
    """Whether sparse samples of a rising rate stop long before this step, so that its peak by then is unknown."""
    is_rising = len(lr) > 1 and lr.values[-1] == lr.values.max() > lr.values[0]
    return bool(is_rising and lr.steps[-1] - lr.steps[0] < _WELL_BEFORE * (step - lr.steps[0]))


def _damage(run: Run, levels: Levels) -> list[tuple[int, float, float]]:
    """Each lasting setback, earliest first, as its position and the levels before and after."""
    lasting = (spike for spike in run.derive(loss_spikes) if spike.length > BAD_BATCH_POINTS)
    found = [(spike.position, spike.base, spike.peak) for spike in lasting]
    for climb in (run.derive(highest_loss_climb), run.derive(current_loss_climb)):
        if climb and climb.ratio >= (_LONG_RATIO if climb.length >= _LONG_POINTS else _SHORT_RATIO):
            found.append((climb.position, climb.floor, climb.top))
    first = levels.logs(0, _EARLY_POINTS)
    if (exploded := first > first[0] + _EXPLODED).sum() >= 2 and not levels.offset:
        found.append((int(exploded.argmax()), float(first[0]), float(first.max())))
    return sorted(each for each in found if is_setback(levels, *each[1:]))
