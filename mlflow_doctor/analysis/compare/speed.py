"""Whether one run is slower than another, beyond what a busy machine explains."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from mlflow_doctor.analysis.compare.differences import may_differ_in_speed
from mlflow_doctor.core.comparison import Measure, Verdict
from mlflow_doctor.core.evidence.references import RunProfile
from mlflow_doctor.core.series import Floats, Series

_SLOWER = 1.5
"""A slow run takes this many times as long."""
_SHORT_SECONDS = 60
"""A busy neighbour on a shared machine can last all of a run that is shorter than this."""
_SLOWER_IF_SHORT = 2.0
_SLOWER_IF_UNEXPLAINED = 4.0
"""That neighbour is the likelier cause if nothing that bears on speed differs, unless a short run is this slow."""
_LEAST_SECONDS = 1.0
"""A slow run must also take this much longer."""
_STRETCHES = 24
"""Speed is measured over this many stretches of a run, so that one pause does not count."""


@dataclass(frozen=True)
class _Pace:
    """The seconds that a step took in each stretch of a run, and how many steps it had."""

    stretches: Floats
    steps: int

    @property
    def typical(self) -> float:
        return float(np.median(self.stretches))

    @property
    def quickest(self) -> float:
        return float(np.quantile(self.stretches, 0.1))

    @property
    def total(self) -> float:
        return self.typical * self.steps

    def is_slower(self, other: _Pace, ratio: float) -> bool:
        # Other work on the machine only ever adds time, so the quickest stretches must differ too.
        has_slower_steps = self.typical > ratio * other.typical and self.quickest > ratio * other.quickest
        # A larger batch makes each step slower, and the run no longer.
        takes_longer = self.total > max(ratio * other.total, other.total + _LEAST_SECONDS)
        return has_slower_steps and takes_longer


def speed(run: RunProfile, baseline: RunProfile) -> Iterator[Measure]:
    """Yield the time of a step in both runs, if their timestamps or a logged step time tell it."""
    stretches = [_from_timestamps(each.clock) for each in (run, baseline)]
    basis = "median, from the timestamps"
    if not all(map(len, stretches)):
        stretches = [_as_logged(each.step_time) for each in (run, baseline)]
        basis = "median, as logged"
    if not all(map(len, stretches)):
        return
    ours = _Pace(stretches[0], _steps(run))
    theirs = _Pace(stretches[1], _steps(baseline))
    fewest_steps = min(ours.steps, theirs.steps)
    if not (run.finished and baseline.finished):
        ours = replace(ours, steps=fewest_steps)
        theirs = replace(theirs, steps=fewest_steps)

    quicker = min(ours.typical, theirs.typical)
    if quicker * fewest_steps >= _SHORT_SECONDS:
        ratio = _SLOWER
    elif may_differ_in_speed(run, baseline):
        ratio = _SLOWER_IF_SHORT
    else:
        ratio = _SLOWER_IF_UNEXPLAINED

    verdict: Verdict = "same"
    if ours.is_slower(theirs, ratio):
        verdict = "worse"
    elif theirs.is_slower(ours, ratio):
        verdict = "better"
    yield Measure(
        kind="speed",
        name="time per step",
        verdict=verdict,
        value=ours.typical,
        baseline=theirs.typical,
        tolerance=max((ratio - 1) * quicker, _LEAST_SECONDS / max(ours.steps, theirs.steps)),
        basis=basis,
    )


def _steps(run: RunProfile) -> int:
    if run.clock:
        return int(np.ptp(run.clock.steps)) + 1
    return len(run.step_time)


def _from_timestamps(series: Series) -> Floats:
    """Return the seconds of a step in each stretch. There are none if the points were sent in bursts."""
    if series.times is None or len(series) < 4:
        return np.empty(0)
    edges = np.unique(np.linspace(0, len(series) - 1, _STRETCHES + 1).astype(int))
    seconds = np.diff(series.times[edges])
    steps = np.diff(series.steps[edges])
    if (seconds > 0).all() and (steps > 0).all():
        return seconds / steps
    return np.empty(0)


def _as_logged(step_time: Series) -> Floats:
    values = step_time.blocks(_STRETCHES).values
    if "ms" in step_time.name.lower():
        values = values / 1000
    return values[values > 0]
