"""Records the script's calls from one backward pass to the next, and keeps one recording of each distinct loss."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from mlflow_doctor.collect.loop.values import has_base
from mlflow_doctor.collect.torch import compat
from mlflow_doctor.collect.torch.call_tracer import (
    CallListener,
    ModuleCall,
    running_modules,
    start_listening,
    stop_listening,
)
from mlflow_doctor.core.errors import describe
from mlflow_doctor.dry_run.experiments.custom_functions import CustomFunction, intercepting
from mlflow_doctor.dry_run.experiments.nested import leaves, replaced, tensors
from mlflow_doctor.dry_run.experiments.recording import Call, Input, Recording, Result
from mlflow_doctor.dry_run.trace.operations import name_of, tensors_in
from mlflow_doctor.dry_run.trace.places import Places
from mlflow_doctor.dry_run.trace.tensors import unseen

_MOST_LOSSES = 4
_LARGEST_COPY = 1 << 28
"""The most bytes of an input that is copied. A larger one is a table that does not change, as a graph's features."""
_CUTS_GRADIENT = ("detach", "detach_", "data")


class Recorder(TorchFunctionMode, CallListener):
    """Follows what flows from the weights. All else that a call is given becomes an Input.

    A failure of its own ends the recording, and never reaches the script.
    """

    def __init__(self, places: Places) -> None:
        super().__init__()
        self.recordings: list[Recording] = []
        self.failure: str | None = None
        self._places = places
        self._results = WeakIdKeyDictionary()
        self._inputs = WeakIdKeyDictionary()
        self._order = itertools.count()
        self._outer_modules = WeakIdKeyDictionary()
        """The modules that call backward themselves, and so hold the loop and not the model."""
        self._open: tuple[object, Call | None] | None = None
        """The outermost call that is running, with its record if it has one."""
        self._last_model_call: Call | None = None
        self._hooks = contextlib.ExitStack()

    def resume(self) -> None:
        """Record until `pause`. Call both outside any function of torch, where a function mode can be removed."""
        if self.failure is not None:
            return
        self._outer_modules.update(dict.fromkeys(running_modules()))
        if not start_listening(self):
            self.failure = "a profiler or a debugger is running"
            return
        self._hooks.callback(stop_listening, self)
        self._hooks.enter_context(intercepting(self._custom_function))
        self._hooks.enter_context(self._seeing_through_loss_scaling())
        self.__enter__()
        self._hooks.callback(compat.remove_function_mode, self)

    def pause(self) -> None:
        self._hooks.close()
        self._open = None

    def keep_loss(self, loss: object) -> Recording | None:
        """Keep what led to the tensor that backward is called on. Return that, unless such a loss is already known."""
        with self._ending_on_failure():
            made_by = next((self._results[each] for each in tensors(loss) if each in self._results), None)
            last = self._last_model_call
            if made_by is not None:
                last = made_by.call
            if last is None:
                return None
            is_scalar = isinstance(loss, Tensor) and loss.numel() == 1
            found = Recording(last, made_by if is_scalar else None, self._places.here())
            if not found.heads() and not found.is_whole and self._last_model_call is not None:
                found = Recording(self._last_model_call, None, found.place)
            return self._keep(found)
        return None

    def _keep(self, found: Recording) -> Recording | None:
        for number, known in enumerate(self.recordings):
            # A recording that began in the middle of a step lacks what was computed before.
            if known.place.lines == found.place.lines and not known.is_whole and found.is_whole:
                self.recordings[number] = found
                return found
            if known.place.lines == found.place.lines and set(known.weights) == set(found.weights):
                return None
        if len(self.recordings) == _MOST_LOSSES:
            return None
        self.recordings.append(found)
        return found

    def module_entered(self, call: ModuleCall) -> None:
        with self._ending_on_failure():
            if self._open is None:
                if not self._is_wrapper(call.module):
                    self._begin_module(call)
            else:
                _, record = self._open
                if record is not None:
                    self._note_inner_module(record, call.module)

    def module_left(self, call: ModuleCall, result: Any) -> None:
        if self._open is not None and self._open[0] is call:
            self._end(call.args, result)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._function(func, args, kwargs or {})

    def _custom_function(self, function: CustomFunction, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._function(function, args, kwargs)

    def _function(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if function is torch.autograd.grad and self._open is not None and self._open[1] is not None:
            self._open[1].differentiates = True
        is_watched = self._open is None and self.failure is None and torch.is_grad_enabled()
        if not is_watched or name_of(function) in _CUTS_GRADIENT:
            return function(*args, **kwargs)

        record = None
        self._open = function, None
        with self._ending_on_failure(), unseen():
            given = tensors_in([*args, *kwargs.values()])
            if isinstance(function, CustomFunction) or any(map(self._is_from_weights, given)):
                record = self._new_call(function, args, kwargs, {})
        if record is not None:
            record.autocast = _autocast_now()
            record.differentiates = function is torch.autograd.grad
        self._open = function, record

        returned = None
        try:
            returned = function(*args, **kwargs)
        finally:
            self._end(args, returned)
        return returned

    def _begin_module(self, call: ModuleCall) -> None:
        self._open = call, None
        if not torch.is_grad_enabled() or compat.is_capturing():
            return
        autocast = _autocast_now()
        with unseen():
            has_weights = next(compat.weights_of(call.module), None) is not None
            if has_weights or any(map(self._is_from_weights, tensors((call.args, call.kwargs)))):
                function = call.module.forward if call.is_direct else call.module
                record = self._new_call(function, call.args, call.kwargs, autocast)
                self._note_inner_module(record, call.module)
                self._open = call, record

    def _note_inner_module(self, record: Call, module: nn.Module) -> None:
        if not record.modules:
            record.modules.append(module)
            self._places.learn(module)
        if compat.own_parameters(module):
            record.last_layers.append(module)

    def _new_call(
        self, function: Callable[..., Any], args: Any, kwargs: Mapping[str, Any], autocast: dict[str, torch.dtype]
    ) -> Call:
        arguments = replaced((tuple(args), dict(kwargs)), (Tensor, np.ndarray), self._placeholder)
        return Call(next(self._order), function, arguments, autocast, self._places.here())

    def _end(self, args: tuple[Any, ...], returned: Any) -> None:
        record = self._open[1] if self._open else None
        if record is not None:
            with self._ending_on_failure(), unseen():
                record.kept_attributes = list(self._new_attributes(record.modules))
                results = record.results(args, returned)
                has_layers = any(layer not in record.modules for layer in record.last_layers)
                gives_numbers = all(each.numel() == 1 for each in results) and not all(map(Tensor.dim, results))
                record.is_criterion = gives_numbers and not has_layers
                for position, result in enumerate(results):
                    # What a function samples or picks stays as it was, since the rest of the step may rest on that.
                    if record.modules or result.is_floating_point() or result.is_complex():
                        self._results[result] = Result(record, position)
                if record.models:
                    self._last_model_call = record
        self._open = None

    def _new_attributes(self, modules: list[nn.Module]) -> Iterator[tuple[nn.Module, str]]:
        """Yield the attributes in which the call left results.

        One that holds only what earlier calls made is the script's own store, as of an episode's actions.
        """
        for module in (each for outer in modules for each in outer.modules()):
            for name, value in vars(module).items():
                if name.startswith("_"):
                    continue
                held = (tensor for _, tensor in leaves(value, Tensor, opens_objects=False))
                if any(tensor.grad_fn is not None and tensor not in self._results for tensor in held):
                    yield module, name

    def _is_from_weights(self, tensor: Tensor) -> bool:
        return tensor.requires_grad or tensor in self._results

    def _placeholder(self, value: Tensor | np.ndarray[Any, Any]) -> object:
        if isinstance(value, np.ndarray):
            is_numeric = value.dtype.kind in "bif" and value.ndim > 0 and value.nbytes <= _LARGEST_COPY
            if not is_numeric:
                return value
            return Input(torch.tensor(value.copy()), is_numpy=True)
        if value in self._results and not compat.is_parameter(value):
            return self._results[value]
        if compat.is_parameter(value) or (value.requires_grad and value.is_leaf):
            return value

        version, known = self._inputs.get(value, (None, None))
        if version != compat.version(value):
            copy = value.detach()
            if value.numel() * value.element_size() <= _LARGEST_COPY:
                copy = copy.clone()
            known = Input(copy, has_lost_gradient=value.requires_grad)
            self._inputs[value] = compat.version(value), known
        return known

    def _is_wrapper(self, module: nn.Module) -> bool:
        """Whether the module only passes its call on, so that what it calls is recorded in its place."""
        if isinstance(module, nn.DataParallel):
            # On several GPUs it calls copies that have no weights of their own, so its own call is recorded.
            return len(module.device_ids) <= 1
        # Under DDP, Lightning replaces a module's `forward` for one call, to reach its `training_step`.
        is_redirected = has_base(module, "LightningModule") and not hasattr(module.forward, "__self__")
        is_compiled = "_orig_mod" in dict(compat.children(module))
        is_distributed = isinstance(module, nn.parallel.DistributedDataParallel)
        return is_redirected or is_compiled or is_distributed or module in self._outer_modules

    @contextlib.contextmanager
    def _seeing_through_loss_scaling(self) -> Iterator[None]:
        """Let a loss that a GradScaler has scaled stand for the loss itself."""
        scale = torch.amp.GradScaler.scale

        @functools.wraps(scale)
        def recorded_scale(scaler: torch.amp.GradScaler, outputs: Any) -> Any:
            scaled = scale(scaler, outputs)
            if isinstance(outputs, Tensor) and outputs in self._results:
                self._results[scaled] = self._results[outputs]
            return scaled

        torch.amp.GradScaler.scale = recorded_scale
        try:
            yield
        finally:
            torch.amp.GradScaler.scale = scale

    @contextlib.contextmanager
    def _ending_on_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failure = self.failure or f"mlflow-doctor failed to record the step: {describe(error)}"


def _autocast_now() -> dict[str, torch.dtype]:
    devices = [device for device in ("cpu", "cuda", "xpu") if torch.is_autocast_enabled(device)]
    return {device: torch.get_autocast_dtype(device) for device in devices}
