"""Sets a model that computes in 16 bits beside itself in float32: its result, and its optimizer's updates."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mlflow_doctor.collect.torch import compat
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.experiments import OutputPrecision, PrecisionCheck, UpdatePrecision
from mlflow_doctor.dry_run.experiments.experiment import Experiment
from mlflow_doctor.dry_run.experiments.optimizers import TorchOptimizers, optimizers_of
from mlflow_doctor.dry_run.experiments.passes import differences
from mlflow_doctor.dry_run.experiments.replay import Replay
from mlflow_doctor.dry_run.trace.fingerprint import Fingerprint, distance
from mlflow_doctor.dry_run.trace.graph import Node, departure, twins_in
from mlflow_doctor.dry_run.trace.operations import OperationGraph, name_of
from mlflow_doctor.dry_run.trace.tensors import fingerprint

_NARROW = (torch.bfloat16, torch.float16)
_STEPS = 256
"""The steps on one gradient: enough to show an optimizer that carries its rounding errors, or rounds at random."""
_MOST_WEIGHTS = 8
_CORNER = 32
"""Of each weight, only this many rows and columns take the steps."""
_FAR = 10


class RaisePrecision(Experiment):
    """Measures what is lost to 16 bits, beside what their rounding explains."""

    measures = (PrecisionCheck,)
    for_each = "loss"

    def run(self, replay: Replay) -> Iterator[PrecisionCheck]:
        dtypes = {dtype for call in replay.recording.calls for dtype in call.autocast.values()}
        dtypes |= {each.dtype for each in replay.recording.weights}
        narrow = next((dtype for dtype in _NARROW if dtype in dtypes), None)
        if narrow is None:
            raise NotChecked("nothing is computed in 16 bits")

        found = PrecisionCheck(str(narrow).removeprefix("torch."), updates=_updates(replay))
        try:
            found.output = _output(replay, narrow)
        except (NotChecked, RuntimeError):  # There is no room for the model in float32, or a kernel refuses it.
            if found.updates is None:
                raise
        yield found


def _updates(replay: Replay) -> UpdatePrecision | None:
    """Give the optimizer one gradient again and again, and see how much of the movement the weights keep."""
    if not replay.recording.optimizers or not replay.recording.is_whole:
        return None
    optimizers = optimizers_of(replay)
    assert isinstance(optimizers, TorchOptimizers)
    narrow = [each for each in optimizers.parameters if each.requires_grad and each.dtype in _NARROW]
    if not narrow:
        return None

    with torch.enable_grad():
        replay.run(training=True, gradients=True).loss.backward()
    reached = [each for each in narrow if each.grad is not None and each.grad.layout == torch.strided]
    reached.sort(key=Tensor.numel, reverse=True)
    gradients = {each: _corner(each.grad) for each in reached[:_MOST_WEIGHTS]}
    for weight in replay.recording.weights:
        weight.grad = None

    as_written = _after_steps(optimizers, gradients, dtype=None)
    exact = _after_steps(optimizers, gradients, torch.float32)
    kept = possible = 0.0
    for weight in gradients:
        start = _corner(weight).float()
        wanted = exact[weight] - start
        kept += float(((as_written[weight].float() - start) * wanted).sum())
        possible += float(((exact[weight].to(weight.dtype).float() - start) * wanted).sum())
    if possible <= 0:
        return None

    largest = reached[0]
    owner = next(
        (each for each in replay.recording.modes if largest in set(compat.weights_of(each, recurse=False))), None
    )
    return UpdatePrecision(
        kept_share=kept / possible,
        rate=optimizers.rate,
        optimizer=optimizers.name,
        parameter=replay.steps.places.path_of(largest),
        line=replay.steps.origins.cast_line or replay.steps.origins.of(owner).line,
    )


def _corner(tensor: Tensor) -> Tensor:
    return tensor.detach()[(slice(_CORNER),) * min(2, tensor.dim())].clone(memory_format=torch.contiguous_format)


def _after_steps(
    optimizers: TorchOptimizers, gradients: dict[Tensor, Tensor], dtype: torch.dtype | None
) -> dict[Tensor, Tensor]:
    whole = {weight: weight.data for weight in gradients}
    try:
        for weight in gradients:
            _set_data(weight, _corner(weight).to(dtype or weight.dtype))
        optimizers.reset(optimizers.rate)
        for _ in range(_STEPS):
            for weight, gradient in gradients.items():
                weight.grad = gradient.to(weight.dtype, copy=True)
            optimizers.step_on_present_gradients()
        return {weight: weight.data for weight in gradients}
    finally:
        for weight, value in whole.items():
            _set_data(weight, value)
        optimizers.reset(optimizers.rate)


def _set_data(weight: Tensor, value: Tensor) -> None:
    weight.grad = None
    weight.data = value


def _output(replay: Replay, narrow: torch.dtype) -> OutputPrecision:
    as_written = replay.baseline.output
    exact = replay.run(with_loss=False, mode=_InFloat32()).output
    rounded = replay.run(with_loss=False, mode=_InFloat32(rounding_to=narrow)).output
    if not as_written.shape == exact.shape == rounded.shape:
        raise NotChecked("the output has another shape in float32")

    # The median is not moved by a few tokens that rounding sends to another expert.
    found = OutputPrecision(float(differences(exact, as_written).median()), float(differences(exact, rounded).median()))
    if found.difference > 2 * found.explained:
        _locate(found, replay, narrow)
    return found


def _locate(found: OutputPrecision, replay: Replay, narrow: torch.dtype) -> None:
    """Note the first operation whose result is far further from float32 than rounding takes it."""
    as_written, output = _graph(replay, None)
    exact, _ = _graph(replay, _InFloat32())
    rounded, _ = _graph(replay, _InFloat32(rounding_to=narrow))
    exact_twins = twins_in(exact, as_written)
    rounded_twins = twins_in(rounded, as_written)

    def departs(number: int) -> bool | None:
        if exact_twins[number] is None or rounded_twins[number] is None:
            return None
        explained = max(distance(exact_twins[number], rounded_twins[number]), float(torch.finfo(narrow).eps))
        is_far = distance(as_written[number].summary, exact_twins[number]) > _FAR * explained
        return is_far or None  # A difference may grow on the way, so one that is still small does not end the search.

    departed = departure(as_written, output, departs) if output is not None else []
    if departed:
        found.operation = as_written[departed[0]].name
        found.place = as_written[departed[0]].place


def _graph(replay: Replay, precision: _InFloat32 | None) -> tuple[list[Node[Fingerprint]], int | None]:
    graph = OperationGraph(replay.steps.places, fingerprint)
    with precision or contextlib.nullcontext():
        found = replay.run(with_loss=False, mode=graph)
    return graph.nodes, found.output_node


class _InFloat32(TorchFunctionMode):
    """Computes each function in float32. With `rounding_to`, whatever weights were applied to is rounded afterwards.

    That is the rounding which 16 bits are meant to bring. Positions, running sums and the like should not suffer it.
    """

    def __init__(self, rounding_to: torch.dtype | None = None) -> None:
        super().__init__()
        self._rounding_to = rounding_to

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(func)
        if name in ("half", "bfloat16"):
            return args[0].float()
        if name == "dtype" and args[0].dtype in _NARROW:
            return torch.float32
        changes_first = name == "setitem" or name.endswith("_") or name in ("iadd", "isub", "imul", "itruediv")
        if changes_first:
            widened = [*args[:1], *_widened(args[1:])]
        else:
            widened = _widened(args)
        with torch._C._DisableAutocast():
            result = func(*widened, **{key: _widened(value) for key, value in (kwargs or {}).items()})

        applies_weights = any(isinstance(each, torch.nn.Parameter) for each in args)
        if self._rounding_to and applies_weights and isinstance(result, Tensor) and result.dtype == torch.float32:
            return result.to(self._rounding_to).float()
        return result


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor) and value.dtype in _NARROW:
        return value.float()
    if isinstance(value, torch.dtype) and value in _NARROW:
        return torch.float32
    if type(value) in (list, tuple):
        return type(value)(map(_widened, value))
    return value
