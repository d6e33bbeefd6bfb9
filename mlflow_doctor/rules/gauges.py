"""Readings over time, and when their trend will exhaust a resource."""

import math
import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mlflow_doctor.analysis.curves.setup import planned_steps
from mlflow_doctor.core.diagnosis import Severity
from mlflow_doctor.core.evidence.machine import Usage
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.series import Floats, Series

MINUTE = 60.0
"""In seconds, as all times here are."""
HOUR = 3600.0
"""In seconds."""

_MEGABYTE = 1e6
"""In bytes. MLflow logs memory in this unit."""
_GIGABYTE = 1e9
"""In bytes."""

_MLFLOW_INTERVAL = 10.0
"""MLflow samples its system metrics this many seconds apart by default."""
_BLOCKS = 5
"""A trend must hold in each of this many parts of the run."""
_FEWEST_READINGS = 15
"""Each of those parts needs a few readings."""
_START_UP_SHARE = 1 / 5
"""Memory and disks fill quickly in this first share of the time, as data and models are loaded."""
_SLOWEST_SHARE = 1 / 4
"""Growth is steady if no part is slower than this share of the typical rate."""
_LEVELLED_OFF_SHARE = 1 / 2
"""Growth has levelled off if the last part is slower than this share of the first."""
_HORIZON_FACTOR = 3
"""A run of unknown length is expected to go on for this many times its age, within the next two bounds."""
_LEAST_HORIZON = 2 * HOUR
_MOST_HORIZON = 24 * HOUR
"""A trend says little about what lies more than a day ahead."""
_IMMINENT = 15 * MINUTE
"""With less time left, there may be no further checkpoint."""


@dataclass(frozen=True)
class Gauge:
    """The readings of one quantity, and their times in seconds, oldest first."""

    times: Floats
    values: Floats

    @property
    def minutes(self) -> float:
        if not len(self.times):
            return 0.0
        return float(self.times[-1] - self.times[0]) / MINUTE

    def between(self, start: float, end: float = math.inf) -> "Gauge":
        inside = (self.times >= start) & (self.times <= end)
        return Gauge(self.times[inside], self.values[inside])

    def covers(self, minutes: float) -> bool:
        """Return whether there are enough readings to judge, over at least this long."""
        return len(self.values) >= _FEWEST_READINGS and self.minutes >= minutes


class Device(NamedTuple):
    """What a gauge measures."""

    name: str
    """A GPU's index or a disk's mount point. It is empty for main memory."""
    node: str = ""
    """The machine, if MLflow's system metrics were given a node id."""

    @property
    def on_node(self) -> str:
        if not self.node:
            return ""
        return f" on {self.node}"


def system_metrics(*names: str) -> tuple[str, ...]:
    """Return the patterns by which a rule asks for these system metrics, with or without a node id."""
    return tuple(f"system/{node}{name}" for name in names for node in ("", "*/"))


def sampled(run: Run, kind: str) -> dict[Device, Gauge]:
    """Return our own readings of one kind, by the GPU or the mount that they are of."""
    usage = run.evidence.get(Usage)
    if usage is None:
        return {}
    gauges = {}
    for name, readings in usage.readings.items():
        its_kind, _, device = name.partition(":")
        if its_kind != kind:
            continue
        values = np.array(readings, np.float64)  # None becomes NaN.
        known = np.isfinite(values)
        if known.any():
            times = np.array(usage.times, np.float64)
            gauges[Device(device)] = Gauge(times[known], values[known])
    return gauges


def logged(run: Run, name: str, scale: float = 1.0) -> dict[Device, Gauge]:
    """Return MLflow's system metrics of this name, in which `*` stands for a GPU's index."""
    before, _, after = name.partition("*")
    pattern = re.compile(rf"system/(?:(?P<node>.+)/)?{before}(?P<index>\d*){after}")
    gauges = {}
    for curve in run.curves:
        found = pattern.fullmatch(curve.name)
        if not found:
            continue
        series = curve.finite()
        if not series:
            continue
        times = _times(series)
        order = np.argsort(times, kind="stable")
        device = Device(found["index"], found["node"] or "")
        gauges[device] = Gauge(times[order], series.values[order] * scale)
    return gauges


def _times(system_metric: Series) -> Floats:
    if system_metric.times is None:
        return system_metric.steps.astype(np.float64) * _MLFLOW_INTERVAL
    return system_metric.times


def logged_bytes(run: Run, name: str) -> dict[Device, Gauge]:
    """Return a system metric of memory or disk space in bytes. MLflow logs megabytes, but gigabytes for AMD's GPUs."""
    return logged(run, f"{name}_gigabytes", _GIGABYTE) | logged(run, f"{name}_megabytes", _MEGABYTE)


class Trend(NamedTuple):
    """How fast a gauge has grown, by how much, and over how long."""

    rate: float
    """Growth in a second."""
    growth: float
    seconds: float


def steady_growth(gauge: Gauge) -> Trend | None:
    """Return the trend of a gauge whose floor has risen in each part of the time since start-up, and still rises.

    Floors ignore what is freed again, such as a batch or a rotated checkpoint. A cache that fills levels off.
    """
    start_up = (gauge.times[-1] - gauge.times[0]) * _START_UP_SHARE
    settled = gauge.between(gauge.times[0] + start_up)
    if len(settled.values) < 2 * _BLOCKS:
        return None
    floors = np.array([block.min() for block in np.array_split(settled.values, _BLOCKS)])
    starts = np.array([block[0] for block in np.array_split(settled.times, _BLOCKS)])
    rates = np.diff(floors) / np.diff(starts)
    typical = float(np.median(rates))
    if not math.isfinite(typical):
        return None
    has_paused = rates.min() <= typical * _SLOWEST_SHARE
    has_levelled_off = rates[-1] < rates[0] * _LEVELLED_OFF_SHARE
    if has_paused or has_levelled_off:
        return None
    return Trend(rate=typical, growth=float(floors[-1] - floors[0]), seconds=float(starts[-1] - starts[0]))


def urgency(run: Run, seconds_left: float, elapsed: float) -> Severity:
    """Return a warning if the resource runs out while it is still needed, and critical if that is minutes away."""
    if run.finished:
        if seconds_left < elapsed:  # It lasted, but a run twice as long would not have.
            return Severity.WARNING
        return Severity.INFO
    needed = _time_to_finish(run)
    if needed is None:
        needed = min(max(_HORIZON_FACTOR * elapsed, _LEAST_HORIZON), _MOST_HORIZON)
    if seconds_left > needed:
        return Severity.INFO
    if seconds_left < _IMMINENT:
        return Severity.CRITICAL
    return Severity.WARNING


def _time_to_finish(run: Run) -> float | None:
    """Return the seconds that the remaining steps will take at the pace so far, if the run says how many it plans."""
    loss = run.series("loss")
    last_step = planned_steps(run)
    if not last_step or len(loss) < 2 or loss.times is None:
        return None
    is_on_its_way = loss.steps[0] < loss.steps[-1] <= last_step
    if not is_on_its_way:
        return None
    pace = (loss.times[-1] - loss.times[0]) / (loss.steps[-1] - loss.steps[0])
    return float(pace * (last_step - loss.steps[-1]))
