"""Notes how each module was built, and which weights came from a checkpoint."""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.utils.weak import WeakIdKeyDictionary

from mlflow_doctor.collect.torch import compat

ARGUMENTS = WeakIdKeyDictionary()
"""Of each module's constructor."""
LOADED = WeakIdKeyDictionary()
"""Its keys are the modules whose own weights were all loaded from a checkpoint that had been trained."""
_has_read_file = False


def install() -> None:
    load_state = torch.nn.Module.load_state_dict

    def new(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        inherited = super(torch.nn.Module, cls).__new__
        module = inherited(cls) if inherited is object.__new__ else inherited(cls, *args, **kwargs)
        ARGUMENTS[module] = args, kwargs
        return module

    @functools.wraps(load_state)
    def load_state_dict(module: Any, *args: Any, **kwargs: Any) -> Any:
        before = _first_values(module)
        result = load_state(module, *args, **kwargs)
        # Otherwise one new model is being copied into another, or a model is given its own weights back.
        if _has_read_file and _first_values(module) != before:
            _note_load(module, result.missing_keys)
        return result

    torch.nn.Module.__new__, torch.nn.Module.load_state_dict = staticmethod(new), load_state_dict
    _note_reads(torch, "load")


def _first_values(module: Any) -> list[float]:
    weights = [compat.local_part(each) for each in module.parameters() if not is_lazy(each) and not each.is_meta]
    return [float(each.detach().flatten()[0].real) for each in weights if each.numel() and each.is_floating_point()]


def watch_safetensors() -> None:
    _note_reads(sys.modules["safetensors.torch"], "load_file")


def _note_reads(owner: Any, name: str) -> None:
    read = getattr(owner, name)

    @functools.wraps(read)
    def noted(*args: Any, **kwargs: Any) -> Any:
        global _has_read_file
        _has_read_file = True
        return read(*args, **kwargs)

    setattr(owner, name, noted)


def watch_transformers() -> None:
    base = sys.modules["transformers.modeling_utils"].PreTrainedModel
    load = base.from_pretrained.__func__

    @functools.wraps(load)
    def from_pretrained(*args: Any, output_loading_info: bool = False, **kwargs: Any) -> Any:
        model, info = load(*args, output_loading_info=True, **kwargs)
        mismatched = [each if isinstance(each, str) else each[0] for each in info["mismatched_keys"]]
        _note_load(model, [*info["missing_keys"], *mismatched])
        return (model, info) if output_loading_info else model

    base.from_pretrained = classmethod(from_pretrained)


def _note_load(model: Any, missing: list[str]) -> None:
    without_value = {key.rpartition(".")[0] for key in missing}
    loaded = [module for name, module in model.named_modules() if name not in without_value]
    weights = [each for module in loaded for each in module.parameters(recurse=False) if not is_lazy(each)]
    vectors = [compat.local_part(each) for each in weights if each.dim() == 1 and not each.is_meta]
    vectors = [each for each in vectors if each.numel() and each.is_floating_point()]
    # Scales and biases start as a constant, so a checkpoint in which they all still are one was never trained.
    if not vectors or any(each.float().min() != each.float().max() for each in vectors):
        LOADED.update(dict.fromkeys(loaded))
