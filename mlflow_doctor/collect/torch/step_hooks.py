"""Tells of each optimizer step, whether or not it is compiled.

Torch calls step hooks from a wrapper around each class's `step`. Compiling that traces the hooks away, and on some
releases any pre-hook changes how the graph breaks. The graph breaks inside the step in any case, so a wrapper of ours
between the two really runs and adds no break.

Our wrapper is portable. It looks for us at each call, and not through a link: a worker may load a pickled optimizer
before it imports mlflow, and a loop whose steps went unseen would be told that it takes none.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import CodeType
from typing import Any

from torch import optim
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from mlflow_doctor.collect.loop.portable import Link, portable
from mlflow_doctor.collect.torch.instances import subclasses
from mlflow_doctor.collect.torch.wrappers import never_compiled, tell

_copies: dict[CodeType | None, CodeType] = {}


def hook_steps() -> None:
    vars(optim)["_tell_mlflow_doctor"] = tell
    add_hooks = Optimizer.profile_hook_step
    code = add_hooks(hook_steps).__code__
    position = code.co_freevars.index("func")

    def is_torchs_wrapper(function: Any) -> bool:
        return getattr(function, "__code__", None) is code

    # For classes already in use we reach into the wrapper, since schedulers and users have kept hold of it.
    steps = [inspect.unwrap(each.step, stop=is_torchs_wrapper) for each in subclasses(Optimizer)]
    for wrapper in set(filter(is_torchs_wrapper, steps)):
        cell = wrapper.__closure__[position]
        cell.cell_contents = _watched(cell.cell_contents)
    probe = Link("steps", watched=_watched)

    @functools.wraps(add_hooks)
    @portable
    def profile_hook_step(func: Callable[..., Any]) -> Any:
        if probe is None:
            return add_hooks(func)
        return add_hooks(probe.watched(func))

    Optimizer.profile_hook_step = staticmethod(profile_hook_step)


def _watched(step: Callable[..., Any]) -> Callable[..., Any]:
    is_compiling = is_dynamo_compiling
    torch_optim = optim

    @portable
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or (notify := getattr(torch_optim, "_tell_mlflow_doctor", None)) is None:
            return step(*args, **kwargs)
        notify("before_step", args[0], args, kwargs)
        result = step(*args, **kwargs)
        notify("after_step", args[0])
        return result

    # Dynamo tells steps apart by their code, so ours must differ exactly where theirs does.
    wrapper.__code__ = _copies.setdefault(getattr(step, "__code__", None), wrapper.__code__.replace())
    return functools.update_wrapper(never_compiled(wrapper), step)
