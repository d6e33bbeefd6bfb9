"""The script's optimizer, made to start again at a chosen rate."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from mlflow_doctor.collect.loop.values import has_base
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.dry_run.experiments.replay import Replay


class TorchOptimizer:
    def __init__(self, optimizer: Any, replay: Replay) -> None:
        self.name = type(optimizer).__name__
        self.parameters = [each for group in optimizer.param_groups for each in group["params"]]
        self._optimizer, self._clip_norm = optimizer, replay.training.clip_norm
        self._rates = [_peak_rate(group) for group in optimizer.param_groups]
        rates = replay.training.rates
        if len(rates) > 1 and rates[-1] > rates[-2] and "initial_lr" not in optimizer.param_groups[0]:
            # A warm-up that is written by hand usually heads for the rate that the optimizer was made with.
            self._rates = [max(each, float(optimizer.defaults["lr"])) for each in self._rates]
        self.rate = max(self._rates)
        self._has_half = any(torch.float16 in call.autocast.values() for call in replay.recording.calls)

    def reset(self, rate: float) -> None:
        for group, own in zip(self._optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate * (own / self.rate if self.rate else 1.0)
        self._optimizer.state.clear()
        if isinstance(self._optimizer, torch.optim.Adagrad):  # It makes its state only in its constructor.
            self._optimizer = torch.optim.Adagrad(self._optimizer.param_groups)
        self._scaler = torch.amp.GradScaler(self.parameters[0].device.type, 256.0, enabled=self._has_half)

    def step(self, compute_loss: Callable[[], Any]) -> None:
        def closure() -> Any:
            self._optimizer.zero_grad()
            loss = compute_loss()
            self._scaler.scale(loss).backward()
            self._scaler.unscale_(self._optimizer)
            if self._clip_norm:
                torch.nn.utils.clip_grad_norm_(self.parameters, self._clip_norm)
            return loss

        if self._has_half:
            closure()
            self._scaler.step(self._optimizer)
            self._scaler.update()
        else:
            self._optimizer.step(closure)


class KerasOptimizer:
    def __init__(self, model: Any) -> None:
        self.name, self.rate = type(model.optimizer).__name__, float(model.optimizer.learning_rate)
        self.parameters = [each.value for each in model.trainable_weights]
        self._model = model

    def reset(self, rate: float) -> None:
        own = self._model.optimizer
        self._optimizer = type(own).from_config({**own.get_config(), "learning_rate": rate})

    def step(self, compute_loss: Callable[[], Any]) -> None:
        gradients = torch.autograd.grad(compute_loss(), self.parameters, allow_unused=True)
        with torch.no_grad():
            self._optimizer.apply(list(gradients), self._model.trainable_weights)


def optimizer_of(replay: Replay) -> TorchOptimizer | KerasOptimizer:
    optimizers, model = replay.training.optimizers, replay.models[0]
    if not optimizers and has_base(model, "TorchLayer") and getattr(model, "optimizer", None) is not None:
        return KerasOptimizer(model)
    if len(optimizers) != 1:
        raise NotChecked("several optimizers take turns" if optimizers else "no optimizer took a step")
    return TorchOptimizer(optimizers[0], replay)


def _peak_rate(group: dict[str, Any]) -> float:
    if group.get("lr") is None:
        raise NotChecked("the optimizer chooses its own rate")
    return max(float(group.get(key) or 0) for key in ("lr", "initial_lr", "max_lr"))
