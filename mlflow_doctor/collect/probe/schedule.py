"""Chooses the steps that are sampled: the first few, then pairs under a time budget, and more after a change."""

from __future__ import annotations

import sys
import time
from collections.abc import Hashable

OPENING_STEPS = 10
"""Always sampled, so that a trial run of this length is enough."""
GLANCE_EVERY = 13
"""Unsampled steps between looks at the dearer signs and at the budget. A prime, so as not to keep time with epochs."""
_PAIR = 2  # some observations compare a step with the one before
_LONGEST_GAP = 32
_LAST_OPENING_PAIR = 17
"""Also always sampled, for what takes longer to be sure of and is still to be reported by step 20."""
_SHARE_OF_TIME = 0.001
_ALLOWANCE, _ALLOWANCE_STEPS = 0.03, 200
"""Seconds, granted over that many steps, so that a short and quick run is sampled to its end."""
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
        self.not_before = 0 if enabled else sys.maxsize
        """`advance` need not be called for an unsampled step before this one."""
        self.signs: set[Hashable] = set()
        self._alarms = 0
        self._report_at = OPENING_STEPS

    def advance(self, step: int) -> bool:
        """Decide about `step`, which begins now. Returns whether there is enough that is new to be judged."""
        if not self.sampling:
            if step <= _LAST_OPENING_PAIR or self._can_afford(step):
                self.sampling, self._until = True, step + _PAIR
            else:
                self.not_before = step + GLANCE_EVERY - step % GLANCE_EVERY
            return False
        self.sampled_steps += 1
        if step <= _LAST_OPENING_PAIR + _PAIR:
            self.spent = 0.0
        if step < self._until:
            return False
        self.sampling = False
        # The gap varies, so that samples do not keep falling on the same batch of each epoch.
        self.not_before = max(step + min(step // 6, _LONGEST_GAP) + self.sampled_steps % 3, _LAST_OPENING_PAIR)
        is_news = step >= self._report_at
        self._report_at = step + step // 2 if is_news else self._report_at
        return is_news

    def _can_afford(self, step: int) -> bool:
        allowance = _ALLOWANCE * min(1, step / _ALLOWANCE_STEPS)
        return self.spent <= max(allowance, _SHARE_OF_TIME * (time.perf_counter() - self._began))

    def notice(self, sign: Hashable, step: int) -> bool:
        """Take a cheap sign of the loop's state. One never seen before starts a run of samples, and returns True."""
        if sign in self.signs or len(self.signs) >= _MOST_SIGNS:
            return False
        self.signs.add(sign)
        is_news = self._enabled and step >= OPENING_STEPS and self._until - step <= _PAIR
        if not is_news or self._alarms >= _ALARMS + step // _STEPS_TO_EARN_AN_ALARM:
            return False
        self._alarms += 1
        self.sampling, self._until, self._report_at = True, step + OPENING_STEPS, step
        return True
