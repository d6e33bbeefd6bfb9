"""Records how the first loss was computed, as calls that can be made again.

A call is that of a module which no other module called, or of a function of torch between such modules and the loss.
Each call refers to those that made its arguments, so whatever does not lead to the loss is dropped by itself.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from mlflow_doctor.collect.loop.values import has_base
from mlflow_doctor.collect.torch import compat
from mlflow_doctor.dry_run.experiments.losses import LossCall
from mlflow_doctor.dry_run.experiments.nested import leaves, replaced, tensors


@dataclass(eq=False)
class Input:
    """A copy of a tensor that the step was given."""

    value: Any
    name: str = ""
    is_declared: bool = False
    """It is a named parameter of `forward`."""
    has_lost_gradient: bool = False
    """It was computed from the weights in a way that was not recorded."""


@dataclass(eq=False)
class Call:
    order: int
    function: Any
    arguments: Any
    """The positional and the keyword arguments, with an Input or a Result for each tensor that is not a weight."""
    is_grad_enabled: bool
    autocast: dict[str, Any]
    """The dtype for each type of device that autocast was on for."""
    is_model: bool
    against_chance: tuple[str, float, int, int] | None = None
    """Of the first classification loss within the call, with the name of its function in front."""
    last_layer: Any = None


@dataclass(eq=False)
class Result:
    call: Call
    position: int


def results_of(function: Any, args: Any, returned: Any) -> list[Any]:
    return [args[0]] if function is torch.Tensor.__setitem__ else tensors(returned)


class Recording(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.loss: Result | None = None
        self.modes: dict[Any, bool] = {}
        """Whether each module was in training mode."""
        self._results, self._inputs, self._unscaled = (WeakIdKeyDictionary() for _ in range(3))
        self._order = itertools.count()
        self._running: Call | None = None
        self._last_model_call: Call | None = None
        self._is_inside = self._is_entered = False

    def start(self) -> None:
        call_module, scale = self._originals = torch.nn.Module._call_impl, torch.amp.GradScaler.scale

        @functools.wraps(call_module)
        def recorded_call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self._running is not None and compat.own_parameters(module):
                self._running.last_layer = module
            if self._is_inside or not torch.is_grad_enabled() or _is_wrapper(module) or compat.is_capturing():
                return call_module(module, *args, **kwargs)
            if not self._is_entered:
                self._is_entered = True
                self.__enter__()
            return self._record(module, functools.partial(call_module, module), args, kwargs)

        @functools.wraps(scale)
        def recorded_scale(scaler: Any, outputs: Any) -> Any:
            scaled = scale(scaler, outputs)
            if isinstance(outputs, torch.Tensor):
                self._unscaled[scaled] = self._results.get(outputs)
            return scaled

        torch.nn.Module._call_impl, torch.amp.GradScaler.scale = recorded_call, recorded_scale

    def stop(self, loss: Any) -> None:
        """`loss` is what backward was called on."""
        torch.nn.Module._call_impl, torch.amp.GradScaler.scale = self._originals
        compat.remove_function_mode(self)
        self._is_inside = True
        if isinstance(loss, torch.Tensor) and loss.numel() == 1:
            self.loss = self._unscaled.get(loss) or self._results.get(loss)
        self.calls = _leading_to(self.loss.call) if self.loss else []
        if not any(call.is_model for call in self.calls):
            self.loss, self.calls = None, _leading_to(self._last_model_call) if self._last_model_call else []
        called = [call.function for call in self.calls if isinstance(call.function, torch.nn.Module)]
        self.modes = {module: module.training for each in dict.fromkeys(called) for module in each.modules()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_inside:
            return self._call(func, args, kwargs)
        if any(each in self._results or each.requires_grad for each in tensors((args, kwargs))):
            return self._record(func, lambda *given, **named: self._call(func, given, named), args, kwargs)
        return func(*args, **kwargs)

    def _call(self, function: Any, args: Any, kwargs: Any) -> Any:
        result, running = function(*args, **kwargs), self._running
        if running and not running.against_chance and (loss := LossCall.of(function, args, kwargs, result)):
            found = loss.against_chance()
            running.against_chance = found and (loss.function, *found)
        return result

    def _record(self, function: Any, make_call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._is_inside = True
        try:
            weight = next(function.parameters(), None) if isinstance(function, torch.nn.Module) else None
            is_model = weight is not None
            devices = {each.device.type for each in tensors((args, kwargs, weight))} - {"meta"}
            autocast = {each: torch.get_autocast_dtype(each) for each in devices if torch.is_autocast_enabled(each)}
            arguments = replaced((args, kwargs), torch.Tensor, self._placeholder)
            call = self._running = Call(
                next(self._order), function, arguments, torch.is_grad_enabled(), autocast, is_model,
                last_layer=function if is_model else None,
            )  # fmt: skip
            returned = make_call(*args, **kwargs)
            if is_model or any(leaves(arguments, (Result, torch.Tensor))):
                for position, each in enumerate(results_of(function, args, returned)):
                    self._results[each] = Result(call, position)
            self._last_model_call = call if is_model else self._last_model_call
            return returned
        finally:
            self._is_inside, self._running = False, None

    def _placeholder(self, tensor: Any) -> Any:
        if compat.is_parameter(tensor) or (tensor.requires_grad and tensor.is_leaf):
            return tensor
        result = self._results.get(tensor)
        # A custom autograd function computes with gradients off, and then gives its result a gradient.
        if result and (result.call.is_grad_enabled or not tensor.requires_grad):
            return result
        version, known = self._inputs.get(tensor, (None, None))
        if version != compat.version(tensor):
            known = Input(tensor.detach().clone(), has_lost_gradient=tensor.requires_grad)
            self._inputs[tensor] = compat.version(tensor), known
        return known


def _is_wrapper(module: Any) -> bool:
    """Under DDP, Lightning replaces a module's `forward` for one call, to reach its `training_step`."""
    is_redirected = has_base(module, "LightningModule") and not hasattr(module.forward, "__self__")
    is_parallel = isinstance(module, torch.nn.parallel.DistributedDataParallel)
    # On several GPUs, DataParallel calls copies that have no weights of their own, so its own call is recorded.
    is_parallel |= isinstance(module, torch.nn.DataParallel) and len(module.device_ids) <= 1
    return is_redirected or is_parallel or "_orig_mod" in dict(compat.children(module))


def _leading_to(last: Call) -> list[Call]:
    found, waiting = {last}, [last]
    while waiting:
        earlier = {result.call for _, result in leaves(waiting.pop().arguments, Result)} - found
        found |= earlier
        waiting += earlier
    return sorted(found, key=lambda call: call.order)
