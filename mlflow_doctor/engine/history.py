"""The points of a run as they arrive. Appending is O(1), and says when a full check is due."""

from __future__ import annotations

import copy
import math
from array import array

import numpy as np

from mlflow_doctor.core.roles import recognise
from mlflow_doctor.core.series import Series
from mlflow_doctor.core.summary import Summary
from mlflow_doctor.engine.ruleset import RuleSet

_BAND_POINTS = 48
"""The running spread is that of this many recent points, and is renewed as often."""
_LEAST_RISE = {"loss": 0.5, "grad_norm": 4.0, "lr": 1.0, "step_time": 2.0}
"""By role, the share of its usual level by which a value may rise and still be usual."""
_MOST_ALARMS = 6
"""Checks that odd values may force. One is earned back with each interval, which keeps a wild run linear."""


def _interval(count: int) -> int:
    """Return the points until the next check. It is a share of the history, so all checks together cost O(n)."""
    if count < 1000:
        return max(1, count // 10)
    if count < 100_000:
        return count // 3
    return count


class Track:
    """One metric. `steps`, `values` and `times` take 24 bytes a point, and stay empty if no rule asks for it."""

    __slots__ = (
        "check_at",
        "gap",
        "high",
        "kept",
        "low",
        "name",
        "renew_at",
        "state",
        "states_seen",
        "steps",
        "summarised",
        "summary",
        "times",
        "values",
    )

    def __init__(self, name: str, role: str | None, kept: bool) -> None:
        self.name = name
        self.kept = kept
        self.steps = array("q")
        self.values = array("d")
        self.times = array("d")
        self.summary = Summary(role)
        self.summarised = 0
        self.low = -math.inf
        self.high = math.inf
        self.state = "usual"
        self.states_seen = {"usual"}
        self.check_at = 1
        self.renew_at = 1
        self.gap = math.inf
        """The points until the next check, while an odd value is being followed up."""

    def renew_band(self) -> None:
        """Set the band of usual values. NaN and infinity are never inside it, nor is zero after other values."""
        recent = sorted(filter(math.isfinite, self.values[-_BAND_POINTS:]))
        self.renew_at = min(self.check_at, len(self.values) + _BAND_POINTS)
        if len(recent) < 5 or self.summary.role is None:
            return
        middle = recent[len(recent) // 2]
        # A second-largest value, so that one spike does not hide the next.
        reach = 3 * (recent[-2] - middle)
        least = _LEAST_RISE.get(self.summary.role, _LEAST_RISE["loss"]) * abs(middle)
        self.high = middle + max(reach, least, math.ulp(0))
        if recent[0] > 0:
            self.low = recent[0] / 20
        else:
            self.low = -math.inf
        if self.state != "usual" and self.low < self.values[-1] < self.high:
            self.state = "usual"

    def state_of(self, value: float) -> str:
        if not math.isfinite(value):
            return "non-finite"
        if value == 0:
            return "zero"
        if value >= self.high:
            return "high"
        return "low"

    def schedule_next_check(self) -> None:
        count = len(self.values)
        self.check_at = count + int(min(self.gap, _interval(count)))
        if self.gap >= min(_interval(count), 16):
            self.gap = math.inf
        elif count < 10_000:
            self.gap *= 2
        else:  # A check of a long history is dear, so an odd value gets only one more.
            self.gap *= 16
        self.renew_band()

    def snapshot(self) -> Series:
        """Return a copy of the points, because an array that lends its memory cannot grow."""
        steps = np.array(self.steps)
        values = np.array(self.values)
        times = np.array(self.times)
        self.summary.extend(steps[self.summarised :], values[self.summarised :])
        self.summarised = len(values)
        for points in (steps, values, times):
            points.flags.writeable = False  # One rule must not change what the next one sees.
        if np.isnan(times).any():
            return Series(self.name, steps, values)
        return Series(self.name, steps, values, times)


class History:
    """The tracks of all the metrics of a run. It is not thread-safe, so its owner locks it."""

    def __init__(self, rules: RuleSet) -> None:
        self._rules = rules
        self._tracks: dict[str, Track] = {}
        self._alarms_left = _MOST_ALARMS
        self._earns_alarm_at = 0
        self.due = False
        """Enough has been added for a full check."""
        self.alarmed = False
        """A value was odd enough that the check should not wait."""

    def append(self, name: str, step: int, value: float, time: float) -> None:
        track = self._tracks.get(name) or self._open(name)
        if not track.kept:
            track.summary.add(step, value)
            if track.summary.non_finite == 1 and not math.isfinite(value):
                self.due = True
            return
        values = track.values
        try:
            track.steps.append(step)
            values.append(value)
            track.times.append(time)
        except BaseException:  # Ctrl-C between two of these would shift every later point.
            del track.steps[len(track.times) :], values[len(track.times) :]
            raise
        if not track.low < value < track.high:
            self._unusual(track, value)
        if len(values) >= track.renew_at:
            self.due = self.due or len(values) >= track.check_at
            track.renew_band()

    def _unusual(self, track: Track, value: float) -> None:
        state = track.state_of(value)
        if state == track.state:
            return
        track.state = state
        if state in track.states_seen:
            if not self._alarms_left:
                return
            self._alarms_left -= 1
        track.states_seen.add(state)
        track.gap = 1  # What follows tells a spike from a divergence, so check again soon, then ever later.
        self.due = True
        self.alarmed = True

    def extend(self, series: Series) -> None:
        track = self._tracks.get(series.name) or self._open(series.name)
        self.due = True
        if not track.kept:
            track.summary.extend(series.steps, series.values)
            return
        times = series.times
        if times is None:
            times = np.full(len(series), np.nan)
        track.steps.frombytes(np.asarray(series.steps, np.int64).tobytes())
        track.values.frombytes(np.asarray(series.values, np.float64).tobytes())
        track.times.frombytes(np.asarray(times, np.float64).tobytes())

    def rebase(self, stored: Series) -> None:
        """Take a store's history of a metric, followed by our points that have not reached the store yet."""
        track = self._tracks.pop(stored.name, None)
        self.extend(stored)
        if track and track.kept and len(stored):
            ours = track.snapshot()
            later = ours.steps > stored.steps[-1]
            if ours.times is not None and stored.times is not None:
                # Our clock reading comes just after the store's, for the same point.
                is_last_stored = (ours.steps == stored.steps[-1]) & (ours.values == stored.values[-1])
                already = np.flatnonzero(is_last_stored | (ours.times <= stored.times[-1]))
                later = np.arange(len(ours)) > already.max(initial=-1)
            self.extend(ours[later])

    def last_step(self, name: str) -> int | None:
        """Return the highest step that was seen of a kept metric."""
        track = self._tracks.get(name)
        if track is None or not track.steps:
            return None
        return int(np.array(track.steps).max())

    def adopt_summary(self, name: str, summary: Summary) -> None:
        """Stand in for a metric whose points no rule wants, and which were therefore not read."""
        track = self._tracks.get(name) or self._open(name)
        if not track.kept and not track.summary.count:
            track.summary = summary

    @property
    def has_points(self) -> bool:
        return bool(self._tracks)

    def wants(self, name: str) -> bool:
        return self._rules.wants(name, recognise(name, self._rules.config.roles).role)

    def reconsider(self, rules: RuleSet) -> None:
        """Begin to keep the points that these rules ask for."""
        self._rules = rules
        for track in self._tracks.values():
            track.kept = track.kept or self.wants(track.name)

    def _open(self, name: str) -> Track:
        role = recognise(name, self._rules.config.roles).role
        track = self._tracks[name] = Track(name, role, self._rules.wants(name, role))
        return track

    def snapshot(self) -> tuple[list[Series], dict[str, Summary]]:
        series = [track.snapshot() for track in self._tracks.values() if track.kept]
        return series, {name: copy.copy(track.summary) for name, track in self._tracks.items()}

    def schedule_next_check(self) -> None:
        points = sum(len(track.values) for track in self._tracks.values())
        if points >= self._earns_alarm_at:
            self._alarms_left = min(_MOST_ALARMS, self._alarms_left + 1)
            self._earns_alarm_at = points + _interval(points)
        self.due = False
        self.alarmed = False
        for track in self._tracks.values():
            if track.kept:
                track.schedule_next_check()
