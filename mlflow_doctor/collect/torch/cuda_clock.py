"""Times steps on a GPU with events that are read later, so that nothing waits.

An event is stamped when the stream reaches it. The time between two is therefore what the GPU spent on the work queued
between them, and on idling for the host. A wait of the host's that the GPU's queue covers costs nothing there.
"""

from __future__ import annotations

import itertools
from collections import deque
from typing import Any

import torch

from mlflow_doctor.collect.torch.compat import is_capturing
from mlflow_doctor.core.errors import describe
from mlflow_doctor.core.evidence.time import LOGGING
from mlflow_doctor.core.signals import reraise_if_from_signal

_SLOW_STEP = 0.1
"""Every step is timed while steps take this many seconds, which makes the cost of the events negligible."""
_SHARE, _GOLDEN_RATIO = 1 / 8, 0.6180339887
"""Otherwise this share is. Multiples of the ratio choose them, so that they fall in with no period of the loop's."""
_MOST_MARKS, _MOST_WAITING = 512, 16
_MILLISECOND = 1e-3

_Mark = tuple[str | None, float, Any]
"""The phase that ended, the host's time, and the event."""


class CudaClock:
    def __init__(self, device: Any) -> None:
        self.device = device
        self.is_timing = False
        self.timed_steps = 0
        self.failure: str | None = None
        self._marks: list[_Mark] = []
        self._waiting: deque[tuple[int, list[_Mark]]] = deque(maxlen=_MOST_WAITING)
        self._steps = self._stands_for = 0
        self._began = 0.0

    def mark(self, ended: str | None, now: float) -> None:
        try:
            if is_capturing():  # An event would become a node of the user's graph.
                self.discard()
            elif len(self._marks) < _MOST_MARKS:  # The host's clock does for the rest of a long evaluation.
                event = torch.cuda.Event(enable_timing=True)
                event.record(torch.cuda.current_stream(self.device))
                self._marks.append((ended, now, event))
        except Exception as error:
            reraise_if_from_signal()
            self._fail(error)

    def discard(self) -> None:
        self.is_timing, self._marks = False, []

    def end_step(self, now: float, seconds: dict[str, float]) -> None:
        if self.is_timing:
            self._waiting.append((self._stands_for, self._marks))
            self.is_timing, self._marks, self._stands_for = False, [], 0
        try:
            while self._waiting and not is_capturing() and all(each[2].query() for each in self._waiting[0][1][::-1]):
                _correct(seconds, *self._waiting.popleft())
                self.timed_steps += 1
        except Exception as error:
            reraise_if_from_signal()
            self._fail(error)
        self._began = self._began or now
        is_slow = now - self._began >= _SLOW_STEP * self._steps
        self._steps, self._stands_for = self._steps + 1, self._stands_for + 1
        if self.failure is None and (is_slow or self._steps * _GOLDEN_RATIO % 1 < _SHARE):
            self.is_timing = True
            self.mark(None, now)

    def _fail(self, error: Exception) -> None:
        self.failure = describe(error)
        self._waiting.clear()
        self.discard()


def _correct(seconds: dict[str, float], stands_for: int, marks: list[_Mark]) -> None:
    """Add the difference between the device's time and the host's, for this step and the untimed ones before it."""
    carried = 0.0
    for (_, began, first), (phase, ended, last) in itertools.pairwise(marks):
        difference = stands_for * (first.elapsed_time(last) * _MILLISECOND - (ended - began))
        if phase is None:
            carried += difference
        elif phase == LOGGING:
            seconds[phase] += difference
        else:
            seconds[phase], carried = seconds[phase] + difference + carried, 0.0
