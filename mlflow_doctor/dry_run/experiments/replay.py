"""The script's first step, which an experiment can run again with changes."""

from __future__ import annotations

import contextlib
import inspect
import math
import random
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from mlflow_doctor.collect.loop.values import has_base
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.dry_run.experiments.losses import LossCall
from mlflow_doctor.dry_run.experiments.nested import leaves, replaced, tensors
from mlflow_doctor.dry_run.experiments.recording import Call, Input, Recording, Result, results_of
from mlflow_doctor.dry_run.experiments.state import FirstState, ModuleState

Changes = Mapping[Any, Any]
"""New values, by Input. A number as the key gives new ids to that lookup, and leaves masks made from the old ones."""
_KEPT_SCORES, _LARGE = 1024, 1 << 22
_COMPARISONS = ("eq", "ne", "gt", "__eq__", "__ne__", "__gt__")


class OutOfTime(NotChecked):
    pass


@dataclass
class Lookup:
    """A call of an embedding."""

    ids: Any
    vocabulary: int


@dataclass
class Pass:
    output: Any = None
    """The model's main output. If it returns only a loss, that of its last layer. A very wide one is thinned."""
    outputs: list[Any] = field(default_factory=list)
    loss: Any = None
    losses: list[LossCall] = field(default_factory=list)
    lookups: list[Lookup] = field(default_factory=list)
    comparisons: list[tuple[Any, Any]] = field(default_factory=list)
    """Each matrix of integers that was compared with a number, and the mask that this gave."""
    sources: dict[Any, Any] = field(default_factory=dict)
    """Tensors that receive the gradients of the inputs and the lookups, with the keys of `Changes`."""


@dataclass
class Training:
    """What was seen of the script's steps."""

    optimizers: list[Any] = field(default_factory=list)
    rates: list[float] = field(default_factory=list)
    """The highest rate of the first optimizer, at each of its steps."""
    clip_norm: float | None = None
    backwards_a_step: int = 1
    batch_size: int | None = None
    """The number of rows that the DataLoader put in a batch."""
    models: list[Any] = field(default_factory=list)


class Replay:
    def __init__(self, recording: Recording, first_state: FirstState, training: Training) -> None:
        self.recording, self.first_state, self.training = recording, first_state, training
        self.deadline = math.inf
        """By `time.monotonic()`. After it, `run` raises."""
        self._model_calls = [call for call in recording.calls if call.is_model]
        if not self._model_calls:
            raise NotChecked("the loss did not come from a call of a torch module")
        self.models: list[Any] = list(dict.fromkeys(call.function for call in self._model_calls))
        """The modules with weights that the script called itself."""
        self.inputs: list[Input] = list(dict.fromkeys(each for call in self._model_calls for each in _inputs(call)))
        """The tensors that those were given."""
        for module in recording.modes:
            if isinstance(module, torch.nn.DataParallel):
                module.device_ids = module.device_ids[:1]  # What its threads compute could not be watched.
        self._state = ModuleState(list(recording.modes))

    @property
    def has_loss(self) -> bool:
        """Whether every way from the weights to the loss was recorded."""
        given = (each for call in self.recording.calls for _, each in leaves(call.arguments, Input))
        return self.recording.loss is not None and not any(each.has_lost_gradient for each in given)

    @cached_property
    def baseline(self) -> Pass:
        """The pass in eval mode with no change."""
        found = self.run()
        if found.output is None:
            raise NotChecked("the model returned no tensor of scores or values")
        if found.output.isnan().any():
            raise NotChecked("the model's output holds NaN")
        return found

    @cached_property
    def precision(self) -> float:
        """The rounding error of the coarsest type of float in use."""
        dtypes = {dtype for call in self._model_calls for dtype in call.autocast.values()}
        dtypes |= {each.dtype for model in self.models for each in model.parameters() if each.is_floating_point()}
        return max(torch.finfo(dtype).eps for dtype in {torch.float32, *dtypes})

    def name_of(self, module: Any) -> str:
        """As in "blocks.0.attn (Attention)"."""
        paths = (
            path for root in self.training.models + self.models for path, each in root.named_modules() if each is module
        )
        return f"{path} ({type(module).__name__})" if (path := next(paths, "")) else type(module).__name__

    def run(
        self,
        changes: Changes | None = None,
        *,
        training: bool = False,
        gradients: bool = False,
        with_loss: bool = True,
        seed: int = 0,
        keep_state: bool = False,
        after_function: Callable[[Any], None] | None = None,
    ) -> Pass:
        """Run the step in eval mode, or with `training` in the script's modes.

        Each pass draws the same random numbers for the same `seed`. It starts from the same buffers and attributes,
        unless `keep_state` is set. `after_function` is called with each function of torch that was used.
        """
        if time.monotonic() > self.deadline:
            raise OutOfTime("the time for experiments ran out; --budget gives more")
        self._prepare(training, seed, keep_state)
        found, results = Pass(), dict[Call, list[Any]]()
        watcher = _Watcher(found, changes or {}, gradients and not training, after_function)

        def value_of(placeholder: Any) -> Any:
            if isinstance(placeholder, Result):
                return results[placeholder.call][placeholder.position]
            return watcher.as_source(placeholder, watcher.changes.get(placeholder, placeholder.value).clone())

        for call in self.recording.calls:
            if not with_loss and call.order > self._model_calls[-1].order:
                break
            args, kwargs = replaced(call.arguments, (Input, Result), value_of)
            if not training and has_base(call.function, "TorchLayer") and "training" in kwargs:
                kwargs = {**kwargs, "training": False}  # Keras takes its mode as an argument.
            with _as_recorded(call, gradients), _last_layers_output(call) as inner, watcher:
                results[call] = results_of(call.function, args, call.function(*args, **kwargs))
            if call.is_model:
                found.outputs += map(_thinned, results[call])
                found.output = next(map(_thinned, filter(_is_scores, [*results[call], *inner])), found.output)
        if with_loss and self.recording.loss:
            found.loss = value_of(self.recording.loss)
        return found

    def restore_state(self) -> None:
        """Put back the buffers and attributes as they were when the experiments began."""
        self._state.restore()

    def _prepare(self, training: bool, seed: int, keep_state: bool) -> None:
        if not keep_state:
            self.restore_state()
        for module, mode in self.recording.modes.items():
            module.training = mode
        if not training:
            for module in {
                call.function for call in self.recording.calls if isinstance(call.function, torch.nn.Module)
            }:
                module.eval()
        for set_seed in (torch.manual_seed, np.random.seed, random.seed):
            set_seed(seed)

    @contextlib.contextmanager
    def tracing_modules(self, visit: Callable[[Any, Any], None]) -> Iterator[list[Any]]:
        """Call `visit` with each module's first input and first output, and with the module that computed it.

        Yields the stack of the modules that are running.
        """
        running: list[Any] = []

        def entered(module: Any, args: Any, kwargs: Any) -> None:
            for each in tensors((args, kwargs))[:1]:
                visit(each, running[-1] if running else None)
            running.append(module)

        def left(module: Any, args: Any, output: Any) -> None:
            for each in tensors(output)[:1]:
                visit(each, module)
            running.pop()

        with contextlib.ExitStack() as hooks:
            for module in self.recording.modes:
                if not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_pre_hook(entered, with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(left))
            yield running


