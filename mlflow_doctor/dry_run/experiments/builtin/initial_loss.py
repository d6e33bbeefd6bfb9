"""Measures a classifier's loss with its first weights, as a plain cross-entropy that can be set beside chance."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mlflow_doctor.collect.torch import compat
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.experiments import InitialLoss
from mlflow_doctor.dry_run.experiments.experiment import Experiment
from mlflow_doctor.dry_run.experiments.losses import Guesses, LossCall
from mlflow_doctor.dry_run.experiments.replay import Replay
from mlflow_doctor.dry_run.trace.operations import name_of

_SHRINKING = 0.001
_BY_HAND = "cross-entropy"


@dataclass
class _Classification:
    function: str
    guesses: Guesses
    layer: nn.Module | None
    """The last layer with weights of its own that ran before the loss."""


class MeasureInitialLoss(Experiment):
    """Measures the first loss, and what becomes of it when the output layer's weights are made small."""

    measures = (InitialLoss,)
    for_each = "loss"

    def run(self, replay: Replay) -> Iterator[InitialLoss]:
        first_state = replay.steps.first_state
        first_state.require_all_of(replay.recording.weights)
        with first_state.borrowed():
            found = _classification(replay)
            if found is None or found.layer is None:
                raise NotChecked("the loss is not a cross-entropy, so chance is not known")
            is_overwritten = any(map(replay.steps.origins.is_overwritten, replay.recording.modes))
            with _shrunk(found.layer):
                shrunk = _classification(replay)

        guesses = found.guesses
        # A pretrained body may end in a norm, with the new head applied as a function.
        sizes = [len(each) for _, each in compat.own_parameters(found.layer) if each.dim()]
        is_output_layer = guesses.classes in sizes or (guesses.classes == 2 and 1 in sizes)
        origin = replay.steps.origins.of(found.layer)
        was_loaded = is_output_layer and origin.is_loaded and found.function != _BY_HAND
        yield InitialLoss(
            function=found.function,
            value=guesses.loss,
            classes=guesses.classes,
            labels=guesses.labels,
            known=guesses.known,
            output_layer=replay.steps.places.name_of(found.layer),
            was_loaded=was_loaded,
            value_when_shrunk=shrunk.guesses.loss if shrunk else None,
            line=origin.line,
            has_head=is_output_layer and guesses.classes != guesses.labels,
            is_overwritten=is_overwritten,
            predicts_tokens=was_loaded and any(each.vocabulary == guesses.classes for each in replay.baseline.lookups),
        )


def _classification(replay: Replay) -> _Classification | None:
    finder = _Finder(replay)
    replay.run(training=True, mode=finder)
    if finder.found is not None or finder.softmax is None or not replay.recording.is_whole:
        return finder.found

    finder = _Finder(replay)
    with torch.enable_grad():
        loss = replay.run(training=True, gradients=True, mode=finder).loss
    return finder.by_gradient(loss)


class _Finder(TorchFunctionMode):
    """Looks for the first of torch's classification losses, and for the last softmax."""

    def __init__(self, replay: Replay) -> None:
        super().__init__()
        self.found: _Classification | None = None
        self.softmax: tuple[str, Tensor, int, nn.Module | None] | None = None
        self._owners = {each: module for module in replay.recording.modes for _, each in compat.own_parameters(module)}
        self._layer: nn.Module | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if isinstance(result, Tensor):
            for each in args:
                if isinstance(each, Tensor):
                    self._layer = self._owners.get(each, self._layer)

        loss = LossCall.of(func, args, kwargs, result)
        measured = None
        if loss and self.found is None:
            measured = loss.against_chance()
        if loss and measured:
            self.found = _Classification(loss.function, measured, self._layer)
        elif name_of(func) in ("log_softmax", "softmax"):
            dimension = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis"))
            if isinstance(dimension, int):
                self.softmax = name_of(func), result, dimension, self._layer
        return result

    def by_gradient(self, loss: Tensor) -> _Classification | None:
        """Read the labels of a cross-entropy that is written by hand from its gradient.

        That of the log-probabilities is minus each label's weight, and so never positive.
        """
        if self.softmax is None or not self.softmax[1].requires_grad:
            return None
        function, result, dimension, layer = self.softmax
        (gradient,) = torch.autograd.grad(loss, [result], allow_unused=True)
        if gradient is None or (gradient > 0).any():
            return None

        log_probabilities = result.detach().float()
        weights = -gradient.float()
        if function == "softmax":
            weights = weights * log_probabilities
            log_probabilities = log_probabilities.log()
        totals = weights.sum(dimension)
        losses = -(weights * log_probabilities.nan_to_num(neginf=0.0)).sum(dimension) / totals
        guesses = Guesses.of(losses[totals > 0], classes=result.shape[dimension])
        return _Classification(_BY_HAND, guesses, layer)


@contextlib.contextmanager
def _shrunk(layer: nn.Module) -> Iterator[None]:
    weights = [each for _, each in compat.own_parameters(layer) if each.is_floating_point()]
    saved = [each.detach().clone() for each in weights]
    try:
        for weight in weights:
            weight.data.mul_(_SHRINKING)
        yield
    finally:
        for weight, value in zip(weights, saved, strict=True):
            weight.data.copy_(value)
