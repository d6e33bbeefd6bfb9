"""Trains on the first batch alone, from the first weights, with the script's loss and optimizer."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch

from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.experiments import BatchFit, FitAttempt
from mlflow_doctor.dry_run.experiments.experiment import Experiment
from mlflow_doctor.dry_run.experiments.optimizers import KerasOptimizer, TorchOptimizer, optimizer_of
from mlflow_doctor.dry_run.experiments.replay import OutOfTime, Pass, Replay

_STEPS = 100
_FITTED = 0.7
"""An attempt ends once the loss is under this share of its first value."""
_RATES = (1e-3, 1e-2, 1e-4, 1e-1, 1e-5, 1.0, 1e-6)
_LAST_LOSSES = 5
"""A loss that swings may dip for one step, so an attempt is judged by the median of this many."""


class FitOneBatch(Experiment):
    measures = (BatchFit,)

    def run(self, replay: Replay) -> Iterator[BatchFit]:
        if not replay.has_loss:
            raise NotChecked("the way from the model to the loss could not be replayed")
        optimizer, ratios, losses = optimizer_of(replay), list[float](), replay.run().losses
        attempts = [_attempt(replay, optimizer, optimizer.rate, ratios)]
        if not attempts[0].has_fitted and replay.first_state.weights:
            for rate in _RATES:
                if not attempts[-1].was_cut_short and not math.isclose(rate, optimizer.rate):
                    attempts.append(_attempt(replay, optimizer, rate, ratios))
        with_adam = []
        if "Adam" not in optimizer.name and not any(each.has_fitted or each.was_cut_short for each in attempts):
            adam = TorchOptimizer(torch.optim.Adam(optimizer.parameters), replay)
            with_adam = [_attempt(replay, adam, rate, ratios) for rate in _RATES[:2]]
        weights, rates = {each for model in replay.models for each in model.parameters()}, replay.training.rates
        trained = sum(each.numel() for each in optimizer.parameters if each.requires_grad)
        yield BatchFit(
            optimizer.name,
            attempts,
            is_warming_up=len(rates) > 1 and rates[-1] > rates[-2],
            is_plain_loss=bool(ratios) and all(math.isclose(each, ratios[0], rel_tol=0.02) for each in ratios),
            targets=sum(loss.arguments["target"].numel() for loss in losses),
            trained_values=trained,
            frozen_values=sum(each.numel() for each in weights if not each.requires_grad),
            with_adam=with_adam,
        )


def _attempt(
    replay: Replay, optimizer: TorchOptimizer | KerasOptimizer, rate: float, ratios: list[float]
) -> FitAttempt:
    replay.first_state.restore_weights()
    optimizer.reset(rate)
    losses: list[float] = []

    def compute_loss() -> Any:
        found = replay.run(training=True, gradients=True)
        if not losses:
            ratios.append(_ratio_to_plain_loss(found))
        latest[:] = [found]
        losses.append(float(found.loss.detach()))
        return found.loss * replay.training.backwards_a_step

    latest: list[Pass] = []
    was_cut_short = False
    try:
        with torch.enable_grad():
            while len(losses) < _STEPS:
                optimizer.step(compute_loss)
                if not math.isfinite(losses[-1]) or _has_fitted(losses[0], _level(losses)):
                    break
    except OutOfTime:
        was_cut_short = True
    except RuntimeError:
        if len(losses) < 2:
            raise
        losses.append(math.nan)  # Some losses refuse a NaN, where others return one.
    if not losses:
        return FitAttempt(rate, 0, math.nan, math.nan, was_cut_short=True)
    if math.isfinite(losses[-1]):
        ratios.append(_ratio_to_plain_loss(latest[0]))
    return FitAttempt(
        rate, len(losses), losses[0], _level(losses), _has_fitted(losses[0], _level(losses)), was_cut_short
    )


def _level(losses: list[float]) -> float:
    recent = sorted(([losses[0]] * _LAST_LOSSES + losses)[-_LAST_LOSSES:])
    return recent[_LAST_LOSSES // 2] if math.isfinite(losses[-1]) else math.nan


def _has_fitted(first: float, last: float) -> bool:
    return last < first - (1 - _FITTED) * abs(first)


def _ratio_to_plain_loss(found: Pass) -> float:
    """It is the same at every step if the script only scales one loss function."""
    if len(found.losses) != 1 or not found.losses[0].can_reach_zero:
        return math.nan
    return float(found.loss.detach() / found.losses[0].result.detach().float().mean())
