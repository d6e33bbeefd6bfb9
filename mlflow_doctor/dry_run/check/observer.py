"""Notes what the experiments and the estimates need to know of the script's steps."""

from __future__ import annotations

import itertools
import math
import statistics
import time
from collections.abc import Callable

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from mlflow_doctor import events
from mlflow_doctor.collect.loop.sampler import OPENING_STEPS
from mlflow_doctor.observing import LoopObserver, listen


class StepObserver(LoopObserver):
    """Calls `note_step` before each step of an optimizer."""

    def __init__(self, note_step: Callable[[Optimizer], None]) -> None:
        self.times: list[float] = []
        """When each step began its first backward pass."""
        self.losses: dict[int, tuple[float, float]] = {}
        """A loss of each step, and the time of day."""
        self.schedulers: set[LRScheduler] = set()
        self.batch_size: int | None = None
        self.clip_norm: float | None = None
        self._note_step = note_step
        self._skipped = 0

    @property
    def steps(self) -> int:
        """The steps so far. With no torch optimizer, as under Keras, each batch whose gradients were reset is one."""
        return (self.loop.step or self.loop.discarded) + self._skipped

    @property
    def seconds_a_step(self) -> float | None:
        """The median time of a step, without the opening ones, which the probe slows."""
        seconds = [later - earlier for earlier, later in itertools.pairwise(self.times)]
        if not seconds:
            return None
        return statistics.median(seconds[OPENING_STEPS:] or seconds)

    @property
    def steps_an_epoch(self) -> int | None:
        """The steps in one pass over the training DataLoader, or None if its length is not known."""
        feeding = self.loop.feeding
        if feeding is None or not feeding.length:
            return None
        return math.ceil(feeding.length / max(self.loop.step_lengths))

    @listen(events.BackwardStarted, every=1)
    def note_backward(self, event: events.BackwardStarted) -> None:
        if len(self.times) <= self.steps:
            self.times.append(time.monotonic())

    @listen(events.LossRead)
    def note_loss(self, event: events.LossRead) -> None:
        step = event.step or self.loop.discarded
        if step not in self.losses or not math.isfinite(event.value):
            self.losses[step] = event.value, time.time()
        if self.batch_size is None and event.batches and event.batches[0].indices:
            rows = len(event.batches[0].indices)
            if rows > 1:  # One index may stand for a whole batch.
                self.batch_size = rows

    @listen(events.GradientsClipped, every=1)
    def note_clipping(self, event: events.GradientsClipped) -> None:
        is_by_norm = event.norm is not None
        self.clip_norm = event.limit if is_by_norm else None

    @listen(events.StepStarted, every=1)
    def note_step(self, event: events.StepStarted) -> None:
        self._note_step(event.optimizer)

    @listen(events.StepSkipped)
    def note_skip(self, event: events.StepSkipped) -> None:
        self._skipped += 1

    @listen(events.SchedulerStepped, every=1)
    def note_scheduler(self, event: events.SchedulerStepped) -> None:
        self.schedulers.add(event.scheduler)
