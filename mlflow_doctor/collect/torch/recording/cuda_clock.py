"""Times steps on a GPU with events that are read later, so that nothing waits.

An event is stamped when the stream reaches it. The time between two is therefore what the GPU spent on the work queued
between them, and on idling for the host. A wait of the host's that the GPU's queue covers costs nothing there.
"""

from __future__ import annotations

import itertools
from collections import deque
from typing import NamedTuple

import torch

from mlflow_doctor.collect.torch.compat import is_capturing
from mlflow_doctor.core.errors import describe
from mlflow_doctor.core.evidence.time import LOGGING
from mlflow_doctor.core.signals import reraise_if_from_signal

_SLOW_STEP = 0.1
"""Every step is timed while steps take this many seconds, which makes the cost of the events negligible."""
_SHARE = 1 / 8
_GOLDEN_RATIO = 0.6180339887
"""Otherwise that share is. Multiples of the ratio choose them, so that they fall in with no period of the loop's."""
_MOST_MARKS = 512
_MOST_WAITING = 16
_MILLISECOND = 1e-3


class _Mark(NamedTuple):
    ended: str | None
    """The phase that ended there."""
    host_time: float
    event: torch.cuda.Event


class _TimedStep(NamedTuple):
    marks: list[_Mark]
    stands_for: int
    """The number of steps: itself, and the untimed ones before it."""

    def has_arrived(self) -> bool:
        return all(mark.event.query() for mark in reversed(self.marks))


class CudaClock:
    """The `DeviceClock` of a CUDA device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.is_timing = False
        self.timed_steps = 0
        self.failure: str | None = None
        self._marks: list[_Mark] = []
        self._waiting: deque[_TimedStep] = deque(maxlen=_MOST_WAITING)
        self._steps = 0
        self._stands_for = 0
        self._began = 0.0

    def mark(self, ended: str | None, now: float) -> None:
        try:
            if is_capturing():  # An event would become a node of the user's graph.
                self.discard()
            elif len(self._marks) < _MOST_MARKS:  # The host's clock does for the rest of a long evaluation.
                event = torch.cuda.Event(enable_timing=True)
                event.record(torch.cuda.current_stream(self.device))
                self._marks.append(_Mark(ended, now, event))
        except Exception as error:
            reraise_if_from_signal()
            self._fail(error)

    def discard(self) -> None:
        self.is_timing = False
        self._marks = []

    def end_step(self, now: float, seconds: dict[str, float]) -> None:
        if self.is_timing:
            self._waiting.append(_TimedStep(self._marks, self._stands_for))
            self._stands_for = 0
            self.discard()
        try:
            while self._waiting and not is_capturing() and self._waiting[0].has_arrived():
                _correct(seconds, self._waiting.popleft())
                self.timed_steps += 1
        except Exception as error:
            reraise_if_from_signal()
            self._fail(error)

        self._began = self._began or now
        is_slow = now - self._began >= _SLOW_STEP * self._steps
        self._steps += 1
        self._stands_for += 1
        is_chosen = self._steps * _GOLDEN_RATIO % 1 < _SHARE
        if self.failure is None and (is_slow or is_chosen):
            self.is_timing = True
            self.mark(None, now)

    def _fail(self, error: Exception) -> None:
        self.failure = describe(error)
        self._waiting.clear()
        self.discard()


def _correct(seconds: dict[str, float], step: _TimedStep) -> None:
    """Add the difference between the device's time and the host's, for all the steps that this one stands for."""
    carried = 0.0
    for start, end in itertools.pairwise(step.marks):
        on_device = start.event.elapsed_time(end.event) * _MILLISECOND
        difference = step.stands_for * (on_device - (end.host_time - start.host_time))
        if end.ended is None:
            carried += difference
        elif end.ended == LOGGING:
            seconds[LOGGING] += difference
        else:
            seconds[end.ended] += difference + carried
            carried = 0.0
