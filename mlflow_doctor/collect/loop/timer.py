"""Divides a loop's time between its phases, from a reading of the clock at each boundary."""

from __future__ import annotations

from itertools import pairwise
from threading import get_ident
from time import perf_counter
from typing import NamedTuple, Protocol

from mlflow_doctor.core.evidence.time import CHECKPOINT, LOGGING, OTHER, PHASES, Stretch

_MOST_STRETCHES = 48


class Totals(NamedTuple):
    """A count of steps, the seconds that each phase had taken by then, and the samples that were trained on."""

    steps: int
    seconds: dict[str, float]
    samples: int = 0


class DeviceClock(Protocol):
    """Times some steps on a device that works behind the host. None of its methods raises or waits."""

    is_timing: bool

    def mark(self, ended: str | None, now: float) -> None:
        """Note the end of a phase. With None, the time goes with the next interval that is not logging."""

    def end_step(self, now: float, seconds: dict[str, float]) -> None:
        """Move time between the phases of `seconds`, as far as the device's readings have arrived."""

    def discard(self) -> None:
        """Give up the timing of this step."""


class PhaseTimer:
    """Adds up the seconds that one loop spends in each phase."""

    def __init__(self) -> None:
        self.phase = OTHER
        self.since = perf_counter()
        """When the loop last moved."""
        self.seconds = dict.fromkeys(PHASES, 0.0)
        self.steps = -1
        """The steps that were timed. The first is not, since it holds the job's start-up."""
        self.samples = 0
        """The rows that the timed steps have trained on, as far as a DataLoader's sampler told."""
        self.logging_calls = 0
        self.synchronous_calls = 0
        self.longest_pause = 0.0
        self.device: DeviceClock | None = None
        self.thread = get_ident()
        """The thread that trains."""
        self._carried = 0.0
        """The seconds that the current phase had taken when logging interrupted it."""
        self._history: list[Totals] = []
        self._steps_a_stretch = 1

    def mark(self, ended: str, begun: str) -> float:
        """Charge the time since the last mark to the phase `ended`, and return that time."""
        now = perf_counter()
        elapsed = now - self.since + self._carried
        self.seconds[ended] += elapsed
        self.phase = begun
        self.since = now
        self._carried = 0.0
        if elapsed > self.longest_pause:
            self.longest_pause = elapsed
        if self.device is not None and self.device.is_timing:
            self.device.mark(ended, now)
        return elapsed

    def begin(self, phase: str) -> float:
        """End the current phase, and return how long it took."""
        return self.mark(self.phase, phase)

    def note_saving(self) -> None:
        """Count this whole gap between two steps as a checkpoint, since most of the code that writes one is unseen."""
        if self.phase == OTHER:
            self.phase = CHECKPOINT

    def skip(self) -> None:
        """Leave out the time since the last mark, because calls were missed in it."""
        self.phase = OTHER
        self.since = perf_counter()
        self._carried = 0.0
        if self.device is not None:
            self.device.discard()

    def end_step(self) -> None:
        self.steps += 1
        if self.steps == 0:
            self.seconds = dict.fromkeys(PHASES, 0.0)
            self.samples = 0
            self.longest_pause = 0.0
        if self.device is not None:
            self.device.end_step(self.since, self.seconds)
        if self.steps % self._steps_a_stretch == 0:
            history = [*self._history, self.totals()]
            if len(history) > _MOST_STRETCHES:
                history = history[::2]
                self._steps_a_stretch *= 2
            self._history = history

    def begin_logging(self) -> str | None:
        """Return the phase to give to `end_logging`, or None if this call of MLflow's does not hold the loop up."""
        if self.thread != get_ident() or self.phase == LOGGING:
            return None
        interrupted = self.phase
        now = perf_counter()
        self._carried += now - self.since
        self.phase = LOGGING
        self.since = now
        if self.device is not None and self.device.is_timing:
            self.device.mark(None, now)
        return interrupted

    def end_logging(self, interrupted: str, is_synchronous: bool) -> None:
        carried = self._carried
        self._carried = 0.0
        self.mark(LOGGING, interrupted)
        self._carried = carried
        self.logging_calls += 1
        if is_synchronous:
            self.synchronous_calls += 1

    def totals(self) -> Totals:
        return Totals(self.steps, dict(self.seconds), self.samples)

    def stretches(self) -> list[Stretch]:
        """Return the timed steps as a few stretches of equal length, and a last one that may be shorter."""
        if self.steps < 1:
            return []
        earlier = [totals for totals in self._history if totals.steps < self.steps]
        return [between(before, after) for before, after in pairwise([*earlier, self.totals()])]


def between(before: Totals, after: Totals) -> Stretch:
    """Return the stretch of steps between two readings.

    A correction from the device is an estimate, and may take a phase below zero. Such a phase is left out, and the
    others are scaled so that the total stays as it was.
    """
    spent = {phase: seconds - before.seconds.get(phase, 0.0) for phase, seconds in after.seconds.items()}
    positive = {phase: seconds for phase, seconds in spent.items() if seconds > 0}
    scale = max(0.0, sum(spent.values())) / (sum(positive.values()) or 1.0)
    scaled = {phase: round(seconds * scale, 6) for phase, seconds in positive.items()}
    return Stretch(
        last_step=after.steps,
        steps=after.steps - before.steps,
        seconds=scaled,
        samples=after.samples - before.samples,
    )
