"""Observes steps that the training optimizer takes in eval mode, on the batches of another dataset."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from mlflow_doctor import events
from mlflow_doctor.core.evidence.batches import HeldOutSteps
from mlflow_doctor.core.evidence.measurement import Measurement
from mlflow_doctor.observing import LoopObserver, OptimizerRecord, listen

_NO_LOADER = 0
"""Stands for data that came from no DataLoader, among the numbers of datasets."""
_MOST_DATASETS = 8
_MOST_TRACES = 4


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
        self._stepped_on: set[int] = set()
        self._evaluated_on: set[int] = set()
        """Both hold the numbers of datasets."""
        self._traces = 0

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
            self._stepped_on = {usual.dataset, step.dataset}
        if loop.step == self._found.step + self._found.in_a_row:
            self._found.in_a_row += 1

    @listen(events.EvaluationStarted)
    def note_evaluation(self, event: events.EvaluationStarted) -> None:
        if event.held_out and self.loop.fetching is not None:
            if len(self._evaluated_on) < _MOST_DATASETS:
                self._evaluated_on.add(self.loop.fetching.dataset)
        elif self._found is not None and self._traces < _MOST_TRACES and not self._is_inside_a_pass():
            # Gradients are also turned off to copy a model, so only a call of it shows an evaluation.
            self._traces += 1
            self.loop.trace_forward()

    @listen(events.ModuleCalled)
    def note_call(self, event: events.ModuleCalled) -> None:
        if not event.depth and not event.for_training and not self._is_inside_a_pass():
            self._evaluated_on.add(_NO_LOADER)

    def _is_inside_a_pass(self) -> bool:
        source = self.loop.fetching
        return source is not None and not source.refusals and source.iterator() is not None

    @listen(events.EvalModeSet)
    def note_return(self, event: events.EvalModeSet) -> None:
        source = self.loop.feeding
        if self._found is None or self._found.training_went_on or self._began_after is None or source is None:
            return
        optimizer, dataset = self._began_after
        if source.dataset == dataset and optimizer.last_step == self.loop.step - 1:
            self._found.training_went_on = True
            self._found.other_datasets = len(self._evaluated_on - self._stepped_on)
            self.loop.request_check()

    @listen(events.StateLoaded)
    def note_load(self, event: events.StateLoaded) -> None:
        if self._found is not None and not self._found.training_went_on:
            self._found.was_undone = True

    def measurements(self) -> Iterator[Measurement]:
        if self._found is not None:
            yield self._found
