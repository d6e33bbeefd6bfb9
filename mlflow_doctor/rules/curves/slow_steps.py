from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.roles import words_of
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.series import Series, median
from mlflow_doctor.core.text import duration
from mlflow_doctor.rules.phases import phase_that_grew

_CLOCK_RISES_PER_FALL = 4
"""A step time falls as often as it rises. A clock falls only when it is set back."""
_CLOCK_FIRST_TICKS = 3
"""The first reading of a clock includes start-up, so it may be this many of its later increases."""
_PER_STEP_WORDS = frozenset({"step", "iter", "iteration", "it", "batch", "epoch", "update"})
_FEWEST_POINTS, _MOST_POINTS = 10, 200
"""A pace is taken over enough points to outlast an evaluation, and few enough to stay cheap."""
_EARLY_SHARE, _RECENT_SHARE = 1 / 3, 1 / 10
"""The usual pace is that of the first share of the run, and the present pace that of the last."""
_RATIO = 2.5
"""Another job on a shared machine can double the step time, which the user cannot mend."""
_MOSTLY_SLOW = 0.9
"""Evaluations and checkpoints slow down far less than this share of the steps."""
_LOST_IF_LOGGED, _LOST_IF_INFERRED = 2.0, 30.0
"""Seconds that must have been lost. Timestamps also count whatever else the script and the machine were doing."""
_BURST_SHARE, _BURST_SECONDS = 1 / 20, 0.01
"""Points come in bursts when their median gap is under this share of the mean gap, and this short."""
_MILLISECOND = 1e-3
"""In seconds."""


@dataclass
class SlowSteps(Detector):
    """Steps take much longer than they did earlier in the run.

    A lasting slowdown means a throttled GPU, a starved data loader, swapping, or something that grows with each
    step. The step time is the logged one or, failing that, the time between logged losses. Nearly all of the
    last ten points or more must be slow, so slow first steps, evaluations and checkpoints do not count.
    Metrics that are sent in bursts say nothing of speed, and are skipped.

    Bad:

        seen = torch.cat([seen, outputs.detach()])  # copies more on every step

    Mended:

        seen.append(outputs.detach())  # joined once, after the epoch
    """

    rule = "slow-steps"
    uses = ("step_time", "loss")
    ratio: float | None = None
    """A plain limit: warn at this many times the earlier step time. By default 2.5, once real time has been lost."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        times, is_logged = _step_times(run)
        if len(times) < 2 * _FEWEST_POINTS:
            raise NotChecked("too few points")
        usual = times[: max(_FEWEST_POINTS, int(len(times) * _EARLY_SHARE))].blocks(_MOST_POINTS).median()
        recent = times.tail(max(_FEWEST_POINTS, min(int(len(times) * _RECENT_SHARE), _MOST_POINTS)))
        limit = usual * (self.ratio or _RATIO)
        if not usual > 0 or (recent.values > limit).mean() < _MOSTLY_SLOW:
            return
        now = recent.median()
        # The slowdown began where slow points outnumber quick ones the most, counting back from the end.
        is_slow = times.values > (usual + min(now, 2 * limit)) / 2
        surplus = np.cumsum(np.where(is_slow, 1, -1)[::-1])
        slow = times.tail(int(surplus.argmax()) + 1)
        lost = (now - usual) * max(len(slow), int(slow.steps[-1] - slow.steps[0]))
        if self.ratio is None and lost < (_LOST_IF_LOGGED if is_logged else _LOST_IF_INFERRED):
            return
        yield self.diagnose(
            Severity.WARNING,
            f"Steps have become {now / usual:.1f} times slower",
            step=slow.steps[0],
            confidence=0.85 if is_logged else 0.7,
            explanation=f"At this pace the rest of the run costs {now / usual:.1f} times as much.",
            evidence=[
                Evidence(times.name, f"{duration(usual)} a step at first, {duration(now)} since step {slow.steps[0]}"),
                *phase_that_grew(run),
            ],
            suggestions=[
                "Run nvidia-smi -q -d PERFORMANCE for throttling, and look for another job on the machine.",
                "Look for something that grows: a list of tensors, a graph kept without detach(), memory in swap.",
            ],
            lost_seconds=lost,
        )


def _step_times(run: Run) -> tuple[Series, bool]:
    """Seconds per step, and whether the user logged them."""
    logged, loss = run.series("step_time").finite(), run.series("loss")
    if logged:
        in_seconds = logged.values * _MILLISECOND if "ms" in words_of(logged.name) else logged.values
        if _is_a_clock(logged):
            return _per_step(logged, in_seconds), True
        return Series(logged.name, logged.steps, in_seconds), logged.name in run.metrics
    if loss.times is None:
        raise NotChecked("no step time or timestamps were logged")
    gaps = np.diff(loss.times[-_MOST_POINTS:])
    if len(gaps) and median(gaps) < gaps.mean() * _BURST_SHARE and median(gaps) < _BURST_SECONDS:
        raise NotChecked("metrics were sent in bursts, so their timestamps say nothing of speed")
    return _per_step(loss, loss.times), False


def _is_a_clock(logged: Series) -> bool:
    """Whether this is the time elapsed, as Lightning's `train/time` is. It may begin again with each epoch."""
    changes = np.diff(logged.values)
    rises, falls = int((changes > 0).sum()), int((changes < 0).sum())
    if rises < _FEWEST_POINTS or rises < _CLOCK_RISES_PER_FALL * falls:
        return False
    # A step time may creep up too, but only a clock starts within a few of its own ticks from zero.
    starts_at_zero = logged.values[0] <= _CLOCK_FIRST_TICKS * median(changes[changes > 0])
    return bool(starts_at_zero or not _PER_STEP_WORDS.intersection(words_of(logged.name)))


def _per_step(series: Series, clock: np.ndarray) -> Series:
    name = f"time between points of {series.name}"
    return Series(name, series.steps[1:], np.diff(clock) / np.maximum(np.diff(series.steps), 1))
