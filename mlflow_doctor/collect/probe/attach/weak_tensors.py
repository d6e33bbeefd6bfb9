"""Weak references to tensors, which `torch.utils.swap_tensors` does not mind. Importing this does not import torch.

It refuses a tensor that has any weak reference, and `model.cpu()` swaps every parameter that is a DTensor. A swap
keeps the object and changes what is in it, which is just what we mean to follow.
"""

from __future__ import annotations

import weakref
from types import SimpleNamespace
from typing import Any


class WeakTensor(weakref.ref[Any]):
    """The only way in which the probe may refer to a tensor from one event to the next."""

    __slots__ = ()


def hide_from(module: Any) -> None:
    """Give that module a `weakref` that lists everyone's references but ours."""

    def getweakrefs(value: Any) -> list[Any]:
        return [each for each in weakref.getweakrefs(value) if type(each) is not WeakTensor]

    if getattr(module, "weakref", None) is weakref:
        module.weakref = SimpleNamespace(**{**vars(weakref), "getweakrefs": getweakrefs})
