"""Observes steps that the training optimizer takes in eval mode, on the batches of another dataset."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from mlflow_doctor import events
from mlflow_doctor.core.evidence.batches import HeldOutSteps
from mlflow_doctor.core.evidence.measurement import Measurement
from mlflow_doctor.observing import LoopObserver, OptimizerRecord, listen


class _Step(NamedTuple):
    optimizer: OptimizerRecord
    dataset: int


class StepsOnHeldOutData(LoopObserver):
    """Records the first such steps. The first is always sampled, since the change of mode asks for that."""

    measures = (HeldOutSteps,)

    def __init__(self) -> None:
        self._found: HeldOutSteps | None = None
        self._latest_in_training: _Step | None = None
        self._began_after: _Step | None = None

    @listen(events.StepFinished)
    def note_step(self, event: events.StepFinished) -> None:
        loop = self.loop
        if loop.feeding is None or not event.leads:
            return
        step = _Step(loop.optimizer(event.optimizer), loop.feeding.dataset)
        if any(model.is_training() for model in loop.trained_models()):
            self._latest_in_training = step
            return
        usual = self._latest_in_training
        if usual is None or usual.optimizer is not step.optimizer or usual.dataset == step.dataset:
            return
        if self._found is None:
            self._found = HeldOutSteps(loop.step, loop.user_line())
            self._began_after = usual
        if loop.step == self._found.step + self._found.in_a_row:
            self._found.in_a_row += 1

    @listen(events.EvalModeSet)
    def note_return(self, event: events.EvalModeSet) -> None:
        source = self.loop.feeding
        if self._found is None or self._found.training_went_on or self._began_after is None or source is None:
            return
        optimizer, dataset = self._began_after
        if source.dataset == dataset and optimizer.last_step == self.loop.step - 1:
            self._found.training_went_on = True
            self.loop.request_check()

    @listen(events.StateLoaded)
    def note_load(self, event: events.StateLoaded) -> None:
        if self._found is not None and not self._found.training_went_on:
            self._found.was_undone = True

    def measurements(self) -> Iterator[Measurement]:
        if self._found is not None:
            yield self._found
