"""Trains on one batch alone, from the first weights, with the script's loss and optimizer."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator

import torch
from torch import Tensor

from mlflow_doctor.core.evidence.experiments import BatchFit, FitAttempt
from mlflow_doctor.dry_run.experiments.experiment import Experiment
from mlflow_doctor.dry_run.experiments.optimizers import KerasOptimizer, TorchOptimizers, optimizers_of
from mlflow_doctor.dry_run.experiments.passes import Pass
from mlflow_doctor.dry_run.experiments.replay import OutOfTime, Replay

_STEPS = 100
_FITTED = 0.3
"""An attempt ends once the loss has fallen by this share."""
_FALLING = 0.1
"""A loss that falls by this share at the script's own rate needs no other rate."""
_RATES = (1e-3, 1e-2, 1e-4, 1e-1, 1e-5, 1.0, 1e-6)
_RATES_FOR_ADAM = (1e-3, 1e-2)
_LAST_LOSSES = 5
"""A loss that swings may dip for one step, so an attempt is judged by the median of this many."""


class FitOneBatch(Experiment):
    """Measures how far the loss falls at the script's rate and, if it does not, at others."""

    measures = (BatchFit,)
    for_each = "loss"

    def run(self, replay: Replay) -> Iterator[BatchFit]:
        replay.require_loss()
        optimizers = optimizers_of(replay)
        fitter = _Fitter(replay)
        targets = sum(loss.arguments["target"].numel() for loss in replay.run(training=True).losses)

        attempts = [fitter.attempt(optimizers, optimizers.rate, enough=_FALLING)]
        if not attempts[0].has_fitted and replay.steps.first_state.has_all_of(replay.recording.weights):
            for rate in _RATES:
                if not attempts[-1].was_cut_short and not math.isclose(rate, optimizers.rate):
                    attempts.append(fitter.attempt(optimizers, rate, enough=_FITTED))

        optimizers.reset(optimizers.rate)  # Another loss may share the optimizer, and reads the rate from it.

        with_adam = []
        if "Adam" not in optimizers.name and not any(each.has_fitted or each.was_cut_short for each in attempts):
            adam = TorchOptimizers([torch.optim.Adam(dict.fromkeys(optimizers.parameters))], replay)
            with_adam = [fitter.attempt(adam, rate, enough=_FITTED) for rate in _RATES_FOR_ADAM]

        trained = {each for each in optimizers.parameters if each.requires_grad}
        yield BatchFit(
            optimizer=optimizers.name,
            attempts=attempts,
            is_warming_up=optimizers.is_warming_up,
            is_plain_loss=fitter.has_plain_loss(),
            targets=targets,
            trained_values=sum(each.numel() for each in trained),
            frozen_values=sum(each.numel() for each in replay.recording.weights if each not in trained),
            with_adam=with_adam,
            line=replay.recording.place.line,
        )


class _Fitter:
    def __init__(self, replay: Replay) -> None:
        self._replay = replay
        self._ratios: list[float] = []
        """The ratios of the loss to torch's loss function, at the start and at the end of each attempt."""

    def has_plain_loss(self) -> bool:
        """Whether the script only scales one loss function, whose least value is 0."""
        return bool(self._ratios) and all(math.isclose(each, self._ratios[0], rel_tol=0.02) for each in self._ratios)

    def attempt(self, optimizers: TorchOptimizers | KerasOptimizer, rate: float, enough: float) -> FitAttempt:
        replay = self._replay
        replay.steps.first_state.restore_weights()
        optimizers.reset(rate)
        losses: list[float] = []
        ratios: list[float] = []

        def compute_loss() -> Tensor:
            found = replay.run(training=True, gradients=True)
            losses.append(float(found.loss.detach()))
            ratios.append(_ratio_to_plain_loss(found))
            return found.loss * replay.steps.backwards_a_step

        was_cut_short = False
        try:
            with torch.enable_grad():
                optimizers.step(compute_loss)
                while len(losses) < _STEPS and math.isfinite(losses[-1]) and not _has_fallen(losses, enough):
                    optimizers.step(compute_loss)
        except OutOfTime:
            was_cut_short = True
        except (RuntimeError, ValueError):
            if len(losses) < 2:
                raise
            losses.append(math.nan)  # Some losses and distributions refuse a NaN, where others return one.

        if not losses:
            return FitAttempt(rate, 0, math.nan, math.nan, was_cut_short=True)
        self._ratios.append(ratios[0])
        if math.isfinite(losses[-1]):
            self._ratios.append(ratios[-1])
        return FitAttempt(rate, len(losses), losses[0], _level(losses), _has_fallen(losses, enough), was_cut_short)


def _level(losses: list[float]) -> float:
    if not math.isfinite(losses[-1]):
        return math.nan
    padded = [losses[0]] * _LAST_LOSSES + losses
    return statistics.median(padded[-_LAST_LOSSES:])


def _has_fallen(losses: list[float], share: float) -> bool:
    return _level(losses) < losses[0] - share * abs(losses[0])


def _ratio_to_plain_loss(found: Pass) -> float:
    if len(found.losses) != 1 or not found.losses[0].can_reach_zero:
        return math.nan
    return float(found.loss.detach() / found.losses[0].result.detach().float().mean())
