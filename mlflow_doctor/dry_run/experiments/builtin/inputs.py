"""Changes each input in turn, and watches the outputs and the loss."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.experiments import InputEffect
from mlflow_doctor.dry_run.experiments.experiment import Experiment
from mlflow_doctor.dry_run.experiments.leaks import NOTICEABLE
from mlflow_doctor.dry_run.experiments.recording import Input
from mlflow_doctor.dry_run.experiments.replay import Pass, Replay, difference

_MOST_INPUTS = 8
_NEARLY_ZERO, _SMALL_WEIGHT = 1e-3, 0.1


class ChangeEachInput(Experiment):
    measures = (InputEffect,)

    def run(self, replay: Replay) -> Iterator[InputEffect]:
        found, before = list[InputEffect](), replay.baseline
        for given in replay.inputs[:_MOST_INPUTS]:
            if (changed := _other_values(given.value)) is None:
                continue
            effects = _effects(replay, before, given, changed, training=False)
            is_seen = any(each.changes_output for each in found)
            if (max(effects) if is_seen else effects[0]) <= NOTICEABLE:
                # An input may be used only in training, and a new BatchNorm can make every output alike in eval mode.
                with _without_zero_weights(replay):
                    effects = _effects(replay, replay.run(training=True), given, changed, training=True)
            shape, is_mask = list(given.value.shape), bool(((changed == 0) | (changed == 1)).all())
            found.append(
                InputEffect(given.name, shape, given.is_declared, max(effects), effects[0] > NOTICEABLE, is_mask)
            )
        if not found:
            raise NotChecked("the model was given no tensor whose values vary")
        yield from found


def _other_values(value: Any) -> Any:
    """The same values in another order, so that they stay valid. None if they are all alike."""
    if value.layout != torch.strided or not value.numel() or (value == value.flatten()[0]).all():
        return None
    shuffled = value.flatten()[torch.randperm(value.numel())].reshape(value.shape)
    return value.flatten().roll(1).reshape(value.shape) if torch.equal(shuffled, value) else shuffled


def _effects(replay: Replay, before: Pass, given: Input, changed: Any, training: bool) -> list[float]:
    """The first is that on the main output."""
    try:
        after = replay.run({given: changed}, training=training)
    except (RuntimeError, IndexError, ValueError, AssertionError):  # The model read the input, and refused it.
        return [float("inf")]
    pairs = zip([before.output, before.loss, *before.outputs], [after.output, after.loss, *after.outputs], strict=False)
    return [difference(old, new) for old, new in pairs if old is not None]


@contextlib.contextmanager
def _without_zero_weights(replay: Replay) -> Iterator[None]:
    """Adapters, gates and some output layers start at zero, and ignore their input until they have been trained."""
    trained = {each for model in replay.models for each in model.parameters() if each.requires_grad and each.numel()}
    saved = [(each.data, each.data.clone()) for each in trained if each.data.abs().max() < _NEARLY_ZERO]
    try:
        for weight, _ in saved:
            weight.normal_(std=_SMALL_WEIGHT)
        yield
    finally:
        for weight, value in saved:
            weight.copy_(value)
