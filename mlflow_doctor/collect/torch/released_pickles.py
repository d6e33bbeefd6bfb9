"""Stands in for the modules that an optimizer refers to if dill pickled it under an earlier release.

dill copies an optimizer's class, with the wrappers that those releases put around its methods, and refers to their
globals by the names below. A copy's steps and its `zero_grad` are still passed on, so that its loop is judged rightly.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

__path__: list[str] = []  # One of the modules was a package.

ROUTER = SimpleNamespace(muted=(), shortcuts={})
AUDIENCE = ROUTER


def stand_in_for(package: str, *modules: str) -> None:
    """Have an import of any of these modules give this one."""
    for name in modules:
        sys.modules[f"{package}.{name}"] = sys.modules[__name__]
        parent, _, child = f"{package}.{name}".rpartition(".")
        setattr(sys.modules[parent], child, sys.modules[__name__])  # dill looks a module up in its package.


def tell(call: str, *details: object) -> None:
    notify = getattr(sys.modules["torch.optim"], "_tell_mlflow_doctor", None)
    if notify is not None and call in ("before_step", "after_step", "zero_grad"):
        notify(call, *details)


def no_shortcut(details: object) -> bool:
    return False


def _watched(step: Callable[..., Any]) -> Callable[..., Any]:
    from mlflow_doctor.collect.torch.patches.steps import watched

    return watched(step)


def _note_load(*details: object) -> None:
    """Pass over the loading of a copy's state. The state itself is still seen at its first step."""


def _callee(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


never_compiled = _callee
_framed = _callee
