"""Notes what the experiments and the estimates need to know of the script's steps."""

from __future__ import annotations

import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable

from torch import Tensor
from torch.amp import GradScaler
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from mlflow_doctor import events
from mlflow_doctor.collect.loop.sampler import OPENING_STEPS
from mlflow_doctor.collect.torch import compat
from mlflow_doctor.observing import LoopObserver, listen


class StepObserver(LoopObserver):
    """Calls `note_step` before each step of an optimizer."""

    def __init__(self, note_step: Callable[[Optimizer], None]) -> None:
        self.times: list[float] = []
        """When each step began its first backward pass."""
        self.schedulers: set[LRScheduler] = set()
        self.batch_size: int | None = None
        self.clip: Callable[[list[Tensor]], object] | None = None
        """Clips the gradients of some weights as the script does."""
        self._losses: dict[int, tuple[float, float]] = {}
        """A loss of each step as backward was given it, and the time of day."""
        self._scales: dict[int, Tensor] = {}
        """What a GradScaler had multiplied each of those by. Reading it at once would wait for the GPU."""
        self._latest_scale: Tensor | None = None
        self._note_step = note_step
        self._skipped = 0

    @property
    def steps(self) -> int:
        """The steps so far. With no torch optimizer, as under Keras, each batch whose gradients were reset is one."""
        return (self.loop.step or self.loop.discarded) + self._skipped

    @property
    def losses(self) -> dict[int, tuple[float, float]]:
        """A loss of each step, without a GradScaler's factor, and the time of day."""
        losses = {}
        scale = 1.0
        for step, (value, time_of_day) in sorted(self._losses.items()):
            scale = float(self._scales.get(step, scale)) or scale
            losses[step] = value / scale, time_of_day
        return losses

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

    def note_scaler(self, scaler: GradScaler) -> None:
        """Take note that this scaler has just scaled a loss."""
        self._latest_scale = compat.loss_scale(scaler)

    @listen(events.BackwardStarted, every=1)
    def note_backward(self, event: events.BackwardStarted) -> None:
        if self._latest_scale is not None:
            self._scales.setdefault(self.loop.step or self.loop.discarded, self._latest_scale.clone())
            self._latest_scale = None
        if len(self.times) <= self.steps:
            self.times.append(time.monotonic())

    @listen(events.LossRead)
    def note_loss(self, event: events.LossRead) -> None:
        step = event.step or self.loop.discarded
        if step not in self._losses or not math.isfinite(event.value):
            self._losses[step] = event.value, time.time()
        if self.batch_size is None and event.batches and event.batches[0].indices:
            rows = len(event.batches[0].indices)
            if rows > 1:  # One index may stand for a whole batch.
                self.batch_size = rows

    @listen(events.GradientsClipped, every=1)
    def note_clipping(self, event: events.GradientsClipped) -> None:
        if event.limit is None:
            self.clip = None
        elif event.norm is None:
            self.clip = functools.partial(clip_grad_value_, clip_value=event.limit)
        else:
            self.clip = functools.partial(clip_grad_norm_, max_norm=event.limit)

    @listen(events.StepStarted, every=1)
    def note_step(self, event: events.StepStarted) -> None:
        self._note_step(event.optimizer)

    @listen(events.StepSkipped)
    def note_skip(self, event: events.StepSkipped) -> None:
        self._skipped += 1

    @listen(events.SchedulerStepped, every=1)
    def note_scheduler(self, event: events.SchedulerStepped) -> None:
        self.schedulers.add(event.scheduler)
