"""One of the script's steps, which an experiment can run again with changes."""

from __future__ import annotations

import contextlib
import inspect
import math
import random
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.dry_run.experiments.nested import leaves, replaced, tensors
from mlflow_doctor.dry_run.experiments.origins import Origins
from mlflow_doctor.dry_run.experiments.passes import Changes, Pass, PassWatcher
from mlflow_doctor.dry_run.experiments.recording import Call, Input, Placeholder, Recording, Result
from mlflow_doctor.dry_run.experiments.state import FirstState, ModuleState
from mlflow_doctor.dry_run.trace.operations import OperationGraph
from mlflow_doctor.dry_run.trace.places import Places

_KEPT_SCORES = 1024
_LARGE_OUTPUT = 1 << 22
_NO_MEMORY = re.compile("out of memory|can't allocate memory")
"""What torch says for a device and for the CPU. Only on CUDA has the error a class of its own."""


class OutOfTime(NotChecked):
    """The experiments have used up their budget."""


class Refused(NotChecked):
    """The model raised an error for an input that we had changed, as it may if it checks or searches that input."""


@dataclass
class ObservedSteps:
    """What was seen of the script's own steps."""

    first_state: FirstState
    origins: Origins
    places: Places
    rates: dict[torch.optim.Optimizer, list[float]] = field(default_factory=dict)
    """The highest rate of each optimizer, at each of its steps."""
    hand_scheduled: set[torch.optim.Optimizer] = field(default_factory=set)
    """The optimizers whose rate the script sets itself, with no scheduler of torch's."""
    clip: Callable[[list[Tensor]], object] | None = None
    backwards_a_step: int = 1
    batch_size: int | None = None
    """The number of rows that the DataLoader put in a batch."""
    recordings: list[Recording] = field(default_factory=list)
    deadline: float = math.inf
    """The time, by `time.monotonic()`, after which no pass begins."""


class Replay:
    """Runs the way to one loss, and looks at one of the models on it: its `head`."""

    def __init__(self, recording: Recording, head: Call | None, steps: ObservedSteps) -> None:
        self.recording = recording
        self.steps = steps
        self._head = head
        self._last_layer = head.last_layers[-1] if head and head.last_layers else None
        self._has_loss_in_eval_mode = True
        self._way_to_head = head.leading_here() if head else []
        model_calls = [call for call in self._way_to_head if call.models]
        self.models: list[nn.Module] = list(dict.fromkeys(each for call in model_calls for each in call.models))
        """The modules with weights that the script called itself, up to the head."""
        self.inputs: list[Input] = list(dict.fromkeys(each for call in model_calls for each in _named_inputs(call)))
        """The tensors that those were given."""
        for module in recording.modes:
            if isinstance(module, nn.DataParallel):
                module.device_ids = module.device_ids[:1]  # What its threads compute could not be watched.
        self._state = ModuleState(list(recording.modes))

    @property
    def name(self) -> str:
        """The name of the head's models."""
        if self._head is None:
            return ""
        return " and ".join(map(self.steps.places.name_of, self._head.models))

    @property
    def line(self) -> str:
        """The user's line that called the head."""
        if self._head is None:
            return ""
        return self._head.place.line

    @cached_property
    def baseline(self) -> Pass:
        """The pass in eval mode with no change."""
        if self._head is None:
            raise NotChecked("the loss comes from weights alone, with no call of a module")
        try:
            found = self.run()
        except (RuntimeError, LookupError, TypeError, ValueError):
            # In eval mode a model may return labels, or leave out its auxiliary outputs, and the loss cannot use that.
            self._has_loss_in_eval_mode = False
            found = self.run()
        if found.is_from_layer and self._go_back_to_data(self._head):
            found = self.run()
        if found.output is None:
            raise NotChecked("the model returned no tensor of scores or values")
        if found.output.isnan().any():
            raise NotChecked("the model's output holds NaN")
        return found

    @cached_property
    def precision(self) -> float:
        """The machine epsilon of the coarsest type of float in use."""
        dtypes = {dtype for call in self.recording.calls for dtype in call.autocast.values()}
        dtypes |= {each.dtype for each in self.recording.weights if each.is_floating_point()}
        return float(max(torch.finfo(dtype).eps for dtype in {torch.float32, *dtypes}))

    def require_loss(self) -> None:
        if not self.recording.is_whole:
            raise NotChecked("a part of the loss was computed out of our sight")

    def run(
        self,
        changes: Changes | None = None,
        *,
        training: bool = False,
        gradients: bool = False,
        with_loss: bool = True,
        seed: int = 0,
        keep_state: bool = False,
        mode: TorchFunctionMode | None = None,
    ) -> Pass:
        """Run the step in eval mode, or with `training` in the script's modes.

        Each pass draws the same random numbers for the same `seed`. It starts from the same buffers and attributes,
        unless `keep_state` is set. A function mode that is given as `mode` sees each function of torch.
        """
        if time.monotonic() > self.steps.deadline:
            raise OutOfTime("the time for experiments ran out; --budget gives more")
        self._prepare(training, seed, keep_state)
        found = Pass()
        watcher = PassWatcher(found, changes or {}, has_sources=gradients and not training)
        results: dict[Call, list[Tensor]] = {}

        def value_of(placeholder: Placeholder) -> Any:
            if isinstance(placeholder, Result):
                return results[placeholder.call][placeholder.position]
            assert isinstance(placeholder, Input)
            return watcher.value_of(placeholder)

        with_loss = with_loss and (training or self._has_loss_in_eval_mode)
        calls = self.recording.calls if with_loss else self._way_to_head
        may_refuse = bool(changes) and mode is None  # Under a mode of ours, an error may be that mode's.
        needs_graph = gradients or any(call.differentiates for call in calls)
        for call in calls:
            args, kwargs = replaced(call.arguments, Placeholder, value_of)
            if not training and kwargs.get("training") is True:
                kwargs = {**kwargs, "training": False}  # Keras and torch's functions take their mode as an argument.
            watcher.notes_lookups = call in self._way_to_head
            layer = self._last_layer if call is self._head else None
            with _as_recorded(call, needs_graph), _output_of(layer) as inner:
                with _refusing(may_refuse), mode or contextlib.nullcontext(), watcher:
                    returned = call.function(*args, **kwargs)
                results[call] = call.results(args, returned)
            if call.models:
                copies = {each: _copied(each) for each in results[call]}
                found.outputs += [copies[each] for each in results[call]]
                if call is self._head:
                    _choose_output(found, copies, inner, mode)

        if with_loss and self.recording.loss:
            found.loss = value_of(self.recording.loss)
        if needs_graph and not gradients:
            found.detach()
        return found

    def restore_state(self) -> None:
        """Put back the buffers and attributes as they were when the experiments began."""
        self._state.restore()

    def _go_back_to_data(self, head: Call) -> bool:
        """Take the last layer that the data reaches, and return whether that is a change.

        Later ones may only project weights, such as a codebook.
        """
        for layer in reversed(head.last_layers):
            self._last_layer = layer
            graph: OperationGraph[None] = OperationGraph(self.steps.places, summarise=lambda tensor: None)
            found = self.run(with_loss=False, mode=graph)
            if found.output_node in graph.computed_from(found.given.values()):
                return layer is not head.last_layers[-1]
        self._last_layer = head.last_layers[-1]
        return False

    def _prepare(self, training: bool, seed: int, keep_state: bool) -> None:
        if not keep_state:
            self.restore_state()
        for module, mode in self.recording.modes.items():
            module.training = mode
        if not training:
            for module in self.recording.modules:
                module.eval()
        if all(each.is_cpu for each in self.recording.weights):
            torch.default_generator.manual_seed(seed)  # Seeding every kind of device takes longer than a small pass.
        else:
            torch.manual_seed(seed)
        np.random.seed(seed)
        random.seed(seed)


