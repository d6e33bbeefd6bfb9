"""Compares what a custom function's backward pass says with how its result really moves."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mlflow_doctor.dry_run.trace.operations import tensors_in
from mlflow_doctor.dry_run.trace.tensors import unseen

_STEP = 0.01
"""How far each value is moved, as a share of it."""
_SMOOTH = 0.1
"""Differences over a step and over a quarter of it agree this closely, unless the function jumps or rounds."""


def slope_ratios(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[int, float]:
    """Return, by the position of each argument, the slope that backward gives over the slope that is measured.

    Nothing is returned for a function that cannot be measured, or whose backward pass is not meant to be its slope.
    """
    positions = [number for number, each in enumerate(args) if isinstance(each, Tensor) and each.requires_grad]
    with unseen(), torch.random.fork_rng():
        try:
            ratios = {number: _Probe(function, args, kwargs, number).ratio() for number in positions}
        except (RuntimeError, TypeError, ValueError, AssertionError):  # Its kernel takes only its own type of float.
            return {}
    measured = {number: ratio for number, ratio in ratios.items() if ratio is not None}
    if len(measured) < len(ratios):
        return {}
    return measured


class _Probe:
    """Calls the function in float32 or better, with other values for one argument."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], at: int) -> None:
        self._function = function
        self._args = args
        self._kwargs = kwargs
        self._position = at
        self._value = _widened(args[at])

    def ratio(self) -> float | None:
        source = self._value.clone().requires_grad_()
        with torch.enable_grad():
            result = self._call(source.clone())
        if result.shape == source.shape and torch.equal(result, source):
            return None

        direction = torch.randn_like(self._value)
        if result.numel() == 1:
            # A fused loss may take its incoming gradient to be 1, and a random direction would hardly move it.
            (gradient,) = torch.autograd.grad(result, source, torch.ones_like(result), allow_unused=True)
            if gradient is not None:
                direction = direction.abs() * gradient.sign()
        direction *= self._value.abs()  # No value then crosses 0, where many functions have a kink or end.

        coarse = self._movement(direction, _STEP)
        fine = self._movement(direction, _STEP / 4)
        if not fine.isfinite().all() or not fine.any() or (coarse - fine).norm() > _SMOOTH * fine.norm():
            return None

        weights = torch.ones_like(fine) if result.numel() == 1 else fine
        if result.numel() > 1:
            (gradient,) = torch.autograd.grad(result, source, weights, allow_unused=True)
        claimed = 0.0 if gradient is None else float((gradient * direction).sum())
        return claimed / float((weights * fine).sum())

    def _movement(self, direction: Tensor, step: float) -> Tensor:
        return (self._call(self._value + step * direction) - self._call(self._value - step * direction)) / (2 * step)

    def _call(self, value: Tensor) -> Tensor:
        args = [_widened(each) if isinstance(each, Tensor) else each for each in self._args]
        args[self._position] = value
        torch.manual_seed(0)
        results = [each for each in tensors_in(self._function(*args, **self._kwargs)) if each.is_floating_point()]
        if not results:
            raise ValueError("the function returns no floats")
        return results[0]


def _widened(tensor: Tensor) -> Tensor:
    if tensor.is_floating_point() and tensor.dtype != torch.float64:
        return tensor.detach().to(torch.float32, copy=True)
    return tensor.detach().clone()
