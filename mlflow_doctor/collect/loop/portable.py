"""Makes wrappers whose pickled copies load where we are not installed.

dill copies torch's optimizer classes, and it and cloudpickle copy whatever a script defines. A wrapper of ours is then
copied too, with its globals and its closure. So it must reach our code only through a `Link`.
"""

from __future__ import annotations

import builtins
import sys
from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any

from mlflow_doctor.core.version import __version__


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


def portable(wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """Return the function without its module's globals, so it may name only builtins and what it closes over.

    dill saves a module's globals as an import of that module, and Dynamo imports it to guard a global of a copy.
    """
    namespace = {"__name__": wrapper.__module__, "__builtins__": vars(builtins)}
    return FunctionType(wrapper.__code__, namespace, closure=wrapper.__closure__)
