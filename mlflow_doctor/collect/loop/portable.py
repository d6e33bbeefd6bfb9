"""Makes wrappers whose pickled copies load where we are not installed.

dill copies torch's optimizer classes, and it and cloudpickle copy whatever a script defines. A wrapper of ours is then
copied too, with its globals and its closure. So it must reach our code only through a `Link`.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any

from mlflow_doctor import __version__


class Link(SimpleNamespace):
    """The parts of ours that a wrapper uses.

    A pickled link loads as the link of the same name in that process. Without us, or under another release, it loads as
    None, and the wrapper must then only call what it wraps.
    """

    def __init__(self, name: str, **parts: object) -> None:
        super().__init__(**parts)
        self._attribute = f"_mlflow_doctor {__version__} {name}"
        setattr(sys, self._attribute, self)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (sys, self._attribute, None)


def portable(**own_globals: object) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Return a decorator that leaves a function only these globals. dill saves a module's as an import of it."""

    def decorate(wrapper: Callable[..., Any]) -> Callable[..., Any]:
        namespace = {"__name__": wrapper.__module__, **own_globals}
        return FunctionType(wrapper.__code__, namespace, closure=wrapper.__closure__)

    return decorate
