"""Notes what the experiments and the estimates need to know of the script's steps."""

from __future__ import annotations

import math
import time
from dataclasses import replace
from typing import Any

from mlflow_doctor.collect.loop import events
from mlflow_doctor.collect.loop.observer import listen
from mlflow_doctor.collect.torch.loop import TorchObserver
from mlflow_doctor.dry_run.experiments.replay import Training


class StepObserver(TorchObserver):
    def __init__(self) -> None:
        super().__init__()
        self.times: list[float] = []
        """When each step began its first backward pass."""
        self.losses: dict[int, tuple[float, float]] = {}
        """A loss of each step, and the time of day."""
        self.schedulers: set[Any] = set()
        self._training = Training()
        self._skipped = 0

    @property
    def steps(self) -> int:
        """With no torch optimizer, as under Keras, each batch whose gradients were reset counts as a step."""
        return (self.loop.step or self.loop.discarded) + self._skipped

    @listen(events.BackwardStarted, every=1)
    def note_backward(self, event: events.BackwardStarted) -> None:
        if len(self.times) <= self.steps:
            self.times.append(time.monotonic())

    @listen(events.LossRead)
    def note_loss(self, event: events.LossRead) -> None:
        step = event.step or self.loop.discarded
        if step not in self.losses or not math.isfinite(event.value):
            self.losses[step] = event.value, time.time()
        if not event.step and len(self.losses) == 1 and event.batches and event.batches[0].indices:
            rows = len(event.batches[0].indices)  # One index may stand for a whole batch.
            self._training.batch_size = self._training.batch_size or (rows if rows > 1 else None)

    @listen(events.GradientsClipped, every=1)
    def note_clipping(self, event: events.GradientsClipped) -> None:
        self._training.clip_norm = None if event.norm is None else event.limit

    @listen(events.StepStarted, every=1)
    def note_step(self, event: events.StepStarted) -> None:
        optimizers = self._training.optimizers
        if event.optimizer not in optimizers:
            optimizers.append(event.optimizer)
        if event.optimizer is optimizers[0]:
            self._training.rates.append(max(float(group.get("lr") or 0) for group in event.optimizer.param_groups))

    @listen(events.StepSkipped)
    def note_skip(self, event: events.StepSkipped) -> None:
        self._skipped += 1

    @listen(events.SchedulerStepped, every=1)
    def note_scheduler(self, event: events.SchedulerStepped) -> None:
        self.schedulers.add(event.scheduler)

    def training(self) -> Training:
        return replace(self._training, backwards_a_step=min(self.loop.step_lengths), models=self.loop.modules())
