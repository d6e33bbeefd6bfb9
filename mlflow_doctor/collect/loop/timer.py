"""Divides a loop's time between its phases, from a reading of the clock at each boundary."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from threading import get_ident
from time import perf_counter
from typing import Protocol

from mlflow_doctor.core.evidence.time import CHECKPOINT, LOGGING, OTHER, PHASES, Stretch

_MOST_STRETCHES = 48
_Totals = tuple[int, dict[str, float]]
"""A count of steps, and the seconds in each phase up to then."""


class DeviceClock(Protocol):
    """Times some steps on a device that works behind the host. None of its methods raises or waits."""

    is_timing: bool

    def mark(self, ended: str | None, now: float) -> None:
        """With None, the time since the last mark goes with the next interval that is not logging."""

    def end_step(self, now: float, seconds: dict[str, float]) -> None:
        """Move time between the phases of `seconds`, as far as the device's readings have arrived."""

    def discard(self) -> None: ...


class PhaseTimer:
    def __init__(self, catch_up: Callable[[], None] = lambda: None) -> None:
        """`catch_up` makes the marks that have been put off."""
        self._catch_up = catch_up
        self.phase = OTHER
        self.seconds = dict.fromkeys(PHASES, 0.0)
        self.steps = -1
        """Those that were timed. The first is not, since it holds the job's start-up."""
        self.logging_calls = self.synchronous_calls = 0
        self.longest_pause = 0.0
        self.device: DeviceClock | None = None
        self.thread = get_ident()
        """The one that trains."""
        self.since = perf_counter()
        """When the loop last moved."""
        self._carried = 0.0
        self._totals: list[_Totals] = []
        self._width = 1

    def mark(self, ended: str, begun: str, now: float | None = None) -> float:
        """Charge the time since the last mark to the phase `ended`, and return it."""
        now = now or perf_counter()
        elapsed = now - self.since + self._carried
        self.seconds[ended] += elapsed
        self.phase, self.since, self._carried = begun, now, 0.0
        if elapsed > self.longest_pause:
            self.longest_pause = elapsed
        if self.device is not None and self.device.is_timing:
            self.device.mark(ended, now)
        return elapsed

    def begin(self, phase: str) -> float:
        return self.mark(self.phase, phase)

    def note_saving(self) -> None:
        """The whole gap between two steps counts, since much of a checkpoint is written by code that is not hooked."""
        if self.phase == OTHER:
            self.phase = CHECKPOINT

    def skip(self) -> None:
        """Leave out the time since the last mark, because calls were missed in it."""
        self.phase, self.since, self._carried = OTHER, perf_counter(), 0.0
        if self.device is not None:
            self.device.discard()

    def end_step(self) -> None:
        self.steps += 1
        if not self.steps:
            self.seconds, self.longest_pause = dict.fromkeys(PHASES, 0.0), 0.0
        if self.device is not None:
            self.device.end_step(self.since, self.seconds)
        if not self.steps % self._width:
            totals = [*self._totals, (self.steps, dict(self.seconds))]
            if len(totals) > _MOST_STRETCHES:
                totals, self._width = totals[::2], 2 * self._width
            self._totals = totals

    def begin_logging(self) -> str | None:
        """Returns what to give to `end_logging`, or None if this call of MLflow's does not hold the loop up."""
        if self.thread != get_ident() or self.phase == LOGGING:
            return None
        self._catch_up()
        phase, now = self.phase, perf_counter()
        self.phase, self.since, self._carried = LOGGING, now, self._carried + now - self.since
        if self.device is not None and self.device.is_timing:
            self.device.mark(None, now)
        return phase

    def end_logging(self, phase: str, is_synchronous: bool) -> None:
        carried, self._carried = self._carried, 0.0
        self.mark(LOGGING, phase)
        self._carried = carried
        self.logging_calls += 1
        self.synchronous_calls += is_synchronous

    def stretches(self) -> list[Stretch]:
        if self.steps < 1:
            return []
        totals = [*(each for each in self._totals if each[0] < self.steps), (self.steps, dict(self.seconds))]
        return [between(before, after) for before, after in itertools.pairwise(totals)]


def between(before: _Totals, after: _Totals) -> Stretch:
    """A correction from the device is an estimate, and may take a phase below zero. The total stays as it was."""
    spent = {phase: seconds - before[1].get(phase, 0.0) for phase, seconds in after[1].items()}
    kept = {phase: seconds for phase, seconds in spent.items() if seconds > 0}
    scale = max(0.0, sum(spent.values())) / (sum(kept.values()) or 1.0)
    return Stretch(after[0], after[0] - before[0], {phase: round(each * scale, 6) for phase, each in kept.items()})
