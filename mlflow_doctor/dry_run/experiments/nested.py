"""Finds and replaces values inside the containers and objects that models take and return.

No walk here is a closure that calls itself. That is a cycle, which would keep a step's graph alive until the next
collection of garbage, as if the script had kept it.
"""

from __future__ import annotations

import copy
import inspect
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from mlflow_doctor.collect.loop.values import attributes

Kinds = type | tuple[type, ...]
_DEEPEST = 6
_MOST_PARTS = 1024
"""A container with more is a table or a dataset, and not a part of a batch."""
_NEVER_OPENED = (
    Tensor,
    nn.Module,
    torch.optim.Optimizer,
    torch.utils.data.Dataset,
    torch.utils.data.DataLoader,
    type,
)


def leaves(value: Any, kinds: Kinds, path: str = "", opens_objects: bool = True) -> Iterator[tuple[str, Any]]:
    """Yield each instance of those kinds in the value, with the path to it."""
    return _leaves(value, kinds, path, opens_objects, opened={}, depth=0)


def _leaves(
    value: Any, kinds: Kinds, path: str, opens_objects: bool, opened: dict[int, Any], depth: int
) -> Iterator[tuple[str, Any]]:
    if isinstance(value, kinds):
        yield path, value
    elif depth < _DEEPEST and id(value) not in opened and (opens_objects or _is_container(value)):
        opened[id(value)] = value
        for key, part in _parts(value):
            step = f"[{key!r}]" if _is_container(value) else f".{key}"
            yield from _leaves(part, kinds, path + step, opens_objects, opened, depth + 1)


def tensors(value: Any) -> list[Tensor]:
    return [each for _, each in leaves(value, Tensor)]


def replaced(value: Any, kinds: Kinds, replace: Callable[[Any], Any]) -> Any:
    """Return a copy with each instance of those kinds replaced. A container that holds none is not copied."""
    return _replaced(value, kinds, replace, copies={}, depth=0)


def _replaced(
    value: Any, kinds: Kinds, replace: Callable[[Any], Any], copies: dict[int, tuple[Any, Any]], depth: int
) -> Any:
    """Do the work of `replaced`. `copies` holds each copy beside its original, which keeps the id taken."""
    if isinstance(value, kinds):
        return replace(value)
    if depth >= _DEEPEST:
        return value
    if id(value) not in copies:
        copies[id(value)] = value, value  # A part that refers back to the whole gets the original.
        old = dict(_parts(value))
        new = {key: _replaced(part, kinds, replace, copies, depth + 1) for key, part in old.items()}
        if any(new[key] is not old[key] for key in old):
            copies[id(value)] = value, _with_parts(value, new)
    return copies[id(value)][1]


def _with_parts(value: Any, parts: dict[Any, Any]) -> Any:
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return tuple.__new__(type(value), parts.values())
    if isinstance(value, tuple):
        return type(value)(list(parts.values()))
    if isinstance(value, list):  # The constructor of a subclass may take anything.
        items = list.__new__(type(value))
        list.extend(items, parts.values())
        attributes(items).update(attributes(value))
        return items
    if isinstance(value, dict):
        return _dict_with_parts(value, parts)
    if _is_container(value):
        mapping = copy.copy(value)
        for key, part in parts.items():
            mapping[key] = part
        return mapping
    if isinstance(value, SimpleNamespace):
        return type(value)(**parts)
    # A class's own `__copy__` may expect tensors where our placeholders are.
    made = object.__new__(type(value))
    attributes(made).update(parts)
    return made


def _dict_with_parts(value: dict[Any, Any], parts: dict[Any, Any]) -> dict[Any, Any]:
    """Return a dictionary of the same class, made without that class's methods. Its `[]` may stand for rows."""
    base = _builtin_dict(value)
    made = base.__new__(type(value))
    for key, part in parts.items():
        base.__setitem__(made, key, part)
    if isinstance(value, defaultdict):
        made.default_factory = value.default_factory
    # Many classes offer each item as an attribute too.
    if getattr(value, "__dict__", None) is value:
        object.__setattr__(made, "__dict__", made)
    for name, attribute in attributes(value).items():
        is_item = name in parts and attribute is base.__getitem__(value, name)
        attributes(made)[name] = parts[name] if is_item else attribute
    return made


def _builtin_dict(value: dict[Any, Any]) -> Any:
    return OrderedDict if isinstance(value, OrderedDict) else dict


def _is_container(value: Any) -> bool:
    """Whether the items are its contents. A mapping that is written in Python keeps them in its attributes."""
    return isinstance(value, dict | list | tuple) or (isinstance(value, Mapping) and not attributes(value))


def _parts(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, _NEVER_OPENED) or inspect.ismodule(value) or inspect.isroutine(value):
        return []
    if not _is_container(value):
        # An object of a native class could not be made again from its attributes.
        if not _is_plain_class(type(value)):
            return []
        return list(attributes(value).items())
    if isinstance(value, dict):
        items = _builtin_dict(value).items(value)
        return list(items) if len(items) <= _MOST_PARTS else []
    if len(value) > _MOST_PARTS:
        return []
    if isinstance(value, Mapping):
        return list(value.items())
    return list(enumerate(value))


def _is_plain_class(kind: type) -> bool:
    bases = [base for base in kind.__mro__ if base not in (object, SimpleNamespace)]
    return not any(inspect.isbuiltin(vars(base).get("__new__")) for base in bases)
