"""Finds and replaces values inside the containers that models take and return."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import is_dataclass
from typing import Any

import torch

_DEEPEST = 5


def leaves(value: Any, kind: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Each instance of `kind` in the value, with the path to it."""
    if isinstance(value, kind):
        yield path, value
    elif depth < _DEEPEST:
        for key, each in _parts(value):
            yield from leaves(each, kind, f"{path}[{key!r}]", depth + 1)


def tensors(value: Any) -> list[Any]:
    return [each for _, each in leaves(value, torch.Tensor)]


def replaced(value: Any, kind: Any, replace: Callable[[Any], Any], depth: int = 0) -> Any:
    """A copy with each instance of `kind` replaced. A container that holds none is not copied."""
    if isinstance(value, kind):
        return replace(value)
    old = dict(_parts(value)) if depth < _DEEPEST else {}
    new = {key: replaced(each, kind, replace, depth + 1) for key, each in old.items()}
    if all(new[key] is old[key] for key in old):
        return value
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return tuple.__new__(type(value), new.values())
    if isinstance(value, list | tuple):
        return type(value)(list(new.values()))
    made = copy.copy(value)
    for key, each in new.items():
        (made if isinstance(made, MutableMapping) else vars(made))[key] = each
    return made


def _parts(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(enumerate(value))
    is_record = is_dataclass(value) or isinstance(value, torch.distributions.Distribution)
    return list(getattr(value, "__dict__", {}).items()) if is_record and not isinstance(value, type) else []
