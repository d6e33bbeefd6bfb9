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
_MOST_ALARMS = 6
"""Checks that odd values may force. One is earned back with each interval, which keeps a wild run linear."""


def _interval(count: int) -> int:
    """The points until the next check: a share of the history, so that all checks together cost O(n)."""
    return max(1, count // 10) if count < 1000 else count // 3 if count < 100_000 else count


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
        self.name, self.kept = name, kept
        self.steps, self.values, self.times = array("q"), array("d"), array("d")
        self.summary = Summary(role)
        self.summarised = 0
        self.low, self.high = -math.inf, math.inf
        self.state, self.states_seen = "usual", {"usual"}
        self.check_at = self.renew_at = 1
        self.gap = math.inf

    def renew_band(self) -> None:
        """Values strictly inside the band are usual. NaN and infinity never are, nor is zero after other values."""
        recent = sorted(filter(math.isfinite, self.values[-_BAND_POINTS:]))
        self.renew_at = min(self.check_at, len(self.values) + _BAND_POINTS)
        if len(recent) < 5 or self.summary.role is None:
            return
        middle = recent[len(recent) // 2]
        # A second-largest value, so that one spike does not hide the next.
        reach = 3 * (recent[-2] - middle)
        least = {"grad_norm": 4.0, "lr": 1.0, "step_time": 2.0}.get(self.summary.role, 0.5) * abs(middle)
        self.high = middle + max(reach, least, math.ulp(0))
        self.low = recent[0] / 20 if recent[0] > 0 else -math.inf
        if self.state != "usual" and self.low < self.values[-1] < self.high:
            self.state = "usual"

    def state_of(self, value: float) -> str:
        if not math.isfinite(value):
            return "non-finite"
        return "zero" if value == 0 else "high" if value >= self.high else "low"

    def snapshot(self) -> Series:
        """A copy, because an array that lends its memory cannot grow."""
        steps, values, times = np.array(self.steps), np.array(self.values), np.array(self.times)
        self.summary.extend(steps[self.summarised :], values[self.summarised :])
        self.summarised = len(values)
        for points in (steps, values, times):
            points.flags.writeable = False  # One rule must not change what the next one sees.
        return Series(self.name, steps, values, None if np.isnan(times).any() else times)


class History:
    """Not thread-safe: its owner locks."""

    def __init__(self, rules: RuleSet) -> None:
        self._rules = rules
        self._tracks: dict[str, Track] = {}
        self._alarms_left, self._earns_alarm_at = _MOST_ALARMS, 0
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
        except BaseException:  # Ctrl-C between two of these would shift every later point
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
        self.due = self.alarmed = True

    def extend(self, series: Series) -> None:
        track = self._tracks.get(series.name) or self._open(series.name)
        self.due = True
        if not track.kept:
            track.summary.extend(series.steps, series.values)
            return
        times = np.full(len(series), np.nan) if series.times is None else series.times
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
        """The highest step that was seen of a kept metric."""
        track = self._tracks.get(name)
        return int(np.array(track.steps).max()) if track and track.steps else None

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
        self.due = self.alarmed = False
        for track in self._tracks.values():
            if track.kept:
                count = len(track.values)
                track.check_at = count + int(min(track.gap, _interval(count)))
                track.gap = (
                    track.gap * (2 if count < 10_000 else 16) if track.gap < min(_interval(count), 16) else math.inf
                )
                track.renew_band()
