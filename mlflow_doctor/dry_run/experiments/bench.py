"""Gathers from the script's first steps what the experiments work on, and hands it to them as replays."""

from __future__ import annotations

import torch
from torch.optim import Optimizer

from mlflow_doctor.collect.torch import compat
from mlflow_doctor.core.errors import NotChecked, describe
from mlflow_doctor.dry_run.experiments.optimizers import parameters_of
from mlflow_doctor.dry_run.experiments.origins import Origins
from mlflow_doctor.dry_run.experiments.recorder import Recorder
from mlflow_doctor.dry_run.experiments.recording import Call, Input, Recording
from mlflow_doctor.dry_run.experiments.replay import ObservedSteps, Replay
from mlflow_doctor.dry_run.experiments.state import FirstState, is_sharded
from mlflow_doctor.dry_run.trace.places import Places

_RECORDED_BACKWARDS = 9
"""How many passes are recorded: enough for a loss taken at every fifth or eighth step, as a generator's may be."""
_MOST_HEADS = 3


class CannotReplay(Exception):
    """The step should have been recorded, and was not."""


class Bench:
    """Records from the first backward pass on, so that nothing is watched while the script sets itself up."""

    def __init__(self, origins: Origins) -> None:
        places = Places()
        self.steps = ObservedSteps(FirstState(), origins, places)
        self._recorder = Recorder(places)
        self._backwards = 0
        self._awaiting_step: list[Recording] = []
        """The recordings whose gradients no optimizer has used yet."""
        self._has_stepped = False
        self._is_sharded = is_sharded(origins.modules())
        self._failure: str | None = None

    def before_backward(self, loss: object) -> None:
        self._recorder.pause()
        if self._has_stepped:
            self._awaiting_step.clear()
            self._has_stepped = False
        was_recorded = 0 < self._backwards <= _RECORDED_BACKWARDS and not self._is_sharded
        if was_recorded:
            recording = self._recorder.keep_loss(loss)
            if recording is not None:
                self._awaiting_step.append(recording)
        self._backwards += 1

    def after_backward(self) -> None:
        if self._backwards > _RECORDED_BACKWARDS + 1 or self._is_sharded or self._failure:
            return
        try:
            self._keep_first_state()
        except Exception as error:
            self._failure = f"mlflow-doctor failed to copy the model: {describe(error)}"
        if self._backwards <= _RECORDED_BACKWARDS:
            self._recorder.resume()

    def note_step(self, optimizer: Optimizer) -> None:
        rate = max(float(group.get("lr") or 0) for group in optimizer.param_groups)
        self.steps.rates.setdefault(optimizer, []).append(rate)
        if self.steps.origins.was_rate_set(optimizer) and "initial_lr" not in optimizer.param_groups[0]:
            self.steps.hand_scheduled.add(optimizer)
        self._has_stepped = True
        for recording in self._awaiting_step:
            if optimizer not in recording.optimizers and set(recording.weights) & set(parameters_of(optimizer)):
                recording.optimizers.append(optimizer)

    def stop_recording(self) -> None:
        self._recorder.pause()

    def replays(self) -> list[list[Replay]]:
        """Return, for each loss, a replay for each distinct model that leads straight to it."""
        recordings = self.steps.recordings = self._recorder.recordings
        if self._is_sharded:
            raise NotChecked("the weights are sharded between ranks")
        failure = self._failure or self._recorder.failure
        if failure:
            raise CannotReplay(failure)
        if not recordings:
            raise CannotReplay("the script took too few steps to record one")

        for recording in recordings:
            # A script that is stopped at its second backward pass has not stepped on the recorded one.
            if not recording.optimizers and recording in self._awaiting_step:
                weights = set(recording.weights)
                recording.optimizers = [each for each in self.steps.rates if weights & set(parameters_of(each))]
        for optimizer in self.steps.rates:  # This leaves room for the experiments on a full GPU.
            optimizer.zero_grad()
            optimizer.state.clear()
        return [[Replay(each, head, self.steps) for head in _distinct_heads(each)] for each in recordings]

    def _keep_first_state(self) -> None:
        """Copy each weight when it first has a gradient, which is before any optimizer has moved it."""
        modules = self.steps.origins.modules()
        if self._backwards == 1:
            self.steps.first_state.keep_held(modules)
        weights = [each for module in modules for _, each in compat.own_parameters(module)]
        weights += [each for recording in self._recorder.recordings for each in recording.weights]
        with torch.no_grad():
            self.steps.first_state.keep_weights({each for each in weights if each.is_leaf and each.grad is not None})


def _lacks_input(head: Call) -> bool:
    """Return whether no data reaches a call. The points of a gradient penalty need a gradient, as weights do."""
    return not any(isinstance(each, Input) for call in head.leading_here() for each in call.placeholders())


def _distinct_heads(recording: Recording) -> list[Call | None]:
    """Return the last call of each model that leads to the loss. An episode may call one model many times."""
    by_models: dict[frozenset[torch.nn.Module], Call | None] = {}
    for head in sorted(recording.heads(), key=_lacks_input):
        models = frozenset(model for call in head.leading_here() for model in call.models)
        by_models.setdefault(models, head)
    return list(by_models.values())[:_MOST_HEADS] or [None]
