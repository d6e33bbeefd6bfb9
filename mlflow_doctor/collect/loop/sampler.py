"""Chooses the steps that are sampled: the first few, then pairs under a time budget, and more on request."""

from __future__ import annotations

import math
import sys
import time

OPENING_STEPS = 10
"""These are always sampled, so that a trial run of this length is enough."""
_PAIR = 2
"""Samples come in pairs, because some observations compare a step with the one before."""
_LONGEST_GAP = 32
_FIRST_PAIR = 17
"""The latest step at which a pair can still add to a report by step 20."""
_BUDGET_CHECK_STEPS = 13
"""Steps until the clock is read again. It is prime, so that samples do not keep falling on one batch of an epoch."""
_EARLY_GAP, _EARLY_STEPS, _LATER_GAP = 13, 200, 53
"""Steps between light checks, which cost about half a millisecond each. These are prime too."""
_SHARE_OF_TIME = 0.0008
_QUICK_STEP, _ALLOWANCE, _ALLOWANCE_STEPS = 0.02, 0.03, 200
"""A loop of quicker steps would get next to no samples from that share. It gets up to this many seconds more over that
many steps, and as much again each time its length doubles."""
_REQUESTS, _STEPS_TO_EARN_A_REQUEST = 5, 2000
_EXTENSIONS, _STEPS_TO_EARN_AN_EXTENSION = 50, 200


class Sampler:
    def __init__(self, enabled: bool) -> None:
        self.sampling = self._enabled = enabled
        self.sampled_steps = 0
        self.spent = 0.0
        """Seconds spent on sampled steps, which the caller adds to."""
        self.not_before = 0 if enabled else sys.maxsize
        """The earliest step at which a pair may begin."""
        self.wants_another = False
        """Set by an observer that needs the next step too."""
        self._price = 0.0
        """The seconds that the latest pair took. The next pair is paid for in advance."""
        self._spent_before = 0.0
        self._began = time.perf_counter()
        self._until = self._check_at = OPENING_STEPS
        self._requests = self._extensions = 0

    def advance(self, step: int) -> bool:
        """Decide about `step`, which begins now. Returns whether there is enough that is new for the rules to run."""
        wants_another, self.wants_another = self.wants_another, False
        if not self.sampling:
            if self.is_due(step):
                self.sampling, self._until = True, step + _PAIR
            return False
        self.sampled_steps += 1
        self._price, self._spent_before = _PAIR * (self.spent - self._spent_before), self.spent
        if step <= OPENING_STEPS:  # The opening steps are outside the budget, and the first may have compiled a model.
            self.spent, self._spent_before, self._began = 0.0, 0.0, time.perf_counter()
        if step < self._until:
            return False
        if wants_another and self._extensions < _EXTENSIONS + step // _STEPS_TO_EARN_AN_EXTENSION:
            self._extensions, self._check_at = self._extensions + 1, step
            return False
        self.sampling = False
        self.not_before = max(step + min(step // 6, _LONGEST_GAP) + self.sampled_steps % 3, _FIRST_PAIR)
        has_enough = step >= self._check_at
        if has_enough:
            self._check_at = _FIRST_PAIR if step < _FIRST_PAIR else 4 * step
        return has_enough

    def is_due(self, step: int) -> bool:
        """Whether a pair of samples may begin at `step`."""
        if step >= self.not_before and not self._can_afford(step):
            self.not_before = step + _BUDGET_CHECK_STEPS
        return step >= self.not_before

    def next_check(self, step: int) -> int:
        """The first step, from this unsampled one, that has a light check or after which a pair may begin."""
        return step if self.is_due(step + 1) else min(_next_light_check(step), self.not_before - 1)

    def has_light_check(self, step: int) -> bool:
        return self.sampling or step == _next_light_check(step)

    def _can_afford(self, step: int) -> bool:
        elapsed = time.perf_counter() - self._began
        quickness = max(0.0, 1 - elapsed / max(1, step - OPENING_STEPS) / _QUICK_STEP)
        allowance = _ALLOWANCE * quickness * math.log2(1 + step / _ALLOWANCE_STEPS)
        return self.spent < max(0.0, _SHARE_OF_TIME * elapsed - self._price) + allowance

    def request(self, step: int) -> None:
        """Sample ten steps from this one, unless that is being done already or has been asked for too often."""
        is_new = self._enabled and step >= OPENING_STEPS and self._until - step <= _PAIR
        if is_new and self._requests < _REQUESTS + step // _STEPS_TO_EARN_A_REQUEST:
            self._requests += 1
            self.sampling, self._until, self._check_at = True, step + OPENING_STEPS, step


def _next_light_check(step: int) -> int:
    return step + -step % (_EARLY_GAP if step < _EARLY_STEPS else _LATER_GAP)
