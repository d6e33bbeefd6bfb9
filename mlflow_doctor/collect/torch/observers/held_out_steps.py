"""Observes steps that the training optimizer takes in eval mode, on the batches of another dataset."""

from __future__ import annotations

from collections.abc import Iterable

from mlflow_doctor.collect.loop import events
from mlflow_doctor.collect.loop.observer import listen
from mlflow_doctor.collect.torch.loop import TorchObserver
from mlflow_doctor.collect.torch.optimizers import OptimizerRecord
from mlflow_doctor.core.evidence.batches import HeldOutSteps
from mlflow_doctor.core.evidence.measurement import Measurement


class StepsOnHeldOutData(TorchObserver):
    """The first backward in eval mode is always sampled, since the change of mode asks for that."""

    measures = (HeldOutSteps,)

    def __init__(self) -> None:
        super().__init__()
        self._training: tuple[OptimizerRecord, int] | None = None
        """The optimizer and the dataset of the latest sampled step in training mode."""
        self._found: HeldOutSteps | None = None
        self._began_after: tuple[OptimizerRecord, int] | None = None

    @listen(events.StepFinished)
    def note_step(self, event: events.StepFinished) -> None:
        loop, source = self.loop, self.loop.loaders.feeding
        if source is None or not event.leads:
            return
        known = loop.known(event.optimizer)
        if any(model.is_training() for model in loop.registry.trained()):
            self._training = known, source.dataset
        elif self._training and self._training[0] is known and self._training[1] != source.dataset:
            if self._found is None:
                self._found, self._began_after = HeldOutSteps(loop.step, loop.user_line()), self._training
            self._found.in_a_row += loop.step == self._found.step + self._found.in_a_row

    @listen(events.EvalModeSet)
    def note_return(self, event: events.EvalModeSet) -> None:
        source, found = self.loop.loaders.feeding, self._found
        if found and self._began_after and source and not found.training_went_on:
            optimizer, dataset = self._began_after
            found.training_went_on = source.dataset == dataset and optimizer.last_step == self.loop.step - 1
            if found.training_went_on:
                self.loop.request_check()

    @listen(events.StateLoaded)
    def note_load(self, event: events.StateLoaded) -> None:
        if self._found and not self._found.training_went_on:
            self._found.was_undone = True

    def measurements(self) -> Iterable[Measurement]:
        return [self._found] if self._found else []
