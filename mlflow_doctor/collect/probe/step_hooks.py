"""Tells of each optimizer step, whether or not it is compiled."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from importlib import import_module
from types import CodeType
from typing import Any

from torch.optim import Optimizer

from mlflow_doctor.collect.probe.audience import AUDIENCE
from mlflow_doctor.collect.probe.census import family
from mlflow_doctor.collect.probe.wrapping import (
    is_dynamo_compiling,
    is_inside_compiled,
    never_compiled,
    no_shortcut,
    tell,
)

_copies: dict[CodeType | None, CodeType] = {}


def hook_steps() -> None:
    module = import_module("torch.optim.optimizer")
    module.register_optimizer_step_pre_hook(_before_step)
    module.register_optimizer_step_post_hook(_after_step)


@never_compiled
def _before_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    if not is_dynamo_compiling() and "before_step" not in AUDIENCE.muted:
        tell("before_step", optimizer, args, kwargs)


@never_compiled
def _after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    if not is_dynamo_compiling() and not AUDIENCE.shortcuts.get("after_step", no_shortcut)(optimizer):
        tell("after_step", optimizer)


def hook_compiled_steps() -> None:
    """Torch calls those hooks from a wrapper around each class's `step`, and compiling that traces them away.

    The graph breaks inside the step in any case, so a wrapper of ours between the two really runs, and adds no break.
    """
    add_hooks = Optimizer.profile_hook_step
    code = add_hooks(hook_steps).__code__
    position = code.co_freevars.index("func")

    def is_torchs_wrapper(function: Any) -> bool:
        return getattr(function, "__code__", None) is code

    # For classes already in use we reach into the wrapper, since schedulers and users have kept hold of it.
    steps = [inspect.unwrap(each.step, stop=is_torchs_wrapper) for each in family(Optimizer)]
    for wrapper in set(filter(is_torchs_wrapper, steps)):
        cell = wrapper.__closure__[position]
        cell.cell_contents = _with_stand_in_hooks(cell.cell_contents)
    Optimizer.profile_hook_step = staticmethod(lambda func: add_hooks(_with_stand_in_hooks(func)))


def _with_stand_in_hooks(step: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not is_inside_compiled():
            return step(*args, **kwargs)
        _before_step(args[0], args, kwargs)
        result = step(*args, **kwargs)
        _after_step(args[0], args, kwargs)
        return result

    # Dynamo tells steps apart by their code, so ours must differ exactly where theirs does.
    wrapper.__code__ = _copies.setdefault(getattr(step, "__code__", None), wrapper.__code__.replace())
    return functools.update_wrapper(never_compiled(wrapper), step)
