"""Checks the gradients that do not come from torch's own derivatives: those of checkpoints and of custom functions.

A `detach` is left in force, since it says what the author means. So is a function whose forward pass has no slope to
agree with, as a straight-through estimator, or does nothing at all, as a reversal of the gradient.
"""

from __future__ import annotations

import contextlib
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

from mlflow_doctor.collect.torch import compat
from mlflow_doctor.core.evidence.experiments import CheckpointedGradient, FunctionSlope, GradientCheck, Place
from mlflow_doctor.dry_run.experiments.custom_functions import CustomFunction, intercepting
from mlflow_doctor.dry_run.experiments.experiment import Experiment
from mlflow_doctor.dry_run.experiments.replay import Replay
from mlflow_doctor.dry_run.experiments.slopes import slope_ratios
from mlflow_doctor.dry_run.trace.fingerprint import Fingerprint, distance
from mlflow_doctor.dry_run.trace.operations import tensors_in
from mlflow_doctor.dry_run.trace.tensors import fingerprint

_NOISE = 1e-3
"""A gradient under this share of the typical one may be only rounding, as that of a key's bias is."""
_MOST_FUNCTIONS = 12
_CHECKPOINT_GENERATOR = "_checkpoint_without_reentrant_generator"
if hasattr(torch.utils.checkpoint, f"{_CHECKPOINT_GENERATOR}_impl"):  # From torch 2.14, `checkpoint` calls this one.
    _CHECKPOINT_GENERATOR += "_impl"


@dataclass
class _Unusual:
    """What a pass did that torch's own derivatives do not cover."""

    checkpoints: list[Place] = field(default_factory=list)
    slopes: dict[type, list[FunctionSlope]] = field(default_factory=dict)


class CheckGradients(Experiment):
    """Measures each custom function's slope, and the gradients with checkpointing and without."""

    measures = (GradientCheck,)
    for_each = "loss"

    def run(self, replay: Replay) -> Iterator[GradientCheck]:
        replay.require_loss()
        unusual = _Unusual()
        with _noting(replay, unusual), torch.enable_grad():
            replay.run(training=True, gradients=True)

        found = GradientCheck(replay.precision, [slope for slopes in unusual.slopes.values() for slope in slopes])
        if unusual.checkpoints:
            as_written = _gradients(replay)
            with _without_checkpoints():
                plain = _gradients(replay)
            found.checkpoint = unusual.checkpoints[0]
            found.weights = _compare(replay, as_written, plain)
        yield found


def _gradients(replay: Replay) -> dict[Tensor, Fingerprint | None]:
    weights = [each for each in replay.recording.weights if each.requires_grad]
    try:
        with torch.enable_grad():
            loss = replay.run(training=True, gradients=True).loss
            if loss.requires_grad:
                loss.backward()
        return {each: None if each.grad is None else fingerprint(each.grad) for each in weights}
    finally:
        for weight in weights:
            weight.grad = None


def _compare(
    replay: Replay, as_written: dict[Tensor, Fingerprint | None], plain: dict[Tensor, Fingerprint | None]
) -> list[CheckpointedGradient]:
    sizes = {weight: each.norm / each.size**0.5 for weight, each in plain.items() if each and each.norm}
    typical = statistics.median_high(sizes.values()) if sizes else 0.0
    owners = {each: module for module in replay.recording.modes for each in compat.weights_of(module, recurse=False)}
    found = []
    for weight, size in sizes.items():
        if size > max(_NOISE, 10 * replay.precision) * typical:
            found.append(
                CheckpointedGradient(
                    parameter=replay.steps.places.path_of(weight) or "a parameter",
                    module=replay.steps.places.name_of(owners[weight]) if weight in owners else "",
                    difference=distance(as_written[weight], plain[weight]),
                    is_missing=as_written[weight] is None,
                )
            )
    return found


def _is_checkpoint(args: tuple[Any, ...]) -> bool:
    """Whether a custom function is given the function that it is to run again in its backward pass."""
    return bool(args) and callable(args[0]) and not isinstance(args[0], type)


@contextlib.contextmanager
def _noting(replay: Replay, unusual: _Unusual) -> Iterator[None]:
    def note_function(function: CustomFunction, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_torchs = function.kind.__module__.startswith("torch.")
        is_new = function.kind not in unusual.slopes and len(unusual.slopes) < _MOST_FUNCTIONS
        if _is_checkpoint(args):
            unusual.checkpoints.append(replay.steps.places.here())
        elif is_new and not is_torchs and any(each.requires_grad for each in tensors_in(args)):
            unusual.slopes[function.kind] = []  # What it calls in turn is not tested again.
            place = replay.steps.places.here()
            for argument, ratio in slope_ratios(function, args, kwargs).items():
                unusual.slopes[function.kind].append(_describe(replay, function, args[argument], ratio, place))
        return function(*args, **kwargs)

    generator = getattr(torch.utils.checkpoint, _CHECKPOINT_GENERATOR)

    def note_checkpoint(*args: Any, **kwargs: Any) -> Iterator[None]:
        unusual.checkpoints.append(replay.steps.places.here())
        return generator(*args, **kwargs)

    with intercepting(note_function), _as_checkpoint_generator(note_checkpoint):
        yield


def _describe(replay: Replay, function: CustomFunction, given: Tensor, ratio: float, place: Place) -> FunctionSlope:
    return FunctionSlope(
        function=function.kind.__name__,
        ratio=ratio,
        parameter=replay.steps.places.path_of(_nearest_weight(given)),
        place=place,
        backward_line=replay.steps.places.line_of(function.kind.backward),
    )


def _nearest_weight(tensor: Tensor) -> Tensor:
    """Return the first weight that the tensor's gradient goes on to."""
    waiting = [tensor.grad_fn] if tensor.grad_fn else []
    for node in waiting:
        if hasattr(node, "variable"):
            return node.variable
        waiting += [earlier for earlier, _ in node.next_functions if earlier is not None and earlier not in waiting]
    return tensor


@contextlib.contextmanager
def _without_checkpoints() -> Iterator[None]:
    """Make each checkpoint an ordinary call, whose operations autograd sees as they happen."""

    def call_directly(function: CustomFunction, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not _is_checkpoint(args) or not torch.is_grad_enabled():
            return function(*args, **kwargs)
        return function.kind.forward(_Context(), torch.enable_grad()(args[0]), *args[1:], **kwargs)

    def do_nothing(*args: Any, **kwargs: Any) -> Iterator[None]:
        yield

    with intercepting(call_directly), _as_checkpoint_generator(do_nothing):
        yield


class _Context(torch.autograd.function.FunctionCtx):
    """Takes what a checkpoint saves for a backward pass that will never be called."""


@contextlib.contextmanager
def _as_checkpoint_generator(generator: Callable[..., Iterator[None]]) -> Iterator[None]:
    """Replace what a checkpoint with `use_reentrant=False` runs before and after its function."""
    module = torch.utils.checkpoint
    original = getattr(module, _CHECKPOINT_GENERATOR)
    setattr(module, _CHECKPOINT_GENERATOR, generator)
    try:
        yield
    finally:
        setattr(module, _CHECKPOINT_GENERATOR, original)
