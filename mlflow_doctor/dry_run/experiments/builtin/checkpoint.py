"""Takes the state dict, makes the model like a new one, loads the state dict, and compares the outputs.

The script's way of building its model cannot be repeated in general. So whatever has changed since the first step is
put back, and whatever a module's constructor draws at random is drawn again.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from mlflow_doctor.collect.torch import compat
from mlflow_doctor.collect.torch.compat import storage_id
from mlflow_doctor.core.evidence.experiments import ReloadedOutput
from mlflow_doctor.dry_run.experiments.experiment import Experiment
from mlflow_doctor.dry_run.experiments.nested import replaced, tensors
from mlflow_doctor.dry_run.experiments.origins import Origin
from mlflow_doctor.dry_run.experiments.passes import difference
from mlflow_doctor.dry_run.experiments.replay import Replay
from mlflow_doctor.dry_run.experiments.state import Held, copy_on_cpu, held_by, held_tensors

_LARGEST_REBUILT = 50_000_000
_MOST_NAMES = 10
_UNUSUAL_SEED = 2_718_281
"""The script's own seed would draw the same values again."""


@dataclass
class _Reset:
    """A tensor of the model, with its value now and in a new model."""

    name: str
    owner: nn.Module
    tensor: Tensor
    as_new: Tensor

    def __post_init__(self) -> None:
        self.trained = copy_on_cpu(self.tensor)


class ReloadCheckpoint(Experiment):
    """Measures what a state dict does not bring back."""

    measures = (ReloadedOutput,)

    def run(self, replay: Replay) -> Iterator[ReloadedOutput]:
        replay.steps.first_state.require_all_of(replay.recording.weights)
        before = replay.baseline.output
        held = list(_held_as_new(replay))  # This makes passes, and a pass may clamp the weights.
        resets = [*_weights_as_new(replay), *held]
        states = [_state_dict_of(model, resets) for model in replay.models]
        try:
            for each in resets:
                each.tensor.data.copy_(each.as_new)
            for model, state in zip(replay.models, states, strict=True):
                model.load_state_dict(state, strict=False)
            lost = [each for each in resets if not each.tensor.cpu().equal(each.trained)]
            after = replay.run(with_loss=False, keep_state=True).output
        finally:
            for each in resets:
                each.tensor.data.copy_(each.trained)

        found = ReloadedOutput(difference(before, after), replay.precision, [each.name for each in lost][:_MOST_NAMES])
        if lost:
            found.line = replay.steps.origins.of(lost[0].owner).line
        yield found


def _state_dict_of(model: nn.Module, resets: list[_Reset]) -> dict[str, Any]:
    """Return the state dict, with copies of the tensors that are about to be overwritten."""
    overwritten = {storage_id(each.tensor) for each in resets}

    def kept(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided and storage_id(tensor) in overwritten:
            return copy_on_cpu(tensor)
        return tensor

    return replaced(model.state_dict(), Tensor, kept)


def _weights_as_new(replay: Replay) -> Iterator[_Reset]:
    first = replay.steps.first_state.weights
    for model in replay.models:
        modules = dict(model.named_modules(remove_duplicate=False))
        for name, weight in model.named_parameters():
            if weight in first:
                yield _Reset(name, modules[name.rpartition(".")[0]], weight, first[weight])


def _held_as_new(replay: Replay) -> Iterator[_Reset]:
    # A recurrent state or a cache changes with every pass, and is not meant to be saved.
    held = _unchanged_by_pass(replay, training=False)
    not_learned = {each.key for each in _unchanged_by_pass(replay, training=True)}
    saved = [each for model in replay.models for each in tensors(model.state_dict())]
    saved_storages = {storage_id(each) for each in saved if each.layout == torch.strided}
    unsaved = dict.fromkeys(each.owner for each in held if storage_id(each.tensor) not in saved_storages)
    drawn = {owner: _drawn_by_constructor(owner, replay.steps.origins.of(owner)) for owner in unsaved}
    for each in held:
        at_first = replay.steps.first_state.held.get(each.key)
        if each.key in not_learned and not each.tensor.requires_grad:
            at_first = None  # If it has changed, the script set it, as some do with each batch.
        value = drawn.get(each.owner, {}).get(each.path, at_first)
        if value is not None and value.shape == each.tensor.shape:
            yield _Reset(each.name, each.owner, each.tensor, value)


def _unchanged_by_pass(replay: Replay, training: bool) -> list[Held]:
    replay.run(training=training, with_loss=False)
    after = {each.key: copy_on_cpu(each.tensor) for each in held_tensors(replay.models)}
    replay.restore_state()
    held = held_tensors(replay.models)
    return [each for each in held if _is_equal(each.tensor.cpu(), after.get(each.key))]


def _drawn_by_constructor(module: nn.Module, origin: Origin) -> dict[str, Tensor]:
    """Return new values for the tensors that differ each time that the module is built."""
    if sum(each.numel() for each in compat.weights_of(module)) > _LARGEST_REBUILT:
        return {}

    def build() -> dict[str, Tensor]:
        # A constructor may initialise the modules that it is given, which are the live ones.
        args, kwargs = replaced((origin.args, origin.kwargs), nn.Module, copy.deepcopy)
        return dict(held_by(type(module)(*args, **kwargs)))

    torch.manual_seed(_UNUSUAL_SEED)
    try:
        first = build()
        second = build()
    except Exception:  # It was copied or unpickled, or its constructor can run only once.
        return {}
    dense = {path: each for path, each in first.items() if each.layout == torch.strided}
    return {path: each.detach() for path, each in dense.items() if not _is_equal(each, second.get(path, each))}


def _is_equal(first: Tensor, second: Tensor | None) -> bool:
    return second is not None and torch.equal(first, second)
