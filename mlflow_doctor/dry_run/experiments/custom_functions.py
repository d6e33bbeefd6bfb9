"""Intercepts the calls of autograd functions whose backward pass was written by hand."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

_BASE = torch.autograd.function._SingleLevelFunction
"""`Function.apply` calls on to this class, even if the script took that method before we came."""


@dataclass(frozen=True)
class CustomFunction:
    """Calls one such function, past any interception."""

    kind: type[torch.autograd.Function]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return super(_BASE, self.kind).apply(*args, **kwargs)  # type: ignore[misc]


def allow_intercepting() -> None:
    """Have `Function.apply` call on to its base class. From torch 2.14 it is native code, which does not."""

    def apply(kind: type[torch.autograd.Function], /, *args: Any, **kwargs: Any) -> Any:
        return super(torch.autograd.Function, kind).apply(*args, **kwargs)

    if not isinstance(vars(torch.autograd.Function)["apply"], classmethod):
        torch.autograd.Function.apply = classmethod(apply)


@contextlib.contextmanager
def intercepting(handle: Callable[[CustomFunction, tuple[Any, ...], dict[str, Any]], Any]) -> Iterator[None]:
    """Within the block, `handle` is called with each such function and its arguments, and returns the result."""

    def apply(kind: type[torch.autograd.Function], *args: Any, **kwargs: Any) -> Any:
        return handle(CustomFunction(kind), args, kwargs)

    _BASE.apply = classmethod(apply)
    try:
        yield
    finally:
        del _BASE.apply
