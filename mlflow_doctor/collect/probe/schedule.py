"""Chooses the steps that are sampled: the first few, then pairs under a time budget, and more after a change."""

from __future__ import annotations

import time
from collections.abc import Hashable

OPENING_STEPS = 10
"""Always sampled, so that a trial run of this length is enough."""
_PAIR = 2  # some observations compare a step with the one before
_LONGEST_GAP = 20
_ALWAYS_BEFORE = 20
_SHARE_OF_TIME = 0.002
_ALLOWANCE = 0.04  # seconds; lets a short, quick run be sampled to its end
_ALARMS = 5
_STEPS_TO_EARN_AN_ALARM = 2000
_MOST_SIGNS = 256


class Schedule:
    def __init__(self, enabled: bool) -> None:
        self.sampling = self._enabled = enabled
        self.sampled_steps = 0
        self.spent = 0.0
        """Seconds spent on sampling, which whoever samples adds to."""
        self._began = time.perf_counter()
        self._until = OPENING_STEPS
        self._not_before = 0
        self._signs: set[Hashable] = set()
        self._alarms = 0
        self._report_at = OPENING_STEPS

    def advance(self, step: int) -> bool:
        """Decide about `step`, which begins now. Returns whether there is enough that is new to be judged."""
        was_sampling = self.sampling
        self.sampled_steps += was_sampling
        if step == OPENING_STEPS:
            self.spent = 0.0
        if step >= self._until:
            if was_sampling:
                self.sampling = False
                # The gap varies, so that samples do not keep falling on the same batch of each epoch.
                gap = min(step // 8, _LONGEST_GAP) + self.sampled_steps % 3
                self._not_before = max(step + gap, _ALWAYS_BEFORE - 1 - _PAIR)
            if self._enabled and step >= self._not_before and (step < _ALWAYS_BEFORE or self._can_afford()):
                self.sampling, self._until = True, step + _PAIR
        if was_sampling and not self.sampling and step >= self._report_at:
            self._report_at = step + step // 2
            return True
        return False

    def _can_afford(self) -> bool:
        return self.spent <= _ALLOWANCE + _SHARE_OF_TIME * (time.perf_counter() - self._began)

    def notice(self, sign: Hashable, step: int) -> None:
        """Take a cheap sign of the loop's state. One never seen before starts a run of samples at once."""
        if sign in self._signs or len(self._signs) >= _MOST_SIGNS:
            return
        self._signs.add(sign)
        is_news = self._enabled and step >= OPENING_STEPS and self._until - step <= _PAIR
        if is_news and self._alarms < _ALARMS + step // _STEPS_TO_EARN_AN_ALARM:
            self._alarms += 1
            self.sampling, self._until, self._report_at = True, step + OPENING_STEPS, step
