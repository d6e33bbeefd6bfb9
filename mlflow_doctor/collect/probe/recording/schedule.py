"""Chooses the steps that are sampled: the first few, then pairs under a time budget, and more after a change."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Hashable

OPENING_STEPS = 10
"""Always sampled, so that a trial run of this length is enough."""
_PAIR = 2  # some observations compare a step with the one before
_LONGEST_GAP = 32
_FIRST_PAIR = 17
"""The latest at which it can add to a report by step 20."""
_SHARE_OF_TIME = 0.0008
_QUICK_STEP = 0.02
_ALLOWANCE, _ALLOWANCE_STEPS = 0.03, 200
"""A loop of quicker steps would get next to no samples from that share. It gets up to this many seconds more over that
many steps, and as much again each time its length doubles."""
_ALARMS, _FOLLOW_UPS = 5, 50
_STEPS_TO_EARN_AN_ALARM, _STEPS_TO_EARN_A_FOLLOW_UP = 2000, 200
_MOST_SIGNS = 256


def steps_until_glance(step: int) -> int:
    """Until the dearer signs and the budget are looked at. The gaps are prime, so as not to keep time with epochs."""
    return -step % (13 if step <= 104 else 31 if step <= 403 else 61)


class Schedule:
    def __init__(self, enabled: bool) -> None:
        self.sampling = self._enabled = enabled
        self.sampled_steps = 0
        self.spent = 0.0
        """Seconds spent on sampling, which whoever samples adds to."""
        self._price = 0.0
        """Of the latest pair. The next is paid for in advance."""
        self._spent_before = 0.0
        self._began = time.perf_counter()
        self._until = OPENING_STEPS
        self.not_before = 0 if enabled else sys.maxsize
        """`advance` need not be called for an unsampled step before this one."""
        self._signs: set[Hashable] = set()
        self._alarms = self._follow_ups = 0
        self._report_at = OPENING_STEPS

    def advance(self, step: int, saw_something_new: bool) -> bool:
        """Decide about `step`, which begins now. Returns whether there is enough that is new to be judged."""
        if not self.sampling:
            if self._can_afford(step):
                self.sampling, self._until = True, step + _PAIR
            else:
                self.not_before = step + 1 + steps_until_glance(step + 1)
            return False
        self.sampled_steps += 1
        self._price, self._spent_before = _PAIR * (self.spent - self._spent_before), self.spent
        if step <= OPENING_STEPS:  # which has a budget of its own, and whose first step may have compiled the model
            self.spent, self._spent_before, self._began = 0.0, 0.0, time.perf_counter()
        if step < self._until:
            return False
        if saw_something_new and self._follow_ups < _FOLLOW_UPS + step // _STEPS_TO_EARN_A_FOLLOW_UP:
            self._follow_ups, self._report_at = self._follow_ups + 1, step
            return False
        self.sampling = False
        # The gap varies, so that samples do not keep falling on the same batch of each epoch.
        self.not_before = max(step + min(step // 6, _LONGEST_GAP) + self.sampled_steps % 3, _FIRST_PAIR)
        is_news = step >= self._report_at
        if is_news:
            self._report_at = _FIRST_PAIR if step < _FIRST_PAIR else 4 * step
        return is_news

    def _can_afford(self, step: int) -> bool:
        elapsed = time.perf_counter() - self._began
        quickness = max(0.0, 1 - elapsed / max(1, step - OPENING_STEPS) / _QUICK_STEP)
        allowance = _ALLOWANCE * quickness * math.log2(1 + step / _ALLOWANCE_STEPS)
        return self.spent < max(0.0, _SHARE_OF_TIME * elapsed - self._price) + allowance

    def notice(self, sign: Hashable, step: int) -> bool:
        """Take a cheap sign of the loop's state. One never seen before starts a run of samples, and returns True."""
        if sign in self._signs or len(self._signs) >= _MOST_SIGNS:
            return False
        self._signs.add(sign)
        is_news = self._enabled and step >= OPENING_STEPS and self._until - step <= _PAIR
        if not is_news or self._alarms >= _ALARMS + step // _STEPS_TO_EARN_AN_ALARM:
            return False
        self._alarms += 1
        self.sampling, self._until, self._report_at = True, step + OPENING_STEPS, step
        return True
