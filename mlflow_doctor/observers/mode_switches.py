"""Observes how a model that was being trained came to be stepped in eval mode, and whether that ended."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from mlflow_doctor import events
from mlflow_doctor.core.evidence.forward import ModeSwitch
from mlflow_doctor.core.evidence.measurement import Measurement
from mlflow_doctor.observing import LoaderPass, LoopObserver, ModelRecord, listen

_MOST_MODELS = 16
_MOST_DATASETS = 8


@dataclass
class _History:
    """One model's steps. A dataset is known by its number, and data that came from no DataLoader is None."""

    own_dataset: int | None = None
    """That of its latest step in training mode before the switch."""
    has_trained: bool = False
    other_dataset: int | None = None
    """That of its first step in eval mode."""
    evaluated_on: set[int | None] = field(default_factory=set)
    evaluated_since_training: set[int | None] = field(default_factory=set)
    switch: ModeSwitch | None = None

    @property
    def awaits_training_mode(self) -> bool:
        return self.has_trained and self.switch is not None and not self.switch.is_undone


class ModeSwitches(LoopObserver):
    """Records each model's first steps in eval mode. Those are sampled, since the change of mode asks for that."""

    measures = (ModeSwitch,)

    def __init__(self) -> None:
        self._histories: dict[ModelRecord, _History] = {}

    @listen(events.GradientsReady)
    def note_step(self, event: events.GradientsReady) -> None:
        parameters = self.loop.optimizer(event.optimizer).parameters
        dataset = _dataset_of(self.loop.feeding)
        for model in {each.model for each in parameters if each.model is not None and each.gradient() is not None}:
            if model not in self._histories and len(self._histories) >= _MOST_MODELS:
                continue
            history = self._histories.setdefault(model, _History())
            if not model.is_training():
                self._note_step_in_eval_mode(model, history, dataset)
            elif history.switch is None:
                history.own_dataset = dataset
                history.has_trained = True
                history.evaluated_since_training.clear()

    def _note_step_in_eval_mode(self, model: ModelRecord, history: _History, dataset: int | None) -> None:
        if history.switch is None:
            history.other_dataset = dataset
            history.switch = ModeSwitch(
                subject=model.prefix.removesuffix(":"),
                step=self.loop.step,
                follows_training=history.has_trained,
                follows_evaluation=_has_other_data(history.evaluated_since_training, dataset),
            )
        if dataset is not None and dataset == history.own_dataset:
            history.switch.reaches_own_dataset = True

    def _awaits_training_mode(self) -> bool:
        waiting = (model for model, each in self._histories.items() if each.awaits_training_mode)
        return any(model.root() is not None for model in waiting)

    @listen(events.StepFinished, when=_awaits_training_mode)
    def note_return(self, event: events.StepFinished) -> None:
        dataset = _dataset_of(self.loop.feeding)
        for model, history in self._histories.items():
            if history.switch and history.awaits_training_mode and model.root() is not None and model.is_training():
                history.switch.is_undone = True
                history.switch.is_back_on_own_dataset = dataset is not None and dataset == history.own_dataset

    @listen(events.EvaluationStarted)
    def note_evaluation(self, event: events.EvaluationStarted) -> None:
        dataset = _dataset_of(self.loop.fetching if event.held_out else None)
        for model, history in self._histories.items():
            # Gradients are also turned off in training mode, as for an EMA update.
            if model.is_training():
                continue
            for datasets in (history.evaluated_on, history.evaluated_since_training):
                if len(datasets) < _MOST_DATASETS:
                    datasets.add(dataset)

    def measurements(self) -> Iterator[Measurement]:
        for history in self._histories.values():
            if history.switch is not None:
                yield replace(history.switch, is_evaluated=_has_other_data(history.evaluated_on, history.other_dataset))


def _dataset_of(source: LoaderPass | None) -> int | None:
    if source is None:
        return None
    return source.dataset


def _has_other_data(evaluated_on: set[int | None], stepped_on: int | None) -> bool:
    """Return whether there was a real evaluation. A pass over another DataLoader is taken for one as it begins."""
    return any(dataset is None or dataset != stepped_on for dataset in evaluated_on)
