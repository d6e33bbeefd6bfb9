"""The script's optimizers, made to start again at a chosen rate."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from mlflow_doctor.collect.loop.values import has_base
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.dry_run.experiments.replay import Replay

_LOSS_SCALE = 256.0


class TorchOptimizers:
    """The optimizers that step on one loss. Their rates keep their proportions, and `rate` is the highest."""

    def __init__(self, optimizers: list[Optimizer], replay: Replay) -> None:
        self.name = " and ".join(dict.fromkeys(type(each).__name__ for each in optimizers))
        self.parameters = [each for optimizer in optimizers for each in parameters_of(optimizer)]
        self.is_warming_up = _may_rise(optimizers[0], replay)
        self._optimizers = list(optimizers)
        self._rates = [_peak_rate(group, each, replay) for each in optimizers for group in each.param_groups]
        self.rate = max(self._rates)
        self._clip = replay.steps.clip
        self._has_half = any(torch.float16 in call.autocast.values() for call in replay.recording.calls)

    def reset(self, rate: float) -> None:
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        for group, own_rate in zip(groups, self._rates, strict=True):
            group["lr"] = rate * own_rate / self.rate if self.rate else rate
        for number, optimizer in enumerate(self._optimizers):
            optimizer.state.clear()
            if isinstance(optimizer, torch.optim.Adagrad):  # It makes its state only in its constructor.
                start = optimizer.defaults["initial_accumulator_value"]
                self._optimizers[number] = torch.optim.Adagrad(optimizer.param_groups, initial_accumulator_value=start)
        self._scaler = torch.amp.GradScaler(self.parameters[0].device.type, _LOSS_SCALE, enabled=self._has_half)

    def step(self, compute_loss: Callable[[], Tensor]) -> None:
        def closure() -> Tensor:
            for optimizer in self._optimizers:
                optimizer.zero_grad()
            loss = compute_loss()
            self._scaler.scale(loss).backward()
            for optimizer in self._optimizers:
                self._scaler.unscale_(optimizer)
            if self._clip and any(each.grad is not None for each in self.parameters):
                self._clip(self.parameters)
            return loss

        if isinstance(self._optimizers[0], torch.optim.LBFGS):
            self._optimizers[0].step(closure)
            return
        closure()
        for optimizer in self._optimizers:
            with _unless_it_needs_the_script(optimizer):
                self._scaler.step(optimizer)
        self._scaler.update()

    def step_on_present_gradients(self) -> None:
        for optimizer in self._optimizers:
            with _unless_it_needs_the_script(optimizer):
                optimizer.step()


class KerasOptimizer:
    """The optimizer of a Keras model, which is not one of torch's."""

    def __init__(self, model: Any) -> None:
        self.name = type(model.optimizer).__name__
        self.parameters = [each.value for each in model.trainable_weights]
        self.is_warming_up = False
        self.rate = float(model.optimizer.learning_rate)
        self._model = model

    def reset(self, rate: float) -> None:
        own = self._model.optimizer
        self._optimizer = type(own).from_config({**own.get_config(), "learning_rate": rate})

    def step(self, compute_loss: Callable[[], Tensor]) -> None:
        gradients = torch.autograd.grad(compute_loss(), self.parameters, allow_unused=True)
        with torch.no_grad():
            self._optimizer.apply(list(gradients), self._model.trainable_weights)


def optimizers_of(replay: Replay) -> TorchOptimizers | KerasOptimizer:
    if replay.recording.optimizers:
        return TorchOptimizers(replay.recording.optimizers, replay)
    for model in replay.recording.modules:
        if has_base(model, "TorchLayer") and getattr(model, "optimizer", None) is not None:
            return KerasOptimizer(model)
    raise NotChecked("no optimizer took a step")


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


@contextlib.contextmanager
def _unless_it_needs_the_script(optimizer: Optimizer) -> Iterator[None]:
    """Give up on a step that takes arguments, as SAM's does, or that misses a state which its constructor made."""
    try:
        yield
    except (KeyError, TypeError, AssertionError) as error:
        if type(optimizer).__module__.startswith("torch."):
            raise
        raise NotChecked(f"{type(optimizer).__name__} cannot be started again without the script") from error


def _may_rise(optimizer: Optimizer, replay: Replay) -> bool:
    """Return whether the rate is rising, or is held level by the script, as by a warm-up that moves once an epoch."""
    is_level = len(set(replay.steps.rates.get(optimizer, []))) == 1
    return _is_rising(optimizer, replay) or (is_level and optimizer in replay.steps.hand_scheduled)


def _is_rising(optimizer: Optimizer, replay: Replay) -> bool:
    rates = replay.steps.rates.get(optimizer, [])
    return len(rates) > 1 and rates[-1] > rates[-2]


def _peak_rate(group: dict[str, Any], optimizer: Optimizer, replay: Replay) -> float:
    if group.get("lr") is None:
        raise NotChecked("the optimizer chooses its own rate")
    rates = [float(group.get(key) or 0) for key in ("lr", "initial_lr", "max_lr")]
    if _is_rising(optimizer, replay) and "initial_lr" not in group:
        # A warm-up that is written by hand usually heads for the rate that the optimizer was made with.
        rates.append(float(optimizer.defaults["lr"]))
    return max(rates)
