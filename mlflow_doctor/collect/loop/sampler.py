"""Chooses the steps that are sampled: the first few, then pairs now and then, and more on request."""

from __future__ import annotations

import time

OPENING_STEPS = 10
"""These are always sampled, so that a trial run of this length is enough."""
_PAIR = 2
"""Samples come in pairs, because some observations compare a step with the one before."""
_FIRST_PAIR = 17
"""The latest step at which a pair can still add to a report by step 20."""
_LONGEST_GAP = 32
"""The most steps between a pair and the first look at the budget for another."""
_STEPS_BETWEEN_BUDGET_CHECKS = 13
"""This is prime, so that samples do not keep falling on one batch of an epoch."""
_MOST_GROWTH = 1.5
"""Once the run is this many times as long as at its latest sample, a pair is taken whatever it costs.

Otherwise a loop whose samples are dear would pass every rule on its opening steps alone.
"""

_SHARE_OF_TIME = 0.0008
"""The share of the run's time that further pairs may take."""

_FREE_REQUESTS = 5
_STEPS_TO_EARN_A_REQUEST = 2000
_FREE_EXTENSIONS = 50
_STEPS_TO_EARN_AN_EXTENSION = 200

_EARLY_STEPS = 200
_EARLY_GAP = 13
_LATER_GAP = 53
"""The steps between light checks, which cost about half a millisecond each. These are prime too."""


class Sampler:
    """Decides of each step whether it is sampled. One that is not enabled samples none."""

    def __init__(self, is_enabled: bool) -> None:
        self.is_sampling = is_enabled
        self.sampled_steps = 0
        self.spent = 0.0
        """The seconds spent on sampled steps, which the caller adds to."""
        self._is_enabled = is_enabled
        self._began = time.perf_counter()
        self._spent_before_step = 0.0
        self._price = 0.0
        """The seconds that a pair would take, going by the latest sample. A pair is paid for in advance."""
        self._sample_until = OPENING_STEPS
        self._next_pair = 0
        self._stale_at = 0
        self._next_judgement = OPENING_STEPS
        self._is_extension_wanted = False
        self._requests = 0
        self._extensions = 0

    def advance(self, step: int) -> bool:
        """Decide about `step`, which begins now. Return whether there is enough that is new for the rules to run."""
        is_extension_wanted = self._is_extension_wanted
        self._is_extension_wanted = False
        if not self.is_sampling:
            if self._is_enabled and step >= self._next_pair:
                self._try_pair(step)
            return False

        self._count_sample(step)
        if step < self._sample_until:
            return False
        if is_extension_wanted and self._extensions < _FREE_EXTENSIONS + step // _STEPS_TO_EARN_AN_EXTENSION:
            self._extensions += 1
            self._next_judgement = step
            return False

        self.is_sampling = False
        self._stale_at = int(_MOST_GROWTH * step)
        jitter = self.sampled_steps % 3
        self._next_pair = max(step + min(step // 6, _LONGEST_GAP) + jitter, _FIRST_PAIR)
        if step < self._next_judgement:
            return False
        if step < _FIRST_PAIR:
            self._next_judgement = _FIRST_PAIR
        else:
            self._next_judgement = 4 * step
        return True

    def request(self, step: int) -> None:
        """Sample ten steps from this one, unless that is being done already or has been asked for too often."""
        is_being_done = step < OPENING_STEPS or self._sample_until - step > _PAIR
        is_allowed = self._is_enabled and self._requests < _FREE_REQUESTS + step // _STEPS_TO_EARN_A_REQUEST
        if is_allowed and not is_being_done:
            self._requests += 1
            self.is_sampling = True
            self._sample_until = step + OPENING_STEPS
            self._next_judgement = step

    def extend(self) -> None:
        """Sample the next step too, unless that has been asked for too often."""
        self._is_extension_wanted = True

    def has_light_check(self, step: int) -> bool:
        """Return whether the step ends in a `LightCheck`."""
        return self.is_sampling or step == _next_light_check(step)

    def next_check(self, step: int) -> int:
        """Return the first step, from this unsampled one, that has a light check or at which a pair may begin."""
        return min(_next_light_check(step), self._next_pair)

    def _try_pair(self, step: int) -> None:
        if step >= self._stale_at or self._can_afford(step):
            self.is_sampling = True
            self._sample_until = step + _PAIR
        else:
            self._next_pair = min(step + _STEPS_BETWEEN_BUDGET_CHECKS, self._stale_at)

    def _count_sample(self, step: int) -> None:
        self.sampled_steps += 1
        self._price = _PAIR * (self.spent - self._spent_before_step)
        if step <= OPENING_STEPS:  # These are outside the budget, and the first may have compiled a model.
            self.spent = 0.0
            self._began = time.perf_counter()
        self._spent_before_step = self.spent

    def _can_afford(self, step: int) -> bool:
        elapsed = time.perf_counter() - self._began
        return self.spent + self._price < _SHARE_OF_TIME * elapsed


def _next_light_check(step: int) -> int:
    gap = _LATER_GAP
    if step < _EARLY_STEPS:
        gap = _EARLY_GAP
    return step + -step % gap