@contextlib.contextmanager
def _refusing(may_refuse: bool) -> Iterator[None]:
    """Turn the model's error into `Refused`. A lack of memory is no refusal, and leaves the experiment unfinished."""
    try:
        yield
    except Exception as error:
        if not may_refuse or isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
            raise
        raise Refused(f"the model refuses a changed input, with {type(error).__name__}") from error


def _choose_output(
    found: Pass, returned: dict[Tensor, Tensor], inner: list[Tensor], mode: TorchFunctionMode | None
) -> None:
    """Take the first tensor of scores that the model returned, or else that its last layer did.

    `returned` has a copy for each tensor.
    """
    scores = [each for each in [*returned, *inner] if each.is_floating_point() and each.numel() > 1]
    scores = [each for each in scores if each.layout == torch.strided]
    if not scores:  # The model may score one sample at a time.
        scores = [each for each in inner if each.is_floating_point() and each.numel() == 1]
    if scores:
        found.is_from_layer = scores[0] not in returned
        found.output = _copied(scores[0]) if found.is_from_layer else returned[scores[0]]
        if isinstance(mode, OperationGraph):
            found.output_node = mode.number_of(scores[0])


def _copied(output: Tensor) -> Tensor:
    """Return a copy, since the script may go on to change the output in place.

    Several copies of the scores for a large vocabulary would not fit in memory, and some of them say as much.
    """
    is_large = output.layout == torch.strided and output.dim() > 1 and output.numel() > _LARGE_OUTPUT
    if is_large and output.shape[-1] > max(4 * _KEPT_SCORES, *output.shape[:-1]):
        output = output[..., :: output.shape[-1] // _KEPT_SCORES]
    return output.clone()


@contextlib.contextmanager
def _as_recorded(call: Call, gradients: bool) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(gradients))
        for device in {"cpu", *call.autocast}:
            dtype = call.autocast.get(device)
            stack.enter_context(torch.autocast(device, dtype, enabled=dtype is not None, cache_enabled=False))
        yield


@contextlib.contextmanager
def _output_of(layer: nn.Module | None) -> Iterator[list[Tensor]]:
    found: list[Tensor] = []

    def keep(module: nn.Module, args: Any, output: Any) -> None:
        found[:] = tensors(output)

    with contextlib.ExitStack() as stack:
        if layer is not None and not isinstance(layer, torch.jit.ScriptModule):
            stack.enter_context(layer.register_forward_hook(keep))
        yield found


def _named_inputs(call: Call) -> Iterator[Input]:
    """Yield the inputs of a model's call, after giving each the name of its parameter."""
    args, kwargs = call.arguments
    declared = _parameter_names(call.function)
    names = [*declared, *(f"argument {number + 1}" for number in range(len(declared), len(args)))]
    for name, argument in [*zip(names, args, strict=False), *kwargs.items()]:
        for path, each in leaves(argument, Placeholder, name):
            if isinstance(each, Input):
                each.name = each.name or path
                each.is_declared = each.is_declared or path in declared
                yield each


def _parameter_names(function: Callable[..., Any]) -> list[str]:
    if isinstance(function, nn.DataParallel):
        function = function.module
    if isinstance(function, nn.Module):
        function = function.forward
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # TorchScript's methods have no signature.
        return []
    return [each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
