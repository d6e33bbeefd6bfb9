"""Notes how each module and optimizer was built, and which weights came from a checkpoint."""

from __future__ import annotations

import functools
import math
import sys
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from mlflow_doctor.collect.loop.location import user_line
from mlflow_doctor.collect.torch import compat
from mlflow_doctor.collect.torch.patches.wrappers import wrap

_CAST_ERROR = 0.01
"""A cast to 16 bits changes a value by less than this share."""


@dataclass
class Origin:
    """How a module came to be."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    line: str
    is_loaded: bool = False
    """Whether its own weights all came from a checkpoint that had been trained."""
    loaded_values: list[float] = field(default_factory=list)
    """The first value of each of them just after that."""


class Origins:
    """Patches torch and the libraries that load weights, for as long as the process lives."""

    def __init__(self) -> None:
        self._by_module = WeakIdKeyDictionary()
        self._first_rates = WeakIdKeyDictionary()
        """For each optimizer, the rates that its groups were made with."""
        self._has_read_file = False
        self.cast_line = ""
        """Where the user's code first gave a model's weights 16 bits."""

    def of(self, module: nn.Module | None) -> Origin:
        if module is None or module not in self._by_module:
            return Origin((), {}, "")
        return self._by_module[module]

    def modules(self) -> list[nn.Module]:
        """Return every module that is alive and whole."""
        return [module for module in list(self._by_module.keys()) if "_modules" in vars(module)]

    def is_overwritten(self, module: nn.Module) -> bool:
        """Return whether loaded weights have since been given other values, beyond what a cast does to them."""
        pairs = zip(self.of(module).loaded_values, _own_first_values(module), strict=False)
        return not all(math.isclose(then, now, rel_tol=_CAST_ERROR, abs_tol=1e-6) for then, now in pairs)

    def was_rate_set(self, optimizer: Optimizer) -> bool:
        """Return whether a rate has been assigned since the optimizer was made. An equal one is another object."""
        pairs = zip(optimizer.param_groups, self._first_rates.get(optimizer, ()), strict=False)
        return any(group.get("lr") is not first for group, first in pairs)

    def watch_torch(self) -> None:
        load_state = nn.Module.load_state_dict

        def new(cls: Any, /, *args: Any, **kwargs: Any) -> nn.Module:
            inherited = super(nn.Module, cls).__new__
            if inherited is object.__new__:
                module = inherited(cls)
            else:
                module = inherited(cls, *args, **kwargs)
            self._by_module[module] = Origin(args, kwargs, user_line())
            return module

        @functools.wraps(load_state)
        def load_state_dict(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            before = _first_values(module)
            result = load_state(module, *args, **kwargs)
            # Otherwise one new model is being copied into another, or a model is given its own weights back.
            if self._has_read_file and _first_values(module) != before:
                self._note_load(module, result.missing_keys)
            return result

        nn.Module.__new__ = staticmethod(new)
        nn.Module.load_state_dict = load_state_dict
        wrap(Optimizer, "add_param_group", after=self._note_rate)
        self._note_reads(torch, "load")
        for name in ("to", "half", "bfloat16"):
            self._note_casts(name)

    def watch_safetensors(self) -> None:
        self._note_reads(sys.modules["safetensors.torch"], "load_file")

    def watch_transformers(self) -> None:
        base = sys.modules["transformers.modeling_utils"].PreTrainedModel
        load = base.from_pretrained.__func__

        @functools.wraps(load)
        def from_pretrained(*args: Any, output_loading_info: bool = False, **kwargs: Any) -> Any:
            model, info = load(*args, output_loading_info=True, **kwargs)
            mismatched = [each if isinstance(each, str) else each[0] for each in info["mismatched_keys"]]
            self._note_load(model, [*info["missing_keys"], *mismatched])
            if output_loading_info:
                return model, info
            return model

        base.from_pretrained = classmethod(from_pretrained)

    def _note_rate(self, result: None, optimizer: Optimizer, /, *args: object, **kwargs: object) -> None:
        self._first_rates.setdefault(optimizer, []).append(optimizer.param_groups[-1].get("lr"))

    def _note_reads(self, owner: Any, name: str) -> None:
        read = getattr(owner, name)

        @functools.wraps(read)
        def noted(*args: Any, **kwargs: Any) -> Any:
            self._has_read_file = True
            return read(*args, **kwargs)

        setattr(owner, name, noted)

    def _note_casts(self, name: str) -> None:
        cast = getattr(nn.Module, name)

        @functools.wraps(cast)
        def noted(module: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
            before = [each.element_size() for each in compat.weights_of(module)]
            result = cast(module, *args, **kwargs)
            after = [each.element_size() for each in compat.weights_of(module)]
            if after != before and 2 in after:
                self.cast_line = self.cast_line or user_line()
            return result

        setattr(nn.Module, name, noted)

    def _note_load(self, model: nn.Module, missing: list[str]) -> None:
        without_value = {key.rpartition(".")[0] for key in missing}
        loaded = [module for name, module in model.named_modules() if name not in without_value]
        vectors = [each for module in loaded for each in _readable_weights(module) if each.dim() == 1]
        # Scales and biases start as a constant, so a checkpoint in which they all still are one was never trained.
        if not vectors or any(each.float().min() != each.float().max() for each in vectors):
            for module in loaded:
                self.of(module).is_loaded = True
                self.of(module).loaded_values = _own_first_values(module)


def _readable_weights(module: nn.Module) -> list[Tensor]:
    weights = [compat.local_part(each) for _, each in compat.own_parameters(module) if not nn.parameter.is_lazy(each)]
    return [each.detach() for each in weights if each.is_floating_point() and each.numel() and not each.is_meta]


def _first_values(model: nn.Module) -> list[float]:
    return [value for module in model.modules() for value in _own_first_values(module)]


def _own_first_values(module: nn.Module) -> list[float]:
    return [float(each[(0,) * each.dim()]) for each in _readable_weights(module)]
