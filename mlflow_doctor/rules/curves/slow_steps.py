from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mlflow_doctor.analysis.curves.quoting import median_of
from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.roles import words_of
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.series import Floats, Series, median
from mlflow_doctor.core.text import duration
from mlflow_doctor.rules.phases import phase_that_grew

_CLOCK_RISES_PER_FALL = 4
"""A step time falls as often as it rises. A clock falls only when it is set back."""
_CLOCK_FIRST_TICKS = 3
"""The first reading of a clock includes start-up, so it may be this many of its later increases."""
_PER_STEP_WORDS = frozenset({"step", "iter", "iteration", "it", "batch", "epoch", "update"})
_FEWEST_POINTS = 10
"""A pace is taken over at least this many points, which outlast an evaluation."""
_MOST_POINTS = 200
"""It is taken over this many at most, to stay cheap."""
_EARLY_SHARE = 1 / 3
"""The usual pace is that of this first share of the run."""
_RECENT_SHARE = 1 / 10
"""The present pace is that of this last share."""
_RATIO = 2.5
"""Another job on a shared machine can double the step time, which the user cannot mend."""
_MOSTLY_SLOW = 0.9
"""Evaluations and checkpoints slow down far less than this share of the steps."""
_LOST_IF_LOGGED = 2.0
"""This many seconds must have been lost, where the step time was logged."""
_LOST_IF_INFERRED = 30.0
"""Timestamps need this many, since they also count whatever else the script and the machine were doing."""
_BURST_SHARE = 1 / 20
"""Points come in bursts when their median gap is under this share of the mean gap."""
_BURST_SECONDS = 0.01
"""That gap must also be shorter than this."""
_MILLISECOND = 1e-3
"""A millisecond, in seconds."""


@dataclass
class SlowSteps(Detector):
    """Steps take much longer than they did earlier in the run.

    A lasting slowdown means a throttled GPU, a starved data loader, swapping, or something that grows with each
    step. The step time is the logged one or, failing that, the time between logged losses. Nearly all of the
    last ten points or more must be slow, so slow first steps, evaluations and checkpoints do not count.
    Metrics that are sent in bursts say nothing of speed, and are skipped.

    Bad:

        seen = torch.empty(0)
        for x in loader:
            seen = torch.cat([seen, model(x).detach()])  # copies more on every step

    Mended:

        seen = torch.cat([model(x).detach() for x in loader])
    """

    rule = "slow-steps"
    uses = ("step_time", "loss")
    ratio: float | None = None
    """A plain limit: warn at this many times the earlier step time. By default 2.5, once real time has been lost."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        times, is_logged = _step_times(run)
        if len(times) < 2 * _FEWEST_POINTS:
            raise NotChecked("too few points")
        early = times.head(max(_FEWEST_POINTS, int(len(times) * _EARLY_SHARE)))
        usual = early.blocks(_MOST_POINTS).median()
        recent = times.tail(max(_FEWEST_POINTS, min(int(len(times) * _RECENT_SHARE), _MOST_POINTS)))
        limit = usual * (self.ratio or _RATIO)
        if not usual > 0 or (recent.values > limit).mean() < _MOSTLY_SLOW:
            return
        now = recent.median()
        slow = _slow_tail(times, slow_above=(usual + min(now, 2 * limit)) / 2)
        lost = (now - usual) * max(len(slow), int(slow.steps[-1] - slow.steps[0]))
        if is_logged:
            least_lost = _LOST_IF_LOGGED
            confidence = 0.85
        else:
            least_lost = _LOST_IF_INFERRED
            confidence = 0.7
        if self.ratio is None and lost < least_lost:
            return
        seen = f"{median_of(duration(usual))} a step at first, and of {duration(now)} now"
        yield self.diagnose(
            Severity.WARNING,
            f"Steps have become {now / usual:.1f} times slower",
            step=slow.steps[0],
            confidence=confidence,
            explanation=f"At this pace the rest of the run costs {now / usual:.1f} times as much.",
            evidence=[
                Evidence(times.name, seen),
                *phase_that_grew(run),
            ],
            suggestions=[
                "Look for something that grows: a list of tensors, a graph kept without detach(), memory in swap.",
                "Run nvidia-smi -q -d PERFORMANCE for throttling, and look for another job on the machine.",
            ],
            lost_seconds=lost,
        )


def _slow_tail(times: Series, slow_above: float) -> Series:
    """Return the points since the slowdown began.

    It began where slow points outnumber quick ones the most, counting back from the end.
    """
    surplus = np.cumsum(np.where(times.values > slow_above, 1, -1)[::-1])
    return times.tail(int(surplus.argmax()) + 1)


def _step_times(run: Run) -> tuple[Series, bool]:
    """Return the seconds per step, and whether the user logged them."""
    logged = run.series("step_time").finite()
    if logged:
        in_seconds = logged.values
        if "ms" in words_of(logged.name):
            in_seconds = logged.values * _MILLISECOND
        if _is_a_clock(logged):
            return _per_step(logged, in_seconds), True
        return Series(logged.name, logged.steps, in_seconds), logged.name in run.metrics
    loss = run.series("loss")
    if loss.times is None:
        raise NotChecked("no step time or timestamps were logged")
    if _come_in_bursts(loss.times):
        raise NotChecked("metrics were sent in bursts, so their timestamps say nothing of speed")
    return _per_step(loss, loss.times), False


def _come_in_bursts(timestamps: Floats) -> bool:
    gaps = np.diff(timestamps[-_MOST_POINTS:])
    if not len(gaps):
        return False
    usual_gap = median(gaps)
    return bool(usual_gap < gaps.mean() * _BURST_SHARE and usual_gap < _BURST_SECONDS)


def _is_a_clock(logged: Series) -> bool:
    """Return whether this is the time elapsed, as Lightning's `train/time` is. It may begin again with each epoch."""
    changes = np.diff(logged.values)
    rises = int((changes > 0).sum())
    falls = int((changes < 0).sum())
    if rises < _FEWEST_POINTS or rises < _CLOCK_RISES_PER_FALL * falls:
        return False
    # A step time may creep up too, but only a clock starts within a few of its own ticks from zero.
    starts_at_zero = logged.values[0] <= _CLOCK_FIRST_TICKS * median(changes[changes > 0])
    return bool(starts_at_zero or not _PER_STEP_WORDS.intersection(words_of(logged.name)))


def _per_step(series: Series, clock: Floats) -> Series:
    name = f"time between points of {series.name}"
    return Series(name, series.steps[1:], np.diff(clock) / np.maximum(np.diff(series.steps), 1))
