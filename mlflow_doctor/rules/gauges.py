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
from mlflow_doctor.core.series import Floats

MINUTE, HOUR = 60.0, 3600.0
"""In seconds."""
_MEGABYTE, _GIGABYTE = 1e6, 1e9
"""The units of MLflow's system metrics, in bytes."""
_MLFLOW_INTERVAL = 10.0
"""MLflow samples its system metrics this many seconds apart by default."""
_BLOCKS, _FEWEST_READINGS = 5, 15
"""A trend must hold in each of this many parts of the run, which needs a few readings for each."""
_START_UP_SHARE = 1 / 5
"""Memory and disks fill quickly in this first share of the time, as data and models are loaded."""
_SLOWEST_SHARE = 1 / 4
"""Growth is steady if no part is slower than this share of the typical rate."""
_HORIZON_FACTOR, _LEAST_HORIZON, _MOST_HORIZON = 3, 2 * HOUR, 24 * HOUR
"""A run of unknown length is expected to go on for this many times its age, within these bounds."""
_IMMINENT = 15 * MINUTE
"""With less time left, there may be no further checkpoint."""


@dataclass(frozen=True)
class Gauge:
    times: Floats
    values: Floats

    @property
    def minutes(self) -> float:
        return float(self.times[-1] - self.times[0]) / MINUTE if len(self.times) else 0.0

    def between(self, start: float, end: float = math.inf) -> "Gauge":
        inside = (self.times >= start) & (self.times <= end)
        return Gauge(self.times[inside], self.values[inside])

    def covers(self, minutes: float) -> bool:
        return len(self.values) >= _FEWEST_READINGS and self.minutes >= minutes


class Device(NamedTuple):
    """What a gauge measures."""

    name: str
    """A GPU's index or a disk's mount point. It is empty for main memory."""
    node: str = ""
    """The machine, if MLflow's system metrics were given a node id."""

    @property
    def on_node(self) -> str:
        return f" on {self.node}" if self.node else ""


def system_metrics(*names: str) -> tuple[str, ...]:
    """The patterns by which a rule asks for these system metrics, with or without a node id."""
    return tuple(f"system/{node}{name}" for name in names for node in ("", "*/"))


def sampled(run: Run, kind: str) -> dict[Device, Gauge]:
    """Our own readings of one kind, by the GPU or the mount that they are of."""
    usage = run.evidence.get(Usage)
    if usage is None:
        return {}
    gauges = {}
    for name, readings in usage.readings.items():
        if name.partition(":")[0] == kind:
            values = np.array(readings, np.float64)  # None becomes NaN
            known = np.isfinite(values)
            if known.any():
                times = np.array(usage.times, np.float64)
                gauges[Device(name.partition(":")[2])] = Gauge(times[known], values[known])
    return gauges


def logged(run: Run, name: str, scale: float = 1.0) -> dict[Device, Gauge]:
    """MLflow's system metrics of this name, in which `*` stands for a GPU's index."""
    before, _, after = name.partition("*")
    pattern = re.compile(rf"system/(?:(?P<node>.+)/)?{before}(?P<index>\d*){after}")
    gauges = {}
    for series in run.curves:
        if (found := pattern.fullmatch(series.name)) and (series := series.finite()):
            times = series.steps.astype(np.float64) * _MLFLOW_INTERVAL if series.times is None else series.times
            order = np.argsort(times, kind="stable")
            gauges[Device(found["index"], found["node"] or "")] = Gauge(times[order], series.values[order] * scale)
    return gauges


def logged_bytes(run: Run, name: str) -> dict[Device, Gauge]:
    """A system metric of memory or disk space. MLflow logs megabytes, except for the gigabytes of AMD's GPUs."""
    return logged(run, f"{name}_gigabytes", _GIGABYTE) | logged(run, f"{name}_megabytes", _MEGABYTE)


class Trend(NamedTuple):
    rate: float
    """Growth in a second."""
    growth: float
    seconds: float


def steady_growth(gauge: Gauge) -> Trend | None:
    """The growth of a gauge whose floor has risen in each part of the time since start-up, and has not levelled off.

    Floors ignore what is freed again, such as a batch or a rotated checkpoint. A cache that fills levels off.
    """
    settled = gauge.between(gauge.times[0] + (gauge.times[-1] - gauge.times[0]) * _START_UP_SHARE)
    if len(settled.values) < 2 * _BLOCKS:
        return None
    floors = np.array([block.min() for block in np.array_split(settled.values, _BLOCKS)])
    starts = np.array([block[0] for block in np.array_split(settled.times, _BLOCKS)])
    rates = np.diff(floors) / np.diff(starts)
    typical = float(np.median(rates))
    if not math.isfinite(typical) or rates.min() <= typical * _SLOWEST_SHARE or rates[-1] < rates[0] / 2:
        return None
    return Trend(typical, float(floors[-1] - floors[0]), float(starts[-1] - starts[0]))


def urgency(run: Run, seconds_left: float, elapsed: float) -> Severity:
    """A warning if the resource runs out while it is still needed, and critical if that is minutes away."""
    if run.finished:  # it lasted, but a run twice as long would not have
        return Severity.WARNING if seconds_left < elapsed else Severity.INFO
    needed = _time_to_finish(run)
    if needed is None:
        needed = min(max(_HORIZON_FACTOR * elapsed, _LEAST_HORIZON), _MOST_HORIZON)
    if seconds_left > needed:
        return Severity.INFO
    return Severity.CRITICAL if seconds_left < _IMMINENT else Severity.WARNING


def _time_to_finish(run: Run) -> float | None:
    loss, last_step = run.series("loss"), planned_steps(run)
    if not last_step or len(loss) < 2 or loss.times is None or not loss.steps[0] < loss.steps[-1] <= last_step:
        return None
    pace = (loss.times[-1] - loss.times[0]) / (loss.steps[-1] - loss.steps[0])
    return float(pace * (last_step - loss.steps[-1]))
