"""Takes the state dict, makes the model like a new one, loads the state dict, and compares the outputs.

The script's way of building its model cannot be repeated in general. So whatever has changed since the first step is
put back, and whatever a module's constructor draws at random is drawn again.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import torch

from mlflow_doctor.collect.torch.compat import storage_id
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.experiments import ReloadedOutput
from mlflow_doctor.dry_run.experiments import origins
from mlflow_doctor.dry_run.experiments.experiment import Experiment
from mlflow_doctor.dry_run.experiments.nested import replaced, tensors
from mlflow_doctor.dry_run.experiments.replay import Replay, difference
from mlflow_doctor.dry_run.experiments.state import Held, held_by, held_tensors

_LARGEST_REBUILT = 50_000_000
_MOST_NAMES = 10
_UNUSUAL_SEED = 2_718_281
"""The script's own seed would draw the same values again."""


class ReloadCheckpoint(Experiment):
    measures = (ReloadedOutput,)

    def run(self, replay: Replay) -> Iterator[ReloadedOutput]:
        if not replay.first_state.weights:
            raise NotChecked("there was no room in memory for a copy of the first weights")
        before = replay.baseline.output
        held = _not_changed_by_evaluation(replay)
        names = {id(each): name for model in replay.models for name, each in model.named_parameters()}
        resets = [(names.get(id(weight), ""), weight, value) for weight, value in replay.first_state.weights]
        resets += [(each.name, each.tensor, value) for each, value in _as_new(replay, held)]
        now = {storage_id(tensor) for _, tensor, _ in resets}
        states = [
            replaced(model.state_dict(), torch.Tensor, lambda each: _copy(each) if storage_id(each) in now else each)
            for model in replay.models
        ]
        trained = [_copy(tensor) for _, tensor, _ in resets]
        try:
            for _, tensor, value in resets:
                tensor.data.copy_(value)
            for model, state in zip(replay.models, states, strict=True):
                model.load_state_dict(state, strict=False)
            lost = [
                name for (name, tensor, _), value in zip(resets, trained, strict=True) if not tensor.cpu().equal(value)
            ]
            after = replay.run(with_loss=False, keep_state=True).output
        finally:
            for (_, tensor, _), value in zip(resets, trained, strict=True):
                tensor.data.copy_(value)
        yield ReloadedOutput(difference(before, after), replay.precision, lost[:_MOST_NAMES])


def _not_changed_by_evaluation(replay: Replay) -> list[Held]:
    """A recurrent state or a cache changes with every pass, and is not meant to be saved."""
    replay.run(with_loss=False)
    after = {(id(each.owner), each.path): _copy(each.tensor) for each in held_tensors(replay.models)}
    replay.restore_state()
    held = held_tensors(replay.models)
    return [each for each in held if _is_equal(each.tensor.cpu(), after.get((id(each.owner), each.path)))]


def _as_new(replay: Replay, held: list[Held]) -> Iterator[tuple[Held, Any]]:
    saved = {storage_id(each) for model in replay.models for each in tensors(model.state_dict())}
    unsaved = dict.fromkeys(each.owner for each in held if storage_id(each.tensor) not in saved)
    drawn = {owner: _drawn_by_constructor(owner) for owner in unsaved}
    for each in held:
        value = drawn.get(each.owner, {}).get(each.path, replay.first_state.held.get((id(each.owner), each.path)))
        if value is not None and value.shape == each.tensor.shape:
            yield each, value


def _drawn_by_constructor(module: Any) -> dict[str, Any]:
    if module not in origins.ARGUMENTS or sum(each.numel() for each in module.parameters()) > _LARGEST_REBUILT:
        return {}

    def build() -> Any:
        # A constructor may initialise the modules that it is given, which are the live ones.
        args, kwargs = replaced(origins.ARGUMENTS[module], torch.nn.Module, copy.deepcopy)
        return type(module)(*args, **kwargs)

    torch.manual_seed(_UNUSUAL_SEED)
    try:
        first, second = (dict(held_by(build())) for _ in range(2))
    except Exception:  # It was copied or unpickled, or its constructor can run only once.
        return {}
    return {path: each.detach() for path, each in first.items() if not _is_equal(each, second.get(path, each))}


def _is_equal(first: Any, second: Any) -> bool:
    return second is not None and torch.equal(first, second)


def _copy(tensor: Any) -> Any:
    return tensor.detach().to("cpu", copy=True)
