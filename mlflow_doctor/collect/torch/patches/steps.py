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
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from torch import optim
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from mlflow_doctor.collect.loop.portable import Link, portable
from mlflow_doctor.collect.torch import compat
from mlflow_doctor.collect.torch.patches.wrappers import never_compiled, tell
from mlflow_doctor.collect.torch.probe import Probe

Step = Callable[..., Any]


def patch_steps(probe: Probe) -> None:
    """Wrap the step of each class of optimizer that is in use, and of each that comes into use later."""
    vars(optim)["_tell_mlflow_doctor"] = functools.partial(tell, probe)

    # For classes already in use we reach into torch's wrapper, since schedulers and users have kept hold of it.
    steps = [inspect.unwrap(kind.step, stop=compat.is_step_wrapper) for kind in _subclasses(Optimizer)]
    for torchs_wrapper in set(filter(compat.is_step_wrapper, steps)):
        cell = compat.wrapped_step(torchs_wrapper)
        cell.cell_contents = watched(cell.cell_contents)

    add_hooks = Optimizer.profile_hook_step
    link = Link("steps", watched=watched)

    @functools.wraps(add_hooks)
    @portable
    def profile_hook_step(func: Step) -> Step:
        if link is None:
            return add_hooks(func)
        return add_hooks(link.watched(func))

    Optimizer.profile_hook_step = staticmethod(profile_hook_step)


def watched(step: Step) -> Step:
    """Return the step in our wrapper. Pickles hold copies of that, so what it passes to `notify` cannot change."""
    is_compiling = is_dynamo_compiling
    torch_optim = optim

    @portable
    def wrapper(*args: object, **kwargs: object) -> object:
        if is_compiling():
            return step(*args, **kwargs)
        notify = getattr(torch_optim, "_tell_mlflow_doctor", None)
        if notify is None:
            return step(*args, **kwargs)
        notify("before_step", args[0], args, kwargs)
        result = step(*args, **kwargs)
        notify("after_step", args[0])
        return result

    wrapper.__code__ = _copy_of(wrapper.__code__, getattr(step, "__code__", None))
    return functools.update_wrapper(never_compiled(wrapper), step)


@functools.cache
def _copy_of(wrapper: CodeType, step: CodeType | None) -> CodeType:
    """Return one copy of the wrapper's code for each step's, since Dynamo tells steps apart by their code."""
    return wrapper.replace()


def _subclasses(base: type[Optimizer]) -> Iterator[type[Optimizer]]:
    yield base
    for child in type.__subclasses__(base):
        yield from _subclasses(child)