def differences(before: Any, after: Any) -> Any:
    """For each element, as a share of the typical size of `before`. An infinite score, as under a mask, counts as 0."""
    before, after = (each.detach().float().nan_to_num(0.0, 0.0, 0.0) for each in (before, after))
    return (after - before).abs_() / before.abs().flatten()[:: before.numel() // 65521 + 1].quantile(0.75).clamp(
        min=1e-6
    )


def difference(before: Any, after: Any) -> float:
    if before.shape != after.shape:
        return math.inf
    return float(differences(before, after).max()) if before.numel() else 0.0


class _Watcher(TorchFunctionMode):
    """Notes the lookups, masks and losses of a pass, and changes the lookups."""

    def __init__(self, found: Pass, changes: Changes, has_sources: bool, after_function: Any) -> None:
        super().__init__()
        self.changes = changes
        self._found, self._has_sources, self._after_function = found, has_sources, after_function

    def as_source(self, key: Any, value: Any) -> Any:
        if not (self._has_sources and value.is_floating_point() and value.layout == torch.strided):
            return value
        return value + self._found.sources.setdefault(key, torch.zeros_like(value, requires_grad=True))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        found, kwargs = self._found, kwargs or {}
        if func is torch.nn.functional.embedding:
            number = len(found.lookups)
            found.lookups.append(Lookup(self.changes.get(number, args[0]), len(args[1])))
            return self.as_source(number, func(found.lookups[-1].ids, *args[1:], **kwargs))
        result = func(*args, **kwargs)
        if loss := LossCall.of(func, args, kwargs, result):
            del loss.arguments["input"]  # It may take gigabytes.
            found.losses.append(loss)
        elif getattr(func, "__name__", "") in _COMPARISONS and type(args[-1]) is int and args[0].dim() == 2:
            found.comparisons.append((args[0], result))
        if self._after_function:
            self._after_function(func)
        return result


def _thinned(output: Any) -> Any:
    """Several copies of the scores for a large vocabulary would not fit in memory, and some say as much."""
    is_wide = (
        output.dim() > 1 and output.shape[-1] > max(4 * _KEPT_SCORES, *output.shape[:-1]) and output.numel() > _LARGE
    )
    return output[..., :: output.shape[-1] // _KEPT_SCORES].clone() if is_wide else output


def _is_scores(tensor: Any) -> bool:
    return bool(tensor.is_floating_point() and tensor.numel() > 1)


@contextlib.contextmanager
def _as_recorded(call: Call, gradients: bool) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(gradients and call.is_grad_enabled))
        for device in {"cpu", *call.autocast}:
            dtype = call.autocast.get(device)
            stack.enter_context(torch.autocast(device, dtype, enabled=dtype is not None, cache_enabled=False))
        yield


@contextlib.contextmanager
def _last_layers_output(call: Call) -> Iterator[list[Any]]:
    found: list[Any] = []

    def keep(module: Any, args: Any, output: Any) -> None:
        found[:] = tensors(output)

    has_layer = call.last_layer is not None and not isinstance(call.last_layer, torch.jit.ScriptModule)
    with call.last_layer.register_forward_hook(keep) if has_layer else contextlib.nullcontext():
        yield found


def _inputs(call: Call) -> Iterator[Input]:
    """Also gives each its name."""
    args, kwargs = call.arguments
    model = call.function
    if isinstance(model, torch.nn.DataParallel):
        model = model.module
    try:
        parameters = list(inspect.signature(model.forward).parameters.values())
    except ValueError:  # TorchScript's methods have no signature.
        parameters = []
    declared = [each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    names = [*declared, *(f"argument {number + 1}" for number in range(len(declared), len(args)))]
    for name, argument in [*zip(names, args, strict=False), *kwargs.items()]:
        for path, each in leaves(argument, Input, name):
            each.name, each.is_declared = each.name or path, each.is_declared or path in declared
            yield each
